"""One call of `autotune`: each step of the method, and what they share."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from loadtune.probe import agreement, ends
from loadtune.probe.bench import ProbeBench
from loadtune.probe.compiling import Compiler
from loadtune.probe.device_notes import device_notes
from loadtune.probe.progress import Progress
from loadtune.probe.readers import Reading
from loadtune.probe.request import Data, no_batch_error
from loadtune.probe.training import Training
from loadtune.probe.trials import Prober
from loadtune.records.config import footprint
from loadtune.records.errors import LoadtuneError
from loadtune.records.findings import Finding, finding
from loadtune.records.hazard import Hazard
from loadtune.records.record import Costs, Pick, Record, Work
from loadtune.records.version import __version__
from loadtune.screen import static_checks
from loadtune.screen.census import Census, known_shards
from loadtune.screen.copies import protected
from loadtune.screen.evidence import Verdict
from loadtune.screen.keys import Keys
from loadtune.screen.narrowing import note_batch, note_verdict
from loadtune.screen.readings import check_readable
from loadtune.screen.screening import Screening
from loadtune.screen.source import count_batches, length_of
from loadtune.screen.stages import scaled_to
from loadtune.screen.summary import bytes_of
from loadtune.screen.tensors import plain_tensors
from loadtune.search import notes
from loadtune.search.advisor import Advisor
from loadtune.search.compile_choice import why_compile_cannot_pay
from loadtune.search.cost_model import CostModel
from loadtune.search.sampled_jobs import trials_to_record
from loadtune.search.space import Levers, Space
from loadtune.search.statistics import EXCERPT_SECONDS
from loadtune.search.tuning import Tuning
from loadtune.system import devices, torch_internals
from loadtune.system.gpu import Nvml, look_at_gpu
from loadtune.system.machine import look_at_machine
from loadtune.system.team import Team
from loadtune.system.workers import OutOfTime

# Parts of the budget.
_SCREEN_SHARE = 0.7
_CENSUS_SHARE = 0.3
# Kept for stopping the last trial's workers and putting the model back.
_RESERVE_SHARE = 0.1
_MOST_RESERVE_SECONDS = 1.5


class Session:
    """Holds what the steps of one call have found so far."""

    def __init__(
        self,
        data: Data,
        work: Work,
        training: Training,
        budget: float,
        team: Team,
        progress: Progress,
        nvml: Nvml | None,
        began: float,
    ) -> None:
        self._data, self._source, self._training = data, data.source, training
        self._budget, self._team, self._progress, self._nvml = budget, team, progress, nvml
        self._began, self._compiling = began, 0.0
        self._reserve = min(_MOST_RESERVE_SECONDS, _RESERVE_SHARE * budget)
        self._prober: Prober | None = None
        self._findings: list[Finding | None] = list(data.notes)
        self._keys = None if data.source.iterable else Keys(data.loader)
        self._ready: list[Any] = []
        self._compiler: Compiler | None = None
        self._census: Census | None = None
        self._tuning: Tuning | None = None
        self.verdict = Verdict()
        self.space = self._look_at_machine(replace(work, ranks=team.size))

    def screen(self) -> None:
        self._progress.show("checking that the dataset is safe with workers")
        keys = self._keys.for_screen() if self._keys else []
        space, source = self.space, self._source
        verdict = Screening(source, keys, space.baseline, _SCREEN_SHARE * self._budget).wait()
        self._check_room_for_copies(verdict)
        self.verdict = verdict = agreement.joint_verdict(self._team, verdict)
        if verdict.refusal:
            raise LoadtuneError(verdict.refusal)
        note_verdict(space, verdict)
        if shards := known_shards(source):
            space.limit_to_shards(shards)
        self._findings += [*verdict.notes, verdict.stop]
        self._prober = Prober(
            source, self._keys, self._training, verdict, space.machine, self._nvml
        )
        self._prober.deadline = self._began + self._budget - self._reserve
        self._reading = self._first_reading()
        if verdict.unreadable and not verdict.stop:
            # If the main process cannot read these either, that is the error to report.
            with protected(source) as twin:
                check_readable(twin, keys, self._prober.deadline)

    def measure_ends(self) -> bool:
        """False if there is nothing to search, or no time for it."""
        space, verdict = self.space, self.verdict
        if verdict.stop or not space.allowed():
            return False
        self._progress.show("timing a batch and the step, each alone")
        costs = None
        with suppress(OutOfTime):
            try:
                costs = self._time_ends()
            except LoadtuneError:
                # The collate_fn or the step may have refused samples that repeat.
                if self._reading == Reading.BATCHES:
                    raise
                self._reading = Reading.BATCHES
            costs = costs or self._time_ends()
        self._count_stream()
        self._agree_on_space()
        if (costs := agreement.slowest_costs(self._team, costs)) is None:
            message = (
                f"A few samples and one step took longer than the budget of {self._budget:g} s."
            )
            self._findings.append(finding("too-slow", message, budget=4 * self._budget))
            return False
        self._model = CostModel(costs, space.work, space.machine)
        return True

    def time_compile(self, wanted: bool | None) -> None:
        model = self._training.model
        if model is None or wanted is False:
            return
        reason = None if wanted else why_compile_cannot_pay(self.space, self._model)
        if any(map(torch_internals.is_compiled, model.modules())):
            reason = finding("already-compiled", "Your model is compiled, and was timed as it is.")
        if reason is not None:
            self._findings.append(reason)
            return
        self._progress.show("compiling the model; this can take minutes, and Ctrl-C ends it")
        batches = self._compile_batches()
        short = batches.pop() if self._has_short_batch() else None
        began, self._compiler = time.perf_counter(), Compiler(self._training)
        compilation = agreement.slowest_compilation(
            self._team, self._compiler.measure(batches, short)
        )
        self._compiling = time.perf_counter() - began
        self._probing.deadline += self._compiling
        self._findings += self._compiler.findings
        self._model.compilation = compilation
        if compilation is not None and compilation.agrees is not False:
            self.space.levers = replace(self.space.levers, compile=True)

    def search(self) -> None:
        self._ready = []
        bench = ProbeBench(
            self._probing,
            self._model,
            self._compiler,
            self._census,
            self._team,
            self._progress,
            self._own_elapsed,
            self._budget,
        )
        # The prober stops a trial at its deadline, so none is begun that would run past it.
        budget = self._budget - self._reserve
        self._tuning = Tuning(Advisor(self.space, self._model), bench, budget=budget)
        self._tuning.run()

    def close(self) -> None:
        """Ends the readers, and lets go of batches: the search and this session form a cycle."""
        self._ready = []
        if self._prober is not None:
            self._prober.close()

    def explain(self) -> Record:
        self.close()
        if self._tuning is None:
            return self.record()
        tuning = self._tuning
        best, stock, without_device = tuning.picks()
        explained, skipped = notes.explain_search(tuning, best, self._budget)
        self._findings += explained
        return replace(
            self.record(),
            best=best,
            stock=stock,
            without_device=without_device,
            skipped=tuple(skipped),
        )

    def record(self, *extra: Finding) -> Record:
        """What is known so far, with the user's settings if they can stand."""
        space, tuning = self.space, self._tuning
        costs = tuning.model.costs if tuning else None
        if space.objection(space.baseline) is None:
            pick = Pick(config=space.baseline)
        else:
            pick = Pick(config=min(space.allowed(), key=footprint, default=space.baseline))
        return Record(
            mode="probe",
            version=__version__,
            work=space.work,
            machine=space.machine,
            baseline=self._data.baseline,
            best=pick,
            stock=pick,
            findings=notes.in_order([*notes.hazard_findings(space), *extra, *self._findings]),
            trials=tuple(trials_to_record(tuning)) if tuning else (),
            costs=costs,
            compilation=tuning.model.compilation if tuning else None,
            stages=scaled_to(self.verdict.stages, costs, space.work),
            seconds=self._own_elapsed(),
        )

    def _look_at_machine(self, work: Work) -> Space:
        training, source, baseline = self._training, self._source, self._data.baseline
        gpu = look_at_gpu(training.device, self._nvml, training.gpu_bytes)
        machine = look_at_machine(
            source.method,
            local_ranks=self._team.local_ranks,
            core_sharers=self._team.core_sharers,
            gpu=gpu,
        )
        self._findings += device_notes(training, gpu)
        if not training.has_step:
            message = "Only the delivery of batches was timed. Training gains at most that much."
            self._findings.append(finding("delivery-only", message))
        if not devices.can_pin(devices.accelerator()):
            # torch ignores it here too.
            baseline = replace(baseline, pin_memory=False)
        may_persist = "persistent_workers" in work.allow or baseline.persistent_workers
        levers = Levers(
            persistent=may_persist and work.epoch_count > 1,
            threads="threads" in work.allow and not source.iterable,
            gather=plain_tensors(source) is not None,
            pin_memory=devices.can_pin(training.device),
            device_prefetch=devices.has_streams(training.device),
        )
        return Space(work, agreement.tightest_machine(self._team, machine), baseline, levers)

    def _check_room_for_copies(self, verdict: Verdict) -> None:
        source = self._source
        is_plain, spawns = plain_tensors(source) is not None, source.method != "fork"
        needs_copy = spawns if is_plain else self.space.levers.threads or not verdict.forkable
        if not needs_copy or (cause := static_checks.no_room_for_copy(source)) is None:
            return
        if is_plain:
            verdict.hazards.append(Hazard(cause, max_workers=0, harmful=False))
        elif verdict.forkable:
            verdict.hazards.append(Hazard(cause, threads=False, harmful=False))
        else:
            verdict.stop = cause

    @property
    def _probing(self) -> Prober:
        assert self._prober is not None
        return self._prober

    def _own_elapsed(self) -> float:
        return time.perf_counter() - self._began - self._compiling

    def _first_reading(self) -> Reading:
        """An excerpt of a light batch is all of it. Reading in chunks pays only for a heavy one."""
        source = self._source
        if not source.batched or source.batch_size == 1 or plain_tensors(source) is not None:
            return Reading.BATCHES
        heavy = (self.verdict.sample_seconds or 0.0) * (source.batch_size or 1) > EXCERPT_SECONDS
        return Reading.EXCERPTS if heavy or source.reads_one_by_one else Reading.BATCHES

    def _time_ends(self) -> Costs:
        space, prober, training = self.space, self._probing, self._training
        ready = ends.ready_batches(
            prober.read(prober.items(ends.MOST_READY_BATCHES), self._reading),
            first_is_warm=self._reading == Reading.EXCERPTS,
        )
        if not ready:
            raise no_batch_error(self._source)
        self._ready = [parcel.batch for parcel in ready]
        note_batch(space, max(self._ready, key=bytes_of), training.device)
        pins = space.levers.pin_memory and all(hazard.pin_memory for hazard in space.hazards)
        startup = self.verdict.startup_seconds
        return ends.measure_ends(ready, training, startup, prober.deadline, pins=pins)

    def _count_stream(self) -> None:
        space, source = self.space, self._source
        if not source.iterable:
            return
        trusted = self._probing.simplest if space.objection(space.baseline) else space.baseline
        self._census = Census(
            source,
            self.verdict,
            trusted.num_workers,
            _CENSUS_SHARE * self._budget,
            self._probing.deadline,
        )
        if space.work.epoch_batches is None:
            self._progress.show("counting the samples in an epoch")
            if samples := self._census.samples():
                batches = count_batches(source, samples) or None
                space.work = replace(space.work, samples=samples, epoch_batches=batches)

    def _agree_on_space(self) -> None:
        space, team = self.space, self._team
        space.work = agreement.largest_work(team, space.work)
        space.batch_tensors = max(team.gather(space.batch_tensors))
        space.hazards = max(team.gather(space.hazards), key=len)

    def _has_short_batch(self) -> bool:
        source, size = self._source, self._data.loader.batch_size
        samples = None if source.iterable else length_of(self._data.loader.sampler)
        return bool(size and samples and samples > size and samples % size and not source.drop_last)

    def _compile_batches(self) -> list[Any]:
        """The ready batches of full size, then the short last one if an epoch has one."""
        if not self._has_short_batch():
            return self._ready
        size = self._data.loader.batch_size or 1
        prober = self._probing
        full = [keys for keys in prober.items(len(self._ready) + 1) if len(keys) == size]
        items = [*full, full[0][: (length_of(self._data.loader.sampler) or 0) % size]]
        prober.deadline, deadline = float("inf"), prober.deadline
        batches = [parcel.batch for parcel in prober.read(iter(items), self._reading)]
        prober.deadline = deadline
        return batches
