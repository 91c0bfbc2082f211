"""Finds where a disposable dataset's transforms can be cut, by watching what each step does."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from loadtune.cache.samples.batches import OneByOne, is_batchwise
from loadtune.cache.samples.codec import Packed, exact_digest, pack, unpack
from loadtune.cache.samples.recording import DRAWS, FAILED, UNCOPIED, Recording, contents
from loadtune.cache.transforms import lookup_table
from loadtune.cache.transforms.chains import Chain
from loadtune.cache.transforms.cuts import TransformCuts
from loadtune.cache.transforms.trace import OutputUsed
from loadtune.cache.transforms.user_lines import DrawLocator, place_of_error
from loadtune.cache.transforms.views import Path, view_of
from loadtune.pipeline.source import Source
from loadtune.records.record import Lessons
from loadtune.state.graph.walk import Graph
from loadtune.state.watch import StateWatch
from loadtune.system.clock import perf_counter, thread_time
from loadtune.system.stopwatch import Cost, Stopwatch

# Rules of thumb: how long a step that keeps a count is called, to see whether it ever draws.
_MOST_REPEATS = 1024
_REPEATING_SECONDS = 0.25
# Each attempt that fails teaches something about one transform.
_MOST_ATTEMPTS = 16
# One sample that cannot be kept may be an odd one. If the first two cannot, few can.
_FAILURES_TO_GIVE_UP = 2
_UNSTEADY = "a sample is not the same twice, though it uses no generator that can be watched"
_UNFOLLOWED = "its transforms' output cannot be followed"
_CAUSES = {_UNSTEADY: "unsteady", _UNFOLLOWED: "output", FAILED: "fallback", UNCOPIED: "copy"}


class Misfit(NamedTuple):
    """Why the cache does not fit, as `Savings` holds it."""

    why: str
    cause: str = ""
    place: str = ""


class Kept(NamedTuple):
    """One sample's entry, and what making it cost."""

    key: Any
    entry: Packed
    cost: Cost


