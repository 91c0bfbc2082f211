"""Finds where a disposable dataset's transforms can be cut, by watching what each step does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from loadtune.cache.samples.batches import SingleSampleDataset, is_batchwise
from loadtune.cache.samples.codec import Packed, strict_digest
from loadtune.cache.samples.entry import contents
from loadtune.cache.samples.misfits import Misfit, MisfitCause, is_draw
from loadtune.cache.samples.recording import Recording
from loadtune.cache.samples.transforms import lookup_table
from loadtune.cache.samples.transforms.chains import Chain
from loadtune.cache.samples.transforms.cuts import TransformCuts
from loadtune.cache.samples.transforms.placeholders import OutputUsedError
from loadtune.cache.samples.transforms.views import AttributePath, OnCall, view_of
from loadtune.cache.samples.trials.steps import StepTester, run_step
from loadtune.cache.samples.trials.table_finder import StepInput, TableFinder, TableSavings
from loadtune.cache.samples.trials.user_lines import DrawLocator, location_of_error
from loadtune.pipeline.source import Source
from loadtune.records.record import Lessons
from loadtune.state.watch import StateWatch
from loadtune.system.stopwatch import Cost, Stopwatch

# Each attempt that fails moves one cut, or rules out one transform.
_MOST_ATTEMPTS = 16
# One sample that cannot be cached may be an odd one. If the first two cannot, few can.
_FAILURES_TO_GIVE_UP = 2
# Rule of thumb: the samples on which to see whether the dataset uses an image after its table.
_TABLE_CHECKS = 2
_NOT_TRIED = Misfit("it was not tried")
_UNSTEADY = Misfit(
    "a sample is not the same twice, though it uses no generator that can be watched",
    MisfitCause.UNSTEADY,
)
_UNTRACEABLE = Misfit("its transforms' output cannot be followed", MisfitCause.OUTPUT)


class RecordedSample(NamedTuple):
    """One sample's entry, with the cost and the code path of the read that made it."""

    key: Any
    entry: Packed
    cost: Cost
    edges: set[int]


class CutReport(NamedTuple):
    """What a `CutFinder` has found."""

    cuts: TransformCuts
    samples: list[RecordedSample]
    # Why the sample cache does not fit. Lookup tables may fit all the same.
    misfit: Misfit | None
    table_savings: TableSavings


