"""Follows the outputs of random transforms through a dataset's `__getitem__`."""

import weakref
from collections.abc import Iterator
from typing import Any

from loadtune.cache.samples.codec import Packed
from loadtune.cache.samples.entry import GET_MEMBER, EntryBuilder, Operation
from loadtune.cache.samples.transforms import lookup_table
from loadtune.cache.samples.transforms.cuts import TransformCuts
from loadtune.cache.samples.transforms.lookup_table import Uint8Image
from loadtune.cache.samples.transforms.placeholders import (
    OutputUsedError,
    Placeholder,
    Slot,
    is_placeholder,
    slot_of,
)
from loadtune.pipeline.nested import map_parts


class OutputTracer:
    """Makes the placeholders of one read, and adds the operation behind each to `builder`.

    If the dataset uses one, its transform is taken out of `cuts`, and the read ends with
    OutputUsedError.
    """

    def __init__(self, cuts: TransformCuts, builder: EntryBuilder) -> None:
        self._cuts = cuts
        self._builder = builder
        self._slots: list[Slot] = []
        self._placeholders: list[weakref.ref[Placeholder]] = []
        self._has_seen_use = False
        self.is_open = True

    def placeholder_for(
        self, value: Any, signature: str, operation: Operation, inputs: Packed
    ) -> Placeholder:
        slot = Slot(self, value, len(self._slots), signature)
        placeholder = Placeholder(slot)
        self._slots.append(slot)
        self._placeholders.append(weakref.ref(placeholder))
        self._builder.add(operation, inputs)
        return placeholder

    def resolve(self, item: Any) -> tuple[Any, list[Slot]]:
        """`item` with values in place of its placeholders, and the slots of those."""
        found: list[Slot] = []

        def value_of(placeholder: Placeholder) -> Any:
            slot = slot_of(placeholder)
            slot.is_found = True
            found.append(slot)
            return slot.value

        if self._slots:
            item = map_parts(item, is_placeholder, value_of)
        return item, found

    def check_all_found(self) -> None:
        """Raises OutputUsedError unless every placeholder has been resolved and dropped."""
        # One that is lost, or is still held, has gone where it could not be followed.
        for slot, placeholder in zip(self._slots, self._placeholders, strict=True):
            if not slot.is_found or placeholder() is not None:
                self.on_use(slot)
        # The dataset may have caught the error that a use raised.
        if self._has_seen_use:
            raise OutputUsedError

    def blame_last(self) -> None:
        """Counts an error as a use of the latest placeholder, if there is one.

        Code in C refuses a placeholder without asking it anything.
        """
        if self._slots:
            self.on_use(self._slots[-1])

    def close(self) -> None:
        """Ends the read. A placeholder that the dataset has kept acts as its value from now on."""
        self.is_open = False
        if self._has_seen_use:
            for slot in self._slots:
                slot.value = lookup_table.apply_tables(slot.value)
        self._slots = []

    def get_member(self, slot: Slot, key: Any) -> Any:
        is_traceable = type(slot.value) in (dict, tuple) and type(key) in (int, str)
        if not (self.is_open and is_traceable):
            return slot.use()[key]
        slot.is_found = True
        value = slot.value[key]
        operation = Operation(GET_MEMBER, (), (slot.number, key, len(slot.value)))
        member = self.placeholder_for(value, slot.signature, operation, self._builder.pack(None))
        # A member may be dropped, as in `image, _ = transform(image, mask)`.
        slot_of(member).is_found = True
        if value is None:
            self.on_use(slot)
        return member

    def iterate(self, slot: Slot) -> Iterator[Any]:
        if not self.is_open or type(slot.value) is not tuple:
            return iter(slot.use())
        return iter([self.get_member(slot, index) for index in range(len(slot.value))])

    def on_use(self, slot: Slot) -> None:
        if not self.is_open:
            return
        self._has_seen_use = True
        if type(slot.value) is Uint8Image:
            self._cuts.table_starts.pop(slot.signature, None)
        else:
            self._cuts.uncuttable.add(slot.signature)
        raise OutputUsedError
