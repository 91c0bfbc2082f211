"""Tells whether a resumed loop has come back to a pass of which no batch is left.

A state may be saved after a pass's last batch, but before the loop has left the pass. A loop that
then starts that same epoch again must get no batch, and one that starts the next must get all.
"""

from typing import Any

from torch.utils.data import DistributedSampler

from loadtune.live.resume.progress import EpochProgress
from loadtune.live.resume.sampler_state import OrderSources
from loadtune.records.loader_state import SavedEnding
from loadtune.system import lightning


def ending_of(
    progress: EpochProgress | None, trainer: lightning.FitProgress | None
) -> SavedEnding | None:
    """Describes the pass that the loop is in, if it is in one."""
    if progress is None or not progress.batches:
        return None
    if trainer is None:
        is_in_pass = not progress.is_complete
    else:
        # Lightning comes back to a pass for as long as any of its loaders has batches for it.
        is_in_pass = trainer.has_begun and not trainer.has_ended
    if not is_in_pass:
        return None
    return {"epochs": dict(progress.epochs), "was_set": False, "is_due": trainer is not None}


class ReturnDetector:
    """Detects the loop's return to a saved pass, by the epoch that it gives to `set_epoch`.

    `initial_epochs` holds the samplers' epochs as they were when the loader was made.
    """

    def __init__(
        self, saved: SavedEnding, order_sources: OrderSources, initial_epochs: dict[str, int]
    ) -> None:
        self._saved = saved
        self._spies: list[_SetEpochSpy] = []
        self._was_set = saved["was_set"]
        for depth, epoch in saved["epochs"].items():
            layer = order_sources.layers.get(depth)
            if not hasattr(type(layer), "set_epoch"):
                continue
            unset = 0 if isinstance(layer, DistributedSampler) else initial_epochs.get(depth, 0)
            if epoch != unset:
                self._was_set = True
            elif hasattr(layer, "__dict__") and "set_epoch" not in vars(layer):
                self._spies.append(_SetEpochSpy(layer))

    def is_in_saved_pass(self, order_sources: OrderSources) -> bool:
        if self._saved["is_due"]:
            return True
        return self._loop_sets_epochs and order_sources.epochs() == self._saved["epochs"]

    def saved(self) -> SavedEnding:
        return {**self._saved, "was_set": self._loop_sets_epochs}

    def close(self) -> None:
        for spy in self._spies:
            spy.remove()

    @property
    def _loop_sets_epochs(self) -> bool:
        return self._was_set or any(spy.was_called for spy in self._spies)


class _SetEpochSpy:
    """Stands in for an object's `set_epoch` until it is first called.

    A call that names the epoch that is already set leaves no other trace.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.was_called = False
        # Not by `setattr`, which a wrapper may pass on to what it wraps.
        vars(owner)["set_epoch"] = self

    def __call__(self, *arguments: object, **keywords: object) -> object:
        self.was_called = True
        self.remove()
        return self._owner.set_epoch(*arguments, **keywords)

    def remove(self) -> None:
        if vars(self._owner).get("set_epoch") is self:
            del vars(self._owner)["set_epoch"]
