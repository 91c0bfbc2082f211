"""Finds where a disposable dataset's transforms can be cut, by watching what each step does."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from loadtune.records.record import Lessons
from loadtune.rewiring import tables
from loadtune.rewiring.chains import Chain
from loadtune.rewiring.packing import Packed, exact_digest, pack, unpack
from loadtune.rewiring.recording import Recording, contents
from loadtune.rewiring.tokens import Touched
from loadtune.rewiring.views import Path, view_of
from loadtune.rewiring.wiring import Wiring
from loadtune.state.graph import Graph
from loadtune.state.watch import Watch

# Rules of thumb: how long a step that keeps a count is called, to see whether it ever draws.
_MOST_REPEATS, _REPEATING_SECONDS = 1024, 0.25
# Each attempt that fails teaches something about one transform.
_MOST_ATTEMPTS = 16
_UNSTEADY = "a sample is not the same twice, though it uses no generator that can be watched"


class Study:
    """Reads `keys` several times over, and may leave the dataset in any state."""

    def __init__(self, dataset: Any, keys: Sequence[Any], caches: bool, finishes: bool) -> None:
        self._wiring = Wiring(dataset, Lessons(), finishes=False)
        self._caches, self._finishes = caches, finishes
        self._on_call: Callable[..., Any] = self._inspect
        self._view = view_of(dataset, lambda *call: self._on_call(*call))
        self._tails: dict[str, int | None] = {}
        self._counting: set[int] = set()
        # Those of the last read.
        self._turns: set[int] = set()
        # For each call that a table could end: its chain, its own seconds and the table's, and the
        # bytes that would not be sent.
        self._savings: list[tuple[str, float, float, int]] = []
        self.entries: list[Packed] = []
        self.why_not_kept: str | None = None if caches else "it was not tried"
        self._keeps_state = self._inspect_all(dataset, keys)
        if caches:
            self._record_all(keys)
        self._try_tails(keys)

    @property
    def lessons(self) -> Lessons:
        wiring = self._wiring
        return Lessons(
            cuts=wiring.cuts,
            tails=wiring.tails,
            opaque=tuple(sorted(wiring.opaque)),
            keeps_state=self._keeps_state,
            turns=tuple(sorted(wiring.proved_turns)),
        )

    @property
    def tail_seconds(self) -> tuple[float, float]:
        """Over all keys: what the steps that tables stand for took, and what the tables did."""
        used = [each for each in self._savings if each[0] in self._wiring.tails]
        return sum(each[1] for each in used), sum(each[2] for each in used)

    @property
    def bytes_saved(self) -> int:
        return sum(each[3] for each in self._savings if each[0] in self._wiring.tails)

    def _inspect_all(self, dataset: Any, keys: Sequence[Any]) -> bool:
        """Whether reading changes any state."""
        watch = _watch_of(dataset)
        for key in keys:
            self._view[key]
        return bool(watch.changes())

    def _inspect(self, path: Path, transform: Any, args: Any, kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return transform(*args, **kwargs)
        chain, value = self._wiring.chain(path, transform, True), args[0]
        images: dict[int, tuple[Any, Any]] = {}
        seconds = []
        for place, step in enumerate(chain.steps):
            if self._finishes and (form := tables.form_of(value)):
                images[place] = form, tables.pixels_of(value, form)
            cuts = self._wiring.cuts
            is_kept = self._caches and place < cuts.get(chain.signature, place + 1)
            # A lone step, such as one that reads the file, is judged by whole entries.
            if is_kept and chain.steps[1:] and not self._is_steady(step, value):
                cuts[chain.signature] = place
            began = time.thread_time()
            value = step(value)
            seconds.append(time.thread_time() - began)
        self._note_tail(chain, images, seconds, value)
        return value

    def _is_steady(self, step: Any, value: Any) -> bool:
        """Whether it draws nothing, and gives the same output for the same input."""
        try:
            packed = pack(value)
            copies = iter(lambda: unpack(iter(packed)), object())
            first = next(copies)
        except Exception:
            # The recording will say that this cannot be kept, if the cut falls here.
            return True
        draws, watch = self._wiring.draws, _watch_of(step)
        mark = draws.mark()
        with draws.closely():
            output = exact_digest(step(first))
        repeats, until = 1, time.perf_counter() + _REPEATING_SECONDS
        if watch.changes() and id(step) not in self._counting:
            self._counting.add(id(step))
            repeats = _MOST_REPEATS
        for _ in range(repeats):
            if draws.mark() != mark or exact_digest(step(next(copies))) != output:
                return False
            if time.perf_counter() > until:
                break
        return draws.mark() == mark

    def _note_tail(
        self, chain: Chain, images: dict[int, tuple[Any, Any]], seconds: list[float], output: Any
    ) -> None:
        name = chain.signature
        if name not in self._tails:
            self._tails[name] = None
            for place in sorted(images, reverse=True) if tables.is_float(output) else ():
                watch = _watch_of(chain.steps[place:])
                with self._wiring.draws.closely():
                    table = self._wiring.try_table(chain, place, images[place][0])
                if table is None or watch.changes():
                    break
                self._tails[name], chain.tables[images[place][0]] = place, table
        if (start := self._tails[name]) is None or start not in images:
            return
        form, pixels = images[start]
        if (table := chain.tables.get(form) or self._wiring.try_table(chain, start, form)) is None:
            return
        began = time.thread_time()
        tables.look_up(pixels[None], table)
        finishing = time.thread_time() - began
        self._savings.append((name, sum(seconds[start:]), finishing, output.nbytes - pixels.nbytes))
        if not tables.gives(table, pixels, output):
            self._tails[name] = None

    def _record(self, key: Any, keeps: bool) -> tuple[Packed | None, str | None]:
        for _ in range(_MOST_ATTEMPTS):
            recording = Recording(self._wiring, keeps)
            self._on_call = recording.call
            with suppress(Touched):
                entry = recording.read(self._view, key)[1]
                self._turns = recording.route.turns
                if not recording.drew:
                    return entry, recording.why_not
                self._wiring.cuts |= recording.drew
        return None, "its transforms' output cannot be followed"

    def _record_all(self, keys: Sequence[Any]) -> None:
        whys = []
        for key in keys:
            entry, why = self._record(key, True)
            whys.append(why)
            self.entries += [entry] if entry else []
            if entry and not self._is_repeated(key, entry):
                self.entries, whys = [], [_UNSTEADY]
                break
        if not self.entries or (self._keeps_state and any(whys)):
            self.why_not_kept = next(filter(None, whys))

    def _is_repeated(self, key: Any, entry: Packed) -> bool:
        cuts = dict(self._wiring.cuts)
        again = self._record(key, True)[0]
        if cuts != self._wiring.cuts:
            return True
        if again is None or exact_digest(contents(again)) != exact_digest(contents(entry)):
            return False
        self._wiring.proved_turns |= self._turns
        return True

    def _try_tails(self, keys: Sequence[Any]) -> None:
        """A tail stays only where the dataset returns its output untouched."""
        tails = {name: start for name, start in self._tails.items() if start is not None}
        self._wiring.tails = {name: tails[name] for name in tails.keys() - self._wiring.opaque}
        for key in keys[:2] if self._wiring.tails else ():
            self._record(key, False)


def _watch_of(item: Any) -> Watch:
    return Watch(Graph({"item": item}), compares_large=False)
