"""One call of `autotune`: what its steps share, and the record that they come to."""

from dataclasses import dataclass, field, replace
from typing import Any

from loadtune import levers
from loadtune.probe import all_ranks
from loadtune.probe.arguments import Data
from loadtune.probe.budget import Budget
from loadtune.probe.progress import Progress
from loadtune.probe.step.device_notes import device_notes
from loadtune.probe.step.training import Training
from loadtune.probe.trials.environment import ProbeEnvironment
from loadtune.probe.trials.runner import TrialRunner
from loadtune.records.findings import Finding, finding
from loadtune.records.record import Pick, Record, Work
from loadtune.records.version import __version__
from loadtune.screen.breakdown import scaled_to
from loadtune.screen.epoch_counter import EpochCounter
from loadtune.search.explain import notes
from loadtune.search.model.sampled_jobs import trials_to_record
from loadtune.search.offline import Tuning
from loadtune.state.sandbox import WRITES_FILES
from loadtune.system.accelerator import devices
from loadtune.system.accelerator.gpu import Nvml, look_at_gpu
from loadtune.system.ranks import Ranks


@dataclass
class Probe:
    """What the user gave, and what has been found so far."""

    data: Data
    work: Work
    training: Training
    budget: Budget
    ranks: Ranks
    progress: Progress
    nvml: Nvml | None
    environment: ProbeEnvironment
    # A few real batches, from when the costs are measured until the search begins.
    batches: list[Any] = field(default_factory=list)
    counter: EpochCounter | None = None
    tuning: Tuning | None = None

    def __post_init__(self) -> None:
        training = self.training
        source = self.data.source
        ranks = self.ranks
        gpu = look_at_gpu(training.device, self.nvml, training.gpu_bytes)
        machine = self.environment.machine(
            source.method, local_ranks=ranks.local_ranks, core_sharers=ranks.core_sharers, gpu=gpu
        )
        self.findings: list[Finding | None] = [*self.data.notes, *device_notes(training, gpu)]
        if not training.has_step:
            message = "Only the delivery of batches was timed. Training gains at most that much."
            self.findings.append(finding("delivery-only", message))
        baseline = self.data.baseline
        if baseline.pin_memory and not devices.can_pin(self.environment.accelerator()):
            # torch ignores it here too.
            baseline = replace(baseline, pin_memory=False)
        job = levers.job_of(self.data.loader, source, training.device, training.device)
        machine = all_ranks.tightest_machine(ranks, machine)
        self.space = levers.space_for(job, self.work, machine, baseline)
        all_ranks.same_levers(ranks, self.space)
        guards_files = WRITES_FILES not in self.work.ignore
        self.runner = TrialRunner(
            self.data, training, self.budget, self.nvml, guards_files, self.environment
        )

    def close(self) -> None:
        """Ends the readers, and lets go of batches: the search and this probe form a cycle."""
        self.batches = []
        self.runner.close()
        if self.runner.keys is not None:
            self.runner.keys.close()

    def explain(self) -> Record:
        self.close()
        stopped = self.runner.stopped or (self.counter.stopped if self.counter else None)
        if stopped := next(filter(None, self.ranks.exchange(stopped)), None):
            self.tuning = None
            return self.record(stopped)
        if self.tuning is None:
            return self.record()
        best, stock, without_device = self.tuning.picks()
        explained, skipped = notes.explain_search(self.tuning, best, self.budget.seconds)
        self.findings += explained
        if self.counter is not None:
            own = [self.counter.order_note(pick.config.num_workers) for pick in (best, stock)]
            self.findings += [note for each in self.ranks.exchange(own) for note in each]
        picks: dict[str, Any] = {"best": best, "stock": stock, "without_device": without_device}
        return replace(self.record(), skipped=tuple(skipped), **picks)

    def record(self, *extra: Finding) -> Record:
        """What is known so far, with the user's settings if they can stand."""
        space = self.space
        tuning = self.tuning
        pick = Pick(config=self.space.safe_start())
        costs = tuning.model.costs if tuning else None
        return Record(
            mode="probe",
            version=__version__,
            work=space.work,
            machine=space.machine,
            baseline=self.data.baseline,
            best=pick,
            stock=pick,
            findings=notes.in_order(
                [*notes.hazard_findings(space), *extra, *self.findings], self.work.ignore
            ),
            trials=tuple(trials_to_record(tuning)) if tuning else (),
            costs=costs,
            compilation=tuning.model.compilation if tuning else None,
            layout=space.layout,
            savings=space.savings,
            stages=scaled_to(self.runner.verdict.costs.stages, costs, space.work),
            seconds=self.budget.elapsed(),
        )