class CutFinder:
    """Reads samples several times over, and may leave the dataset in any state.

    If it `is_brief`, it repeats nothing. Its lessons then need batches to prove them.
    """

    def __init__(self, source: Source, caches: bool, finishes: bool, is_brief: bool) -> None:
        self.wiring = TransformCuts(source.dataset, Lessons(), finishes=False)
        self._caches = caches
        self._finishes = finishes
        self._is_brief = is_brief
        self._is_batchwise = is_batchwise(source)
        self._on_call: Callable[..., Any] = self._inspect
        self._view: Any = OneByOne(source.dataset)
        if not self._is_batchwise:
            self._view = view_of(source.dataset, lambda *call: self._on_call(*call))
        self._tails: dict[str, int | None] = {}
        self._counting: set[int] = set()
        # Those of the last read.
        self._turns: set[int] = set()
        # Where the dataset was first seen to work on a transform's output.
        self._touched_at: str | None = None
        # Each sample that could not be kept, with the reason.
        self._failures: list[tuple[Any, str]] = []
        # For each call that a table could end: its chain, its own seconds and the table's, and the
        # bytes that would not be sent.
        self._savings: list[tuple[str, float, float, int]] = []
        self._studied = 0
        self.kept: list[Kept] = []
        self.misfit = None if caches else Misfit("it was not tried")

    def learn(self, keys: Sequence[Any], watch: StateWatch) -> None:
        """Stops as soon as neither lever can fit. `watch` is on the dataset."""
        for key in keys:
            if self._studied >= _FAILURES_TO_GIVE_UP and not (self._caches or self._open_tails()):
                break
            self._study(key)
        self.wiring.keeps_state = bool(watch.changes())
        if self._failures and (self.wiring.keeps_state or not self.kept):
            self.misfit = self._explained(*self._failures[0])
        # A tail stays only where the dataset returns its output untouched.
        self.wiring.tails = self._open_tails()
        for key in keys[:2] if self.wiring.tails else ():
            self._record(key, False)

    @property
    def lessons(self) -> Lessons:
        wiring = self.wiring
        return Lessons(
            cuts=wiring.cuts,
            tails=wiring.tails,
            opaque=tuple(sorted(wiring.opaque)),
            keeps_state=wiring.keeps_state,
            turns=tuple(sorted(wiring.proved_turns)),
        )

    @property
    def tail_savings(self) -> tuple[float, float, float]:
        """For one sample: the seconds of the steps that tables stand for, the tables' own seconds,
        and the bytes that are not sent."""
        used = [each[1:] for each in self._savings if each[0] in self.wiring.tails]
        steps, finishing, saved = (sum(each[n] for each in used) / self._studied for n in range(3))
        return steps, finishing, saved

    def _study(self, key: Any) -> None:
        cuts = dict(self.wiring.cuts)
        self._studied += 1
        if not self._is_batchwise:
            self._on_call = self._inspect
            self._view[key]
        if not self._caches:
            return
        kept, why = self._record(key, True)
        if kept and not self._is_repeated(kept):
            self._failures = [(key, _UNSTEADY)]
            self.kept = []
            self._caches = False
        elif kept:
            # Entries from before the cut moved have the wrong size.
            self.kept = [*self.kept, kept] if cuts == self.wiring.cuts else [kept]
        else:
            self._failures.append((key, why or _UNFOLLOWED))
            self._caches = bool(self.kept) or len(self._failures) < _FAILURES_TO_GIVE_UP

    def _open_tails(self) -> dict[str, int]:
        tails = {name: start for name, start in self._tails.items() if start is not None}
        return {name: start for name, start in tails.items() if name not in self.wiring.opaque}

    def _inspect(self, path: Path, transform: Any, args: Any, kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return transform(*args, **kwargs)
        chain = self.wiring.chain(path, transform, True)
        value = args[0]
        images: dict[int, tuple[Any, Any]] = {}
        seconds = []
        for place, step in enumerate(chain.steps):
            if self._finishes and (form := lookup_table.form_of(value)):
                images[place] = form, lookup_table.pixels_of(value, form)
            cuts = self.wiring.cuts
            is_kept = self._caches and place < cuts.get(chain.signature, place + 1)
            # A lone step, such as one that reads the file, is judged by whole entries.
            if is_kept and chain.steps[1:]:
                value, took, is_steady = self._judged(step, value)
                if not is_steady:
                    cuts[chain.signature] = place
            else:
                value, took = _timed(step, value)
            seconds.append(took)
        self._note_tail(chain, images, seconds, value)
        return value

    def _judged(self, step: Any, value: Any) -> tuple[Any, float, bool]:
        """The step's output, its seconds, and whether its output may be kept."""
        packed = None
        # If this fails, the recording will say that it cannot be kept, should the cut fall here.
        with suppress(Exception):
            packed = pack(value)
        draws = self.wiring.draws
        watch = watch_of(step)
        mark = draws.mark()
        # Watching slows a step, so a thorough study does it on copies that are not timed.
        with draws.closely() if self._is_brief else nullcontext():
            output, took = _timed(step, value)
        if draws.mark() != mark:
            return output, took, False
        repeats = 0 if self._is_brief else 1
        if watch.changes() and id(step) not in self._counting:
            self._counting.add(id(step))
            # A count cannot be run up in time on a step that is slow itself.
            repeats = _MOST_REPEATS if took < _REPEATING_SECONDS / 4 else repeats
        is_steady = not (packed and repeats) or self._is_steady(step, packed or [], repeats)
        return output, took, is_steady

    def _is_steady(self, step: Any, packed: Packed, repeats: int) -> bool:
        """Whether it draws nothing, and gives the same output for copies of the same input."""
        try:
            first = unpack(iter(packed))
        except Exception:
            return True
        draws = self.wiring.draws
        mark = draws.mark()
        with draws.closely():
            output = exact_digest(step(first))
        until = perf_counter() + _REPEATING_SECONDS
        for _ in range(repeats):
            if draws.mark() != mark or exact_digest(step(unpack(iter(packed)))) != output:
                return False
            if perf_counter() > until:
                break
        return draws.mark() == mark

    def _note_tail(
        self, chain: Chain, images: dict[int, tuple[Any, Any]], seconds: list[float], output: Any
    ) -> None:
        name = chain.signature
        if name not in self._tails:
            self._tails[name] = None
            for place in sorted(images, reverse=True) if lookup_table.is_float(output) else ():
                watch = watch_of(chain.steps[place:])
                with self.wiring.draws.closely():
                    table = self.wiring.try_table(chain, place, images[place][0])
                if table is None or watch.changes():
                    break
                self._tails[name] = place
                chain.tables[images[place][0]] = table
        if (start := self._tails[name]) is None or start not in images:
            return
        form, pixels = images[start]
        if (table := chain.tables.get(form) or self.wiring.try_table(chain, start, form)) is None:
            return
        began = thread_time()
        lookup_table.look_up(pixels[None], table)
        finishing = thread_time() - began
        self._savings.append((name, sum(seconds[start:]), finishing, output.nbytes - pixels.nbytes))
        if not lookup_table.gives(table, pixels, output):
            self._tails[name] = None

    def _record(self, key: Any, keeps: bool) -> tuple[Kept | None, str | None]:
        stopwatch = Stopwatch(alone=True)
        for _ in range(_MOST_ATTEMPTS):
            stopwatch.start()
            recording = Recording(self.wiring, keeps)
            self._on_call = recording.call
            try:
                entry = recording.read(self._view, key)[1]
            except OutputUsed as error:
                self._touched_at = self._touched_at or place_of_error(error)
                continue
            self._turns = recording.route.turns
            if not recording.drew:
                return Kept(key, entry, stopwatch.stop()) if entry else None, recording.why_not
            self.wiring.cuts |= recording.drew
        return None, _UNFOLLOWED

    def _is_repeated(self, kept: Kept) -> bool:
        if not self._is_brief:
            cuts = dict(self.wiring.cuts)
            again = self._record(kept.key, True)[0]
            if cuts != self.wiring.cuts:
                return True
            if again is None or _digest(again) != _digest(kept):
                return False
        self.wiring.proved_turns |= self._turns
        return True

    def _explained(self, key: Any, why: str) -> Misfit:
        """For a draw, the sample is read once more, to find the line."""
        if why != DRAWS:
            cause = next((_CAUSES[text] for text in _CAUSES if why.startswith(text)), "")
            return Misfit(why, cause)
        locator = DrawLocator(self.wiring.draws)
        self._on_call = locator.call
        place = locator.locate(lambda: self._view[key])
        if self._is_batchwise:
            why = "the dataset reads whole batches, and draws random numbers as it does"
            return Misfit(why, "batch-draws", place or "")
        if place is not None:
            return Misfit("the dataset draws random numbers outside its transforms", "draws", place)
        if self._touched_at is not None:
            why = "the dataset calls random transforms, and works on their output"
            return Misfit(why, "output", self._touched_at)
        return Misfit(DRAWS, "draws")


def _timed(step: Any, value: Any) -> tuple[Any, float]:
    began = thread_time()
    output = step(value)
    return output, thread_time() - began


def _digest(kept: Kept) -> str:
    return exact_digest(contents(kept.entry))


def watch_of(item: Any) -> StateWatch:
    return StateWatch(Graph({"item": item}), compares_large=False)