class CutFinder:
    """Reads samples several times over, and may leave the dataset in any state.

    It looks for cuts if it `caches`, and for lookup tables if it `finishes`. If it `is_brief`, it
    reads no sample twice to compare, so whole batches have to confirm what it finds.
    """

    def __init__(self, source: Source, *, caches: bool, finishes: bool, is_brief: bool) -> None:
        self._cuts = TransformCuts(source.dataset, Lessons(), finishes=False)
        # It turns off once the sample cache is known not to fit.
        self._caches = caches
        self._finishes = finishes
        self._is_brief = is_brief
        self._is_batchwise = is_batchwise(source)
        self._steps = StepTester(self._cuts, is_brief)
        self._tables = TableFinder(self._cuts)
        self._samples: list[RecordedSample] = []
        # The key of each sample that cannot be cached, with the reason.
        self._failures: list[tuple[Any, Misfit]] = []
        # Where the dataset was first seen to work on a transform's output.
        self._output_used_at: str | None = None

    def find(self, keys: Sequence[Any], watch: StateWatch) -> CutReport:
        """Reads `keys`, until neither cuts nor tables can fit. `watch` is on the dataset."""
        misfit = None if self._caches else _NOT_TRIED
        count = 0
        for key in keys:
            if count >= _FAILURES_TO_GIVE_UP and not (self._caches or self._tables.starts()):
                break
            self._try_sample(key)
            count += 1
        self._cuts.keeps_state = bool(watch.changes())
        if self._failures and (self._cuts.keeps_state or not self._samples):
            misfit = self._explain(*self._failures[0])
        self._cuts.table_starts = self._tables.starts()
        if self._cuts.table_starts:
            # A read drops the table of any transform whose output the dataset uses.
            for key in keys[:_TABLE_CHECKS]:
                self._record(key, makes_entry=False)
        return CutReport(self._cuts, self._samples, misfit, self._tables.mean_savings(count))

    def _view(self, on_call: OnCall) -> Any:
        if self._is_batchwise:
            return SingleSampleDataset(self._cuts.dataset)
        return view_of(self._cuts.dataset, on_call)

    def _try_sample(self, key: Any) -> None:
        positions = dict(self._cuts.positions)
        if not self._is_batchwise:
            self._view(self._inspect_transform)[key]
        if not self._caches:
            return
        outcome = self._record(key, makes_entry=True)
        if isinstance(outcome, Misfit):
            self._failures.append((key, outcome))
            self._caches = bool(self._samples) or len(self._failures) < _FAILURES_TO_GIVE_UP
        elif not self._verify(outcome):
            self._failures = [(key, _UNSTEADY)]
            self._samples = []
            self._caches = False
        elif positions == self._cuts.positions:
            self._samples.append(outcome)
        else:
            # Entries from before a cut moved have the wrong size.
            self._samples = [outcome]

    def _inspect_transform(
        self, path: AttributePath, transform: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Runs a transform step by step, to cut it before its first random step and try tables."""
        if len(args) != 1 or kwargs:
            return transform(*args, **kwargs)
        chain = self._cuts.chain(path, transform, takes_one=True)
        value = args[0]
        images: dict[int, StepInput] = {}
        seconds = []
        for index, step in enumerate(chain.steps):
            image_format = lookup_table.format_of(value) if self._finishes else None
            if image_format is not None:
                images[index] = StepInput(image_format, lookup_table.pixels_of(value, image_format))
            if self._needs_test(chain, index):
                run = self._steps.run(step, value)
            else:
                run = run_step(step, value)
            if run.is_random:
                self._cuts.positions[chain.signature] = index
            value = run.output
            seconds.append(run.seconds)
        self._tables.add_call(chain, images, seconds, value)
        return value

    def _needs_test(self, chain: Chain, index: int) -> bool:
        # A lone step, such as one that reads the file, is judged by comparing whole entries.
        if not self._caches or len(chain.steps) == 1:
            return False
        return index < self._cuts.positions.get(chain.signature, len(chain.steps))

    def _record(self, key: Any, *, makes_entry: bool) -> RecordedSample | Misfit:
        """Reads a sample as a miss would, and again for as long as that changes the cuts."""
        stopwatch = Stopwatch(alone=True)
        for _ in range(_MOST_ATTEMPTS):
            stopwatch.start()
            recording = Recording(self._cuts, makes_entry=makes_entry)
            try:
                entry = recording.read(self._view(recording.call_transform), key)[1]
            except OutputUsedError as error:
                if not self._output_used_at:
                    self._output_used_at = location_of_error(error)
                continue
            if recording.earlier_cuts:
                self._cuts.positions |= recording.earlier_cuts
            elif entry is not None:
                return RecordedSample(key, entry, stopwatch.stop(), recording.code_path.edges)
            else:
                return recording.misfit or _UNTRACEABLE
        return _UNTRACEABLE

    def _verify(self, sample: RecordedSample) -> bool:
        """Whether a second read gives the same entry. If so, its code path counts as verified."""
        if self._is_brief:
            self._cuts.verified_edges |= sample.edges
            return True
        positions = dict(self._cuts.positions)
        again = self._record(sample.key, makes_entry=True)
        if positions != self._cuts.positions:
            # Entries from either side of a new cut cannot be compared.
            return True
        if isinstance(again, Misfit) or _digest(again) != _digest(sample):
            return False
        self._cuts.verified_edges |= again.edges
        return True

    def _explain(self, key: Any, misfit: Misfit) -> Misfit:
        """Narrows a draw down to its kind and its line, by reading the sample once more."""
        if not is_draw(misfit):
            return misfit
        locator = DrawLocator(self._cuts.draws)
        view = self._view(locator.call_transform)
        location = locator.locate(lambda: view[key])
        if self._is_batchwise:
            why = "the dataset reads whole batches, and uses random numbers as it does"
            return Misfit(why, MisfitCause.BATCH_DRAWS, location or "")
        if location is not None:
            why = "the dataset uses random numbers outside its transforms"
            return Misfit(why, MisfitCause.DRAWS, location)
        if self._output_used_at is not None:
            why = "the dataset calls random transforms, and works on their output"
            return Misfit(why, MisfitCause.OUTPUT, self._output_used_at)
        return misfit


def _digest(sample: RecordedSample) -> str:
    return strict_digest(contents(sample.entry))
