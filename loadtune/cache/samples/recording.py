"""Reads one sample through a view, and notes what can be kept and what must be done again.

An entry is a row of packed values: the list of operations, the input of each, and the sample with
a slot wherever it holds an operation's output.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from loadtune.cache.samples.codec import Packed, pack, unpack
from loadtune.cache.samples.proof import UNFOLLOWED, Route
from loadtune.cache.transforms import lookup_table
from loadtune.cache.transforms.chains import Chain
from loadtune.cache.transforms.cuts import TransformCuts
from loadtune.cache.transforms.lookup_table import Uint8Image
from loadtune.cache.transforms.trace import OutputUsed, TracedOutput, TraceSlot, is_token, seal_of
from loadtune.cache.transforms.views import Path, follow
from loadtune.pipeline.nested import map_parts
from loadtune.records.errors import describe_error

DRAWS = "the dataset draws random numbers outside its transforms, or works on their output"
FAILED = "the dataset catches an error, and gives something else in place of the sample"
UNCOPIED = "a sample cannot be copied"


class Operation(NamedTuple):
    """What a hit does again, with the transform at `path`. `replay` knows each `name`."""

    name: str
    path: Path
    detail: Any = None


class Recording:
    """With `keeps`, it makes an entry; `why_not` says what spoilt that."""

    def __init__(self, wiring: TransformCuts, keeps: bool) -> None:
        self._wiring = wiring
        self._keeps = keeps
        self.why_not: str | None = None
        # The chains that drew before their cut, with the step that did.
        self.drew: dict[str, int] = {}
        self.unfinished = 0
        self.route = Route()
        self._mark = wiring.draws.mark() if keeps else None
        self._operations: list[Operation] = []
        self._inputs: Packed = []
        self._seals: list[TraceSlot] = []
        self._tokens: list[weakref.ref[TracedOutput]] = []
        self._is_open = True
        self._is_touched = False

    def read(self, view: Any, key: Any) -> tuple[Any, Packed | None]:
        """Raises Touched if the sample has to be read again, now that more is known."""
        try:
            watched = self._wiring.draws.closely(self.route.on_call, UNFOLLOWED)
            with watched if self._keeps else nullcontext():
                sample = view[key]
            self._check_for_draws()
            skeleton = self._packed(sample)
            sample = self._filled(sample)
            # One that is lost, or is still held, has gone where it could not be followed.
            for seal, token in zip(self._seals, self._tokens, strict=True):
                if not seal.is_used or token() is not None:
                    self.touch(seal)
            if self._is_touched:
                raise OutputUsed
        except Exception:
            # Code in C refuses a token without asking it anything.
            for seal in self._seals[-1:]:
                self.touch(seal)
            raise
        finally:
            self._is_open = False
            for seal in self._seals:
                seal.value = lookup_table.finished(seal.value) if self._is_touched else seal.value
            self._seals = []
        if self.route.has_failure:
            self.why_not = self.why_not or FAILED
        if not self._keeps or self.why_not:
            return sample, None
        return sample, [*pack(list(map(tuple, self._operations))), *self._inputs, *skeleton]

    def call(self, path: Path, transform: Any, args: Any, kwargs: Any) -> Any:
        wiring = self._wiring
        takes_one = len(args) == 1 and not kwargs
        chain = wiring.chain(path, transform, takes_one)
        sealed = (args, kwargs)
        if chain.signature in wiring.opaque or not self._is_open:
            return transform(*args, **kwargs)
        met: list[TraceSlot] = []
        args, kwargs = self._filled(sealed, met)
        for seal in (seal for seal in met if type(seal.value) is Uint8Image):
            self.touch(seal)
        self._check_for_draws()
        count = len(chain.steps)
        tail = wiring.tails.get(chain.signature)
        cut = 0 if met or not self._keeps else wiring.cuts.get(chain.signature, count)
        if not takes_one:
            inputs = self._packed(sealed) if cut < count else []
            if cut == count:
                return self._watched(transform(*args, **kwargs), chain, 0)
            value = self._unfollowed(transform, *args, **kwargs)
            return self._sealed(value, chain, Operation("call", path), inputs)
        value = args[0]
        start = min(cut, count if tail is None else tail)
        for place in range(start):
            value = self._watched(chain.steps[place](value), chain, place)
        if start == count:
            return value
        return self._redone(path, chain, value, start, sealed[0][0] if met else value)

    def _redone(self, path: Path, chain: Chain, value: Any, start: int, kept: Any) -> Any:
        wiring = self._wiring
        is_tail = start == self._wiring.tails.get(chain.signature)
        form = lookup_table.form_of(value) if is_tail and kept is value and self._keeps else None
        if form is not None and wiring.table(chain, form) is not None:
            operation = Operation("pixels", path, form)
            kept = lookup_table.pixels_of(value, form)
        else:
            operation = Operation("steps", path, (start, chain.signature in wiring.tails))
        inputs = self._packed(kept)
        value = self._unfollowed(wiring.run, chain, value, start, True)
        return self._sealed(value, chain, operation, inputs)

    def _unfollowed(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A hit does this work again, so its route says nothing of what is kept."""
        self.route.is_followed = False
        try:
            return work(*args, **kwargs)
        finally:
            self.route.is_followed = True

    def pick(self, seal: TraceSlot, key: Any) -> Any:
        if (
            not self._is_open
            or type(seal.value) not in (dict, tuple)
            or type(key) not in (int, str)
        ):
            return seal.opened()[key]
        seal.is_used, operation = True, Operation("pick", (), (seal.slot, key, len(seal.value)))
        token = self._token(seal.value[key], seal.signature, operation, self._packed(None))
        # A member may be dropped, as in `image, _ = transform(image, mask)`.
        self._seals[-1].is_used = True
        if seal.value[key] is None:
            self.touch(seal)
        return token

    def unpack(self, seal: TraceSlot) -> Iterator[Any]:
        if not self._is_open or type(seal.value) is not tuple:
            return iter(seal.opened())
        return iter([self.pick(seal, place) for place in range(len(seal.value))])

    def touch(self, seal: TraceSlot) -> None:
        if self._is_open:
            self._is_touched = True
            if type(seal.value) is Uint8Image:
                self._wiring.tails.pop(seal.signature, None)
            else:
                self._wiring.opaque.add(seal.signature)
            raise OutputUsed

    def _watched(self, value: Any, chain: Chain, place: int) -> Any:
        if (mark := self._wiring.draws.mark()) != self._mark:
            self.drew.setdefault(chain.signature, place)
            self._mark = mark
            self.why_not = "a step drew where none had before"
        return value

    def _check_for_draws(self) -> None:
        if self._keeps and (mark := self._wiring.draws.mark()) != self._mark:
            self._mark = mark
            self.why_not = DRAWS

    def _packed(self, item: Any) -> Packed:
        try:
            return pack(item) if self._keeps and not self.why_not else []
        except Exception as error:
            self.why_not = f"{UNCOPIED} ({describe_error(error)})"
            return []

    def _sealed(self, value: Any, chain: Chain, operation: Operation, inputs: Packed) -> Any:
        self._mark = self._wiring.draws.mark() if self._keeps else None
        is_unfinished = type(value) is Uint8Image
        self.unfinished += is_unfinished
        if not (self._keeps or is_unfinished):
            return value
        if value is None or type(value) is bool:
            # `is None` would not show on a token.
            self.why_not = DRAWS
            return value
        return self._token(value, chain.signature, operation, inputs)

    def _token(
        self, value: Any, signature: str, operation: Operation, inputs: Packed
    ) -> TracedOutput:
        self._seals.append(TraceSlot(self, value, len(self._seals), signature))
        self._tokens.append(weakref.ref(token := TracedOutput(self._seals[-1])))
        self._operations.append(operation)
        self._inputs += inputs
        return token

    def _filled(self, item: Any, met: list[TraceSlot] | None = None) -> Any:
        def value_of(token: TracedOutput) -> Any:
            (seal := seal_of(token)).is_used = True
            if met is not None:
                met.append(seal)
            return seal.value

        return map_parts(item, is_token, value_of) if self._seals else item


def replay(wiring: TransformCuts, entry: Packed) -> tuple[Any, int]:
    """The sample, and how many of its images are unfinished. Raises where the dataset's own code
    might have gone another way."""
    parts = iter(entry)
    slots = list[Any]()
    for name, path, detail in unpack(parts):
        value = unpack(parts, slots)
        if name == "pick":
            slot, key, length = detail
            value = slots[slot][key] if len(slots[slot]) == length else None
        elif name == "call":
            value = follow(wiring.dataset, path)(*value[0], **value[1])
        else:
            chain = wiring.chain(path, follow(wiring.dataset, path), True)
            if name == "steps":
                value = wiring.run(chain, value, *detail)
            else:
                table = wiring.table(chain, detail) if chain.signature in wiring.tails else None
                value = table and Uint8Image(value, *table)
        if value is None or type(value) is bool:
            raise LookupError("a transform gave something new")
        slots.append(value)
    return unpack(parts, slots), sum(type(value) is Uint8Image for value in slots)


def contents(entry: Packed) -> list[Any]:
    """What an entry holds, with numbers for its slots."""
    parts = iter(entry)
    operations = unpack(parts)
    slots = range(len(operations))
    return [operations, *(unpack(parts, slots) for _ in range(len(operations) + 1))]
