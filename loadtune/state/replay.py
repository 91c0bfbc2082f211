"""Reads some of a batch's samples again, to see what they depend on. Only for a disposable copy."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from loadtune.pipeline.keys import Request
from loadtune.pipeline.nested import every_part
from loadtune.pipeline.source import ReadError, Source
from loadtune.state.draws import DrawDetector, GeneratorStates
from loadtune.state.values.digest import checksums_by_path
from loadtune.system.rng import derive_seed, seed_rngs

# In an outcome, the position of the collated batch.
_BATCH = -1
# The methods that add to a container without reading it.
_ADDING = ("add", "append", "appendleft", "extend", "update")
# Python looks these up on the class, where `__getattr__` does not catch them.
_REFUSED_OPERATORS = (
    *("bool", "len", "iter", "getitem", "call", "index", "float", "format"),
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "or", "ror"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
)


class _PoisonUsed(BaseException):
    """Carries the path of a poisoned value through the `except Exception` of code that retries."""


class Poison:
    """Stands in for a value. It may be overwritten or added to, but any use of it raises."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in _ADDING:
            self._refuse()
        return self.__setitem__

    def __setitem__(self, *_: object, **__: object) -> None:
        pass

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise _PoisonUsed(self._path)


for _operator in _REFUSED_OPERATORS:
    setattr(Poison, f"__{_operator}__", Poison._refuse)


@dataclass
class ReplayOutcome:
    """What one replay gave. Samples are listed by their position in the batch."""

    has_failed: bool = False
    # The path of the poisoned value that made it fail, if that is known.
    used: str | None = None
    # The digests of each sample's parts.
    samples: dict[int, dict[str, int]] = field(default_factory=dict)
    # Where each sample left the generators.
    marks: dict[int, object] = field(default_factory=dict)
    # How often the samples drew from a new generator, or looked at the clock.
    entropy: int = 0

    def differing_parts(self, other: "ReplayOutcome") -> set[str]:
        """The paths of the parts that differ, in the samples that both have."""
        paths: set[str] = set()
        for position in self.samples.keys() & other.samples.keys():
            ours = self.samples[position]
            theirs = other.samples[position]
            paths.update(path for path in ours | theirs if ours.get(path) != theirs.get(path))
        return paths


class Replay:
    """Reads the samples of `request` again, one by one.

    `start` holds the dataset's own generators as they were when the batch was begun.
    """

    def __init__(
        self, source: Source, request: Request, draws: DrawDetector, start: GeneratorStates
    ) -> None:
        self._source = source
        self._draws = draws
        self.items = source.one_by_one(request.keys)
        self.size = len(self.items)
        start.restore()
        request.seed_rngs()
        self._first = draws.save()
        self._starts: dict[int, GeneratorStates] = {}

    def add(self, item: object) -> int:
        """Takes one more sample, from another batch. Returns its position."""
        self.items.append(item)
        return len(self.items) - 1

    def in_turn(self, positions: Sequence[int], *, reseeded: bool = False) -> ReplayOutcome:
        """Reads these samples one after the other, from the batch's seed or from another."""
        self._first.restore()
        if reseeded:
            self._reseed()
        return self._run(positions, starts={})

    def each_alike(self, positions: Sequence[int]) -> ReplayOutcome:
        """Reads these samples, each with the draws that it had in the first such call."""
        self._first.restore()
        return self._run(positions, self._starts)

    def _reseed(self) -> None:
        seed_rngs(derive_seed("replay"))
        self._draws.seed_own("replay")

    def _run(self, positions: Sequence[int], starts: dict[int, GeneratorStates]) -> ReplayOutcome:
        outcome = ReplayOutcome()
        reads = []
        entropy = self._draws.entropy
        try:
            for position in positions:
                if position not in starts:
                    starts[position] = self._draws.save()
                starts[position].restore()
                with self._draws.tracing_calls():
                    reads.append(self._source.read(self.items[position]))
                outcome.marks[position] = self._draws.position()
                outcome.samples[position] = _digests(reads[-1])
            with suppress(ReadError):
                batch = _digests(self._source.collate_some(self._source.joined(reads)))
                if list(positions) == sorted(positions):
                    outcome.samples[_BATCH] = batch
        except _PoisonUsed as use:
            outcome.has_failed = True
            outcome.used = use.args[0]
        except Exception:
            outcome.has_failed = True
        outcome.entropy = self._draws.entropy - entropy
        return outcome


def _digests(sample: Any) -> dict[str, int]:
    """The digests of a sample's parts. Returning a poisoned value counts as using it."""
    for part in every_part(sample):
        if type(part) is Poison:
            raise _PoisonUsed(part._path)
    return checksums_by_path(sample)
