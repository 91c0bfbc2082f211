"""A batch on its way to the training loop, with what it cost."""

import pickle
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

from loadtune.system.failure import Failure
from loadtune.system.torch_internals import pin_batch
from loadtune.system.usage import Cost

SENDING = "sending a batch from a worker"


@dataclass(slots=True)
class Parcel:
    position: int
    batch: Any
    cost: Cost
    failure: Failure | None = None
    worker: int = 0

    def pin_memory(self) -> "Parcel":
        return replace(self, batch=pin_batch(self.batch))

    def take_error(self) -> BaseException:
        failure, self.failure = self.failure, None
        assert failure is not None
        return failure.exception()

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker's queue drops what it cannot pickle, and the loop then waits for ever.
        try:
            blob, failure = bytes(ForkingPickler.dumps(self.batch)), self.failure
        except Exception as error:
            blob, failure = pickle.dumps(None), Failure(error, SENDING)
        return _open, (self.position, blob, self.cost, failure, self.worker)


def _open(position: int, blob: bytes, cost: Cost, failure: Failure | None, worker: int) -> Parcel:
    return Parcel(position, pickle.loads(blob), cost, failure, worker)
