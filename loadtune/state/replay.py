"""Reads some of a batch's samples again, to see what they depend on. Only for a disposable copy."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from loadtune.pipeline.keys import Request
from loadtune.pipeline.nested import every_part
from loadtune.pipeline.source import ReadError, Source
from loadtune.state.draws import Draws, GeneratorStates
from loadtune.state.summary import digests
from loadtune.system.rng import derive_seed, seed_rngs

# In an outcome, the place of the collated batch.
_BATCH = -1
_ADDING = ("add", "append", "appendleft", "extend", "update")


class _Used(BaseException):
    """Carries the path of a spoilt value through the `except Exception` of code that retries."""


class Spoilt:
    """Stands in for a value. It may be overwritten or added to, but any use of it raises."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        return self.__setitem__ if name in _ADDING else self._refuse()

    def __setitem__(self, *_: Any, **__: Any) -> None:
        pass

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise _Used(self._path)

    __bool__ = __len__ = __iter__ = __getitem__ = __call__ = __index__ = __float__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __or__ = __ror__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __truediv__ = __format__ = _refuse
    __hash__ = object.__hash__


@dataclass
class Outcome:
    """Of one replay. Samples are listed by their place in the batch."""

    has_failed: bool = False
    # The path of the spoilt value that made it fail, if that is known.
    used: str | None = None
    # The digests of each sample's parts.
    samples: dict[int, dict[str, int]] = field(default_factory=dict)
    # Where each sample left the generators, and how often it drew from a new one.
    marks: dict[int, Any] = field(default_factory=dict)
    entropy: int = 0

    def differing_parts(self, other: "Outcome") -> set[str]:
        pairs = ((self.samples[p], other.samples[p]) for p in self.samples.keys() & other.samples)
        return {
            path
            for ours, theirs in pairs
            for path in ours.keys() | theirs.keys()
            if ours.get(path) != theirs.get(path)
        }


class Replay:
    """`start` holds the dataset's own generators as they were when the batch was begun."""

    def __init__(
        self, source: Source, request: Request, draws: Draws, start: GeneratorStates
    ) -> None:
        self._source = source
        self._draws = draws
        self.items = source.one_by_one(request.keys)
        self.size = len(self.items)
        start.restore()
        request.seed_rngs()
        self._first = draws.save()
        self._starts: dict[int, GeneratorStates] = {}

    def add(self, item: Any) -> int:
        """Takes one more sample, from another batch. Returns its place."""
        self.items.append(item)
        return len(self.items) - 1

    def in_turn(self, places: Sequence[int], *, reseeded: bool = False) -> Outcome:
        """With the batch's own draws, if `places` are its first ones; or with others."""
        self._first.restore()
        if reseeded:
            self._reseed()
        return self._run(places, starts={})

    def each_alike(self, places: Sequence[int]) -> Outcome:
        """Each sample has the draws that it had in the first such call, whatever came before."""
        self._first.restore()
        return self._run(places, self._starts)

    def _reseed(self) -> None:
        seed_rngs(derive_seed("replay"))
        self._draws.seed_own("replay")

    def _run(self, places: Sequence[int], starts: dict[int, GeneratorStates]) -> Outcome:
        outcome = Outcome()
        reads = []
        entropy = self._draws.entropy
        try:
            for place in places:
                if place not in starts:
                    starts[place] = self._draws.save()
                starts[place].restore()
                with self._draws.closely():
                    reads.append(self._source.read(self.items[place]))
                outcome.marks[place] = self._draws.position()
                outcome.samples[place] = _digests(reads[-1])
            with suppress(ReadError):
                batch = _digests(self._source.collate_some(self._source.joined(reads)))
                if list(places) == sorted(places):
                    outcome.samples[_BATCH] = batch
        except _Used as use:
            outcome.has_failed = True
            outcome.used = use.args[0]
        except Exception:
            outcome.has_failed = True
        outcome.entropy = self._draws.entropy - entropy
        return outcome


def _digests(sample: Any) -> dict[str, int]:
    for part in every_part(sample):
        if type(part) is Spoilt:
            raise _Used(part._path)
    return digests(sample)
