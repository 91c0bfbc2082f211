"""The phases of `autotune`, in order, and the record that they come to."""

from contextlib import ExitStack, closing

from loadtune.pipeline.device import CopyStream
from loadtune.probe import reuse
from loadtune.probe.bench import ProbeBench
from loadtune.probe.costs import count_epoch, joint_cost_model, measure_costs
from loadtune.probe.faster_step import time_step_changes
from loadtune.probe.fewer_threads import try_fewer_threads
from loadtune.probe.probe import Probe
from loadtune.probe.screening import screen
from loadtune.probe.trials.epoch import TrialLoop
from loadtune.probe.trials.loader import TrialLoader
from loadtune.probe.trials.runner import TrialRunner
from loadtune.records.findings import Finding, finding
from loadtune.records.record import Record, SamplePart
from loadtune.records.storage import PathLike
from loadtune.screen.epoch_counter import EpochCounter
from loadtune.screen.reading.breakdown import scaled_to
from loadtune.search.advisor import Advisor
from loadtune.search.explain.notes import explain_search
from loadtune.search.explain.record import (
    JobTotals,
    Measurements,
    Recommendation,
    build_record,
    with_findings,
)
from loadtune.search.offline import OfflineSearch
from loadtune.search.sampled_jobs import trials_to_record


class Phases:
    """Screens the data, times its costs and the step's variants, searches, and explains."""

    def __init__(self, probe: Probe, try_compile: bool | None) -> None:
        self._probe = probe
        self._try_compile = try_compile
        # What the record needs, which an interrupt may ask for at any time.
        self._stages: tuple[SamplePart, ...] = ()
        self._tuning: OfflineSearch | None = None

    def run(self, cache: PathLike | None) -> Record:
        """Returns the same record on every rank. The first may reuse it from `cache`."""
        probe = self._probe
        ranks = probe.ranks
        if not ranks.is_first:
            cache = None
        with ExitStack() as stack:
            loader = screen(probe, stack)
            verdict = loader.verdict
            self._stages = verdict.costs.stages
            key = reuse.cache_key(probe.space, verdict, probe.steps.signature(), self._try_compile)
            reused = ranks.from_first(
                None if cache is None else reuse.load(cache, key, probe.space)
            )
            if reused is not None:
                return reused
            counter = None
            if not verdict.stop and probe.space.allowed():
                counter = self._tune(loader)
        record = self._record(self._explain(loader, counter), key)
        if cache is not None:
            record = with_findings(record, reuse.store(cache, record))
        return ranks.from_first(record)

    def interrupted_record(self) -> Record:
        """The finished trials, with the user's settings if they can stand."""
        note = finding("interrupted", "Tuning was interrupted, and your settings stand.")
        self._probe.findings.insert(0, note)
        return self._record(None, {})

    def _tune(self, loader: TrialLoader) -> EpochCounter | None:
        """Searches, if there is time. Returns what counted an iterable dataset's epochs."""
        probe = self._probe
        measured = measure_costs(probe, loader)
        counter = count_epoch(probe, loader) if loader.source.iterable else None
        model = joint_cost_model(probe, measured, loader.stopped)
        if model is None or measured is None:
            return counter
        changes = time_step_changes(probe, loader, model, measured, self._try_compile)
        # Its batches would count towards the memory of each trial.
        del measured
        loop = TrialLoop(probe.steps, changes, CopyStream(probe.steps.device))
        with closing(TrialRunner(loader, loop, model, probe.nvml)) as runner:
            bench = ProbeBench(probe, runner, counter)
            self._tuning = OfflineSearch(
                Advisor(probe.space, model), bench, budget=probe.budget.usable
            )
            self._tuning.run()
            try_fewer_threads(probe, runner, self._tuning)
        return counter

    def _explain(self, loader: TrialLoader, counter: EpochCounter | None) -> Recommendation | None:
        """Adds the findings that explain the picks. Returns None if there are no picks."""
        probe = self._probe
        stopped: Finding | None = loader.stopped
        if stopped is None and counter is not None:
            stopped = counter.stopped
        if stops := probe.ranks.all_findings(stopped):
            # Trials of a dataset that had to be stopped prove nothing.
            self._tuning = None
            probe.findings.insert(0, stops[0])
        if self._tuning is None:
            return None
        best, stock, without_device = self._tuning.picks()
        explained, skipped = explain_search(self._tuning, best, probe.budget.seconds)
        probe.findings.extend(filter(None, explained))
        if counter is not None:
            notes = [counter.order_note(pick.config.num_workers) for pick in (best, stock)]
            probe.findings.extend(probe.ranks.all_findings(*notes))
        return Recommendation(best, stock, without_device, skipped)

    def _record(self, recommendation: Recommendation | None, key: dict[str, str]) -> Record:
        probe = self._probe
        space = probe.space
        tuning = self._tuning
        costs = tuning.model.costs if tuning else None
        measurements = Measurements(
            trials=tuple(trials_to_record(tuning)) if tuning else (),
            costs=costs,
            stages=scaled_to(self._stages, costs, space.work),
            compilation=tuning.model.compilation if tuning else None,
            layout=space.facts.layout,
            savings=space.facts.savings,
        )
        return build_record(
            "probe",
            space,
            probe.findings,
            recommendation=recommendation,
            measurements=measurements,
            totals=JobTotals(probe.budget.elapsed()),
            baseline=probe.data.baseline,
            key=key,
        )
