"""What the phases of one call of `autotune` work with."""

from dataclasses import dataclass, replace

from loadtune import levers
from loadtune.probe.all_ranks import AllRanks
from loadtune.probe.arguments import Data
from loadtune.probe.progress import ProgressLine
from loadtune.probe.step.device_notes import device_notes
from loadtune.probe.step.runner import StepRunner
from loadtune.probe.trials.budget import Budget
from loadtune.probe.trials.environment import ProbeEnvironment
from loadtune.records.findings import Finding, finding
from loadtune.records.record import Work
from loadtune.search.space import Space
from loadtune.state.sandbox import WRITES_FILES
from loadtune.system.accelerator import devices
from loadtune.system.accelerator.gpu import Nvml, look_at_gpu


@dataclass(frozen=True)
class Probe:
    """The inputs of every phase. What one phase hands to the next, it returns."""

    environment: ProbeEnvironment
    data: Data
    steps: StepRunner
    budget: Budget
    ranks: AllRanks
    progress: ProgressLine
    nvml: Nvml | None
    # The settings to choose from. Phases rule some out, and offer others.
    space: Space
    # Phases add to these, and only the record reads them.
    findings: list[Finding]

    @property
    def guards_files(self) -> bool:
        return WRITES_FILES not in self.space.work.ignore


def start_probe(
    environment: ProbeEnvironment,
    data: Data,
    work: Work,
    steps: StepRunner,
    *,
    budget: Budget,
    ranks: AllRanks,
    progress: ProgressLine,
    nvml: Nvml | None,
) -> Probe:
    """Looks at the machine, and lists the settings that fit the job on every rank."""
    gpu = look_at_gpu(steps.device, nvml, steps.guard.gpu_bytes)
    machine = environment.machine(
        data.source.method, local_ranks=ranks.local_ranks, core_sharers=ranks.core_sharers, gpu=gpu
    )
    findings = [*data.notes, *device_notes(steps.training, gpu)]
    if not work.has_step:
        message = "Only the delivery of batches was timed. Training gains at most that much."
        findings.append(finding("delivery-only", message))
    baseline = data.baseline
    if baseline.pin_memory and not devices.can_pin(environment.accelerator()):
        # torch ignores it here too.
        baseline = replace(baseline, pin_memory=False)
    job = levers.job_of(data.loader, data.source, steps.device, steps.device)
    space = levers.space_for(job, work, ranks.tightest_machine(machine), baseline)
    ranks.agree_on_levers(space)
    return Probe(environment, data, steps, budget, ranks, progress, nvml, space, findings)
