"""Finds the Lightning Trainer that is calling a loader. Lightning itself is never imported."""

import inspect
import traceback
from types import FrameType
from typing import Any, NamedTuple

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOOPS = tuple(f"{package}.loops." for package in _PACKAGES)
_COMBINED_LOADERS = tuple(f"{package}.utilities.combined_loader" for package in _PACKAGES)


class FitProgress(NamedTuple):
    """How far a Trainer has come in its epoch."""

    has_begun: bool
    # `limit_train_batches`, or another loader's end, may end the epoch before a loader does.
    has_ended: bool
    # Whether it has fetched a batch ahead, as it does where a loader has no length.
    holds_a_batch: bool


def progress() -> FitProgress | None:
    """The progress of the Trainer that is asking its training loaders for their states, if any."""
    trainer = calling_trainer()
    if trainer is None or not _frames_in(_COMBINED_LOADERS):
        return None
    batches = trainer.fit_loop.epoch_loop.batch_progress
    fetched = batches.current.ready
    has_ended = fetched >= trainer.num_training_batches or (fetched > 0 and batches.is_last_batch)
    holds_a_batch = bool(getattr(trainer.fit_loop._data_fetcher, "batches", None))
    return FitProgress(fetched > 0, has_ended, holds_a_batch)


def calling_trainer() -> Any:
    """The Trainer whose loops this call comes from, or None."""
    for frame in _frames_in(_LOOPS):
        if (trainer := getattr(frame.f_locals.get("self"), "trainer", None)) is not None:
            return trainer
    return None


def _frames_in(modules: tuple[str, ...]) -> list[FrameType]:
    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame for frame in stack if str(frame.f_globals.get("__name__")).startswith(modules)]
