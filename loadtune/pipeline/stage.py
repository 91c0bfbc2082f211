"""What passes from one stage to the next, and what every stage can do."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from loadtune.pipeline.channels.channel import Channel, Parcel
from loadtune.records.config import Config
from loadtune.system.accelerator.capture import other_captures_ignored
from loadtune.system.process.failures import Failure
from loadtune.system.stopwatch import Cost
from loadtune.system.torch_internals import pin_batch

_NO_WORKERS = Config()
_AS_TORCH = Channel()
NO_COST = Cost(0.0, 0.0, 0.0, 0.0)
# What a failure was doing, if it came as a batch was unpickled.
RECEIVING = "receiving a batch from a worker"


@dataclass(slots=True)
class FetchedBatch:
    """A batch on its way to the loop, with its number in the epoch and what it cost."""

    number: int
    batch: Any
    cost: Cost
    failure: Failure | None = None
    worker: int = 0
    # Whatever else its fetchers have to tell the loop's process, each under its own name.
    notes: dict[str, Any] = field(default_factory=dict)
    # Its tensors that came through shared memory.
    tensors: Sequence["weakref.ref[torch.Tensor]"] = ()
    # How it leaves a worker.
    channel: Channel = _AS_TORCH
    # Whether it was pinned in this process, and all of that memory was allocated for it.
    is_pinned_copy: bool = False
    # The transport adds these on arrival.
    keys: Any = None
    config: Config = _NO_WORKERS

    def pin_memory(self) -> "FetchedBatch":
        with other_captures_ignored():
            return replace(self, batch=pin_batch(self.batch))

    def take_error(self) -> BaseException:
        """Removes the failure and returns its exception, which would form a cycle if kept here."""
        failure = self.failure
        self.failure = None
        assert failure is not None
        return failure.exception()

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker's queue drops what it cannot pickle, and the loop then waits for ever.
        try:
            parcel = self.channel.send(self.batch)
            failure = self.failure
        except Exception as error:
            parcel = _AS_TORCH.send(None)
            failure = Failure(error, "sending a batch from a worker")
        rest = self.number, self.cost, failure, self.worker, self.notes
        return _open, (parcel, *rest)


def _open(
    parcel: Parcel,
    number: int,
    cost: Cost,
    failure: Failure | None,
    worker: int,
    notes: dict[str, Any],
) -> FetchedBatch:
    fetched = FetchedBatch(number, None, cost, failure, worker, notes)
    try:
        fetched.batch, fetched.tensors = parcel.open()
    except Exception as error:
        # Raised from here, it would end the thread that pins, with a traceback.
        fetched.failure = Failure(error.with_traceback(None), RECEIVING)
    return fetched


class Stage:
    """An iterator of fetched batches. What a subclass leaves out is passed `upstream`."""

    upstream: "Stage"

    def __iter__(self) -> "Stage":
        return self

    def __next__(self) -> FetchedBatch:
        return next(self.upstream)

    def is_ready(self) -> bool:
        """Whether a good, pinned batch would come at once."""
        return self.upstream.is_ready()

    def is_stale(self) -> bool:
        """Whether what was made ahead is no longer what the loop should get."""
        return self.upstream.is_stale()

    def recall(self, taken: Sequence[FetchedBatch] = ()) -> None:
        """Drops what was made ahead, here and in `taken`. The user's settings make it again."""
        self.upstream.recall(taken)

    def close(self) -> None:
        self.upstream.close()
