"""What the sample cache stores of one sample, and how a hit makes the sample from it.

An entry is a row of packed values: the list of operations, the input of each, and the sample with
a slot's number wherever it holds an operation's output.
"""

from typing import Any, NamedTuple

from loadtune.cache.samples.codec import Packed, pack, strict_digest, unpack
from loadtune.cache.samples.misfits import Misfit, MisfitCause
from loadtune.cache.samples.transforms.cuts import TransformCuts
from loadtune.cache.samples.transforms.lookup_table import Uint8Image
from loadtune.cache.samples.transforms.views import AttributePath, follow
from loadtune.records.errors import describe_error

# The kinds of operation. They are plain text, since an enum takes longer to unpickle on each hit.
# Runs a transform's steps. Its detail is the first of them, and whether a table may end them.
RUN_STEPS = "steps"
# Calls a transform that takes several arguments, or keywords.
CALL = "call"
# Pairs an image's bytes with their lookup table. Its detail is their `ImageFormat`.
ADD_TABLE = "pixels"
# Takes a member of an earlier output. Its detail is that one's slot, the key, and its length.
GET_MEMBER = "pick"


class Operation(NamedTuple):
    """One thing that a hit has to do, with the transform at `path`."""

    kind: str
    path: AttributePath
    detail: Any = None


class EntryBuilder:
    """Collects an entry during a read. It packs nothing unless `is_on`, or after a `misfit`."""

    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        # Why this sample cannot be cached.
        self.misfit: Misfit | None = None
        self._operations: list[Operation] = []
        self._inputs: Packed = []

    def pack(self, item: Any) -> Packed:
        """Copies `item` as it is now, before a later step can write to it."""
        if not self.is_on or self.misfit is not None:
            return []
        try:
            return pack(item)
        except Exception as error:
            why = f"a sample cannot be copied ({describe_error(error)})"
            self.misfit = Misfit(why, MisfitCause.COPY)
            return []

    def add(self, operation: Operation, inputs: Packed) -> None:
        self._operations.append(operation)
        self._inputs += inputs

    def build(self, sample: Packed) -> Packed | None:
        if not self.is_on or self.misfit is not None:
            return None
        operations = pack(list(map(tuple, self._operations)))
        return [*operations, *self._inputs, *sample]


def replay(cuts: TransformCuts, entry: Packed) -> tuple[Any, int]:
    """Makes the sample from its entry, and counts the Uint8Images in it.

    Raises where the dataset's own code might have gone another way.
    """
    parts = iter(entry)
    outputs: list[Any] = []
    uint8_images = 0
    for kind, path, detail in unpack(parts):
        value = unpack(parts, outputs)
        if kind == GET_MEMBER:
            slot, key, length = detail
            output = outputs[slot][key] if len(outputs[slot]) == length else None
        else:
            output = _apply_transform(cuts, kind, path, detail, value)
        if is_singleton(output):
            raise LookupError("a transform gave something new")
        if type(output) is Uint8Image:
            uint8_images += 1
        outputs.append(output)
    return unpack(parts, outputs), uint8_images


def _apply_transform(
    cuts: TransformCuts, kind: str, path: AttributePath, detail: Any, value: Any
) -> Any:
    transform = follow(cuts.dataset, path)
    if kind == CALL:
        args, kwargs = value
        return transform(*args, **kwargs)
    chain = cuts.chain(path, transform, takes_one=True)
    if kind == RUN_STEPS:
        start, uses_table = detail
        return cuts.run(chain, value, start, uses_table=uses_table)
    table = cuts.table(chain, detail) if chain.signature in cuts.table_starts else None
    return None if table is None else Uint8Image(value, *table)


def is_singleton(value: object) -> bool:
    """Whether code may test for `value` with `is`, which a placeholder cannot detect."""
    return value is None or type(value) is bool


def contents(entry: Packed) -> list[Any]:
    """Unpacks an entry's row of values, with numbers for its slots."""
    parts = iter(entry)
    operations = unpack(parts)
    slots = range(len(operations))
    inputs = [unpack(parts, slots) for _ in operations]
    return [operations, *inputs, unpack(parts, slots)]


def is_whole(entry: Packed) -> bool:
    """Whether it holds the finished sample, so that a hit runs no transform."""
    return not unpack(iter(entry))


def contradicts(old: Packed, new: Packed) -> bool:
    """Whether two entries of one sample hold different values for the same operations."""
    if list(map(bytes, old)) == list(map(bytes, new)):
        return False
    old_operations, *old_values = contents(old)
    new_operations, *new_values = contents(new)
    if [kind for kind, _, _ in old_operations] != [kind for kind, _, _ in new_operations]:
        # A reader that has dropped a table stores other values, which are no less right.
        return False
    return strict_digest(old_values) != strict_digest(new_values)
