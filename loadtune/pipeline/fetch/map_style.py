"""From a request's keys to samples to a batch."""

from typing import Any

from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import ReadError, Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.system.rng import derive_seed
from loadtune.system.stopwatch import Stopwatch
from loadtune.system.twisters import drawn_since

# The name of a note: the global generators that making the batch drew from.
DRAWN = "drawn"


class Fetcher:
    """Reads and collates a batch. `alone` says that its process does nothing else."""

    # Whether the user's code runs, and may draw random numbers.
    runs_user_code = True
    # Whether its costs are scaled up from a part of the batch.
    estimates = False

    def __init__(self, source: Source, alone: bool) -> None:
        self.source = source
        self.stopwatch = Stopwatch(alone=alone)

    def source_for_threads(self) -> Source:
        """What threads read from. They split each batch between them, and so call no `fetch`."""
        return self.source

    def fetch(self, request: Request) -> FetchedBatch:
        self.stopwatch.start()
        try:
            batch = self._batch(request)
        except ReadError as error:
            return FetchedBatch(request.number, None, self.stopwatch.stop(), error.failure)
        fetched = FetchedBatch(request.number, batch, self.stopwatch.stop())
        if self.runs_user_code and request.seed is not None:
            fetched.notes[DRAWN] = drawn_since(derive_seed(request.seed, request.number))
        return fetched

    def _batch(self, request: Request) -> Any:
        if self.runs_user_code:
            request.seed_rngs()
        return self.source.collate(self.source.read(request.keys), request.keys)
