"""The two kinds of hook through which levers and guards act on a reader."""

import enum
import math
from collections.abc import Callable, Sequence
from functools import partial

from loadtune.pipeline.keys import Request, RequestQueue
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch

Fetch = Callable[[Request], FetchedBatch]


class FetchHook:
    """Runs where batches are made. Each worker has its own copy, so it must pickle."""

    def on_worker_start(self, source: Source) -> None:
        """Called in each worker, before the user's `worker_init_fn`."""

    def after_worker_init(self, source: Source) -> None:
        """Called in each worker, after the user's `worker_init_fn`. The last hook comes first."""

    def around_fetch(self, source: Source, request: Request, fetch: Fetch) -> FetchedBatch:
        """Makes one batch, by calling `fetch`. The first hook is the outermost."""
        return fetch(request)


def start_worker(hooks: Sequence[FetchHook], source: Source, init: Callable[[], None]) -> None:
    """Calls `init`, which runs the user's `worker_init_fn`, between the hooks' own set-up."""
    for hook in hooks:
        hook.on_worker_start(source)
    init()
    for hook in reversed(hooks):
        hook.after_worker_init(source)


def with_hooks(hooks: Sequence[FetchHook], source: Source, fetch: Fetch) -> Fetch:
    """Returns `fetch`, inside all of `hooks`."""
    for hook in reversed(hooks):
        fetch = partial(hook.around_fetch, source, fetch=fetch)
    return fetch


class Action(enum.IntEnum):
    """What a hook wants done with its reader. Where hooks differ, the highest counts."""

    CONTINUE = 0
    # Replace the reader with a new one.
    RESTART = 1
    # Do not begin the epoch until the sampler may be read.
    WAIT = 2


class ReaderHook:
    """Runs in the loop's process, beside one reader. It lasts for as many epochs as that does."""

    def on_epoch_start(self, requests: RequestQueue) -> Action:
        """Called at `iter(loader)`, before the reader begins. The keys may still be held."""
        return Action.CONTINUE

    def on_keys_released(self, requests: RequestQueue) -> Action:
        """Called at the first `next()`, if the keys were held until then."""
        return Action.CONTINUE

    def on_reader_start(self) -> Sequence[FetchHook]:
        """Called just before a reader is made. Returns the hooks to run inside it."""
        return ()

    def before_requests(self) -> None:
        """Called just before a reader, new or kept, begins to take an epoch's requests."""

    def before_batch(self) -> None:
        """Called before the loop waits for a batch."""

    def on_batch(self, fetched: FetchedBatch, requests: RequestQueue) -> Action:
        """Called when a batch arrives. It may fail it. After a restart, the batch is made again."""
        return Action.CONTINUE

    def on_error(self) -> None:
        """Called when the reader raises."""

    def is_stale(self) -> bool:
        """Whether the batches that were made ahead are no longer what the loop should get."""
        return False

    def on_epoch_end(self, requests: RequestQueue) -> float:
        """Returns the most seconds for which a kept reader may wait for the next epoch."""
        return math.inf

    def on_reader_close(self) -> None:
        """Called once the reader has ended, or has failed to start."""
