"""Warns of a `worker_init_fn` that gives all of the user's workers one seed."""

from loadtune.live.warning import warn_of
from loadtune.pipeline.hooks import Action, ReaderHook
from loadtune.pipeline.keys import RequestQueue
from loadtune.pipeline.seeding import SAME_SEED
from loadtune.pipeline.stage import FetchedBatch


class SameSeedWarning(ReaderHook):
    """Warns once, when a worker first tells of a draw from such a generator."""

    def __init__(self) -> None:
        self._has_warned = False

    def on_batch(self, fetched: FetchedBatch, requests: RequestQueue) -> Action:
        cause = fetched.notes.get(SAME_SEED)
        if cause is not None and not self._has_warned:
            self._has_warned = True
            warn_of(cause, "That seed is kept.")
        return Action.CONTINUE
