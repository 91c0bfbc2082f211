"""What levers and guards add to a reader, as one flat list."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source

T = TypeVar("T")


class Hook:
    """Runs where batches are made. Each worker has its own copy."""

    def on_worker_start(self, source: Source) -> None:
        """Before the user's `worker_init_fn`. It is never called in the loop's process."""

    def around_fetch(self, source: Source, request: Request, fetch: Callable[[Request], T]) -> T:
        return fetch(request)


def fetch_through(
    hooks: Sequence[Hook], source: Source, request: Request, fetch: Callable[[Request], T]
) -> T:
    """Calls `fetch` inside all of `hooks`. The first is the outermost."""
    for hook in reversed(hooks):
        fetch = partial(hook.around_fetch, source, fetch=fetch)
    return fetch(request)
