"""Tells whether a resumed loop has come back to a pass of which no batch is left."""

from typing import Any

from torch.utils.data import DistributedSampler

from loadtune.live.resume.sampler_state import OrderSources
from loadtune.records.loader_state import SavedEnding


class _SetEpochSpy:
    """Stands in for an object's `set_epoch` until it is first called, since a call that names the
    epoch that is already set leaves no other trace."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.was_called = False
        vars(owner)["set_epoch"] = self

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.was_called = True
        self.remove()
        return self._owner.set_epoch(*arguments, **keywords)

    def remove(self) -> None:
        if vars(self._owner).get("set_epoch") is self:
            del vars(self._owner)["set_epoch"]


class Ending:
    """The pass that the loop was in when a state was saved. `initial` holds the samplers' epochs
    as they were when the loader was made."""

    def __init__(
        self, saved: SavedEnding, order_sources: OrderSources, initial: dict[str, int]
    ) -> None:
        self._saved = saved
        self._spies: list[_SetEpochSpy] = []
        self._was_set = saved["was_set"]
        for depth, epoch in saved["epochs"].items():
            layer = order_sources.layers.get(depth)
            if not hasattr(type(layer), "set_epoch"):
                continue
            if epoch != (0 if isinstance(layer, DistributedSampler) else initial.get(depth, 0)):
                self._was_set = True
            elif hasattr(layer, "__dict__") and "set_epoch" not in vars(layer):
                self._spies.append(_SetEpochSpy(layer))

    def is_back(self, order_sources: OrderSources) -> bool:
        saved = self.saved()
        return saved["is_due"] or (saved["was_set"] and order_sources.epochs() == saved["epochs"])

    def saved(self) -> SavedEnding:
        was_set = self._was_set or any(spy.was_called for spy in self._spies)
        return {**self._saved, "was_set": was_set}

    def close(self) -> None:
        for spy in self._spies:
            spy.remove()
