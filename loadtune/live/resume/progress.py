"""The base class for an epoch's progress, which its iterator updates."""

from loadtune.pipeline.stage import FetchedBatch


class EpochProgress:
    """How far the loop has come in one epoch. It outlives the iterator, and holds no reader."""

    def __init__(self) -> None:
        self.batches = 0
        self.is_open = True
        self.is_complete = False

    @property
    def epochs(self) -> dict[str, int]:
        """What `set_epoch` had set for this epoch, in each of `OrderSources.layers`."""
        return {}

    def delivered(self, fetched: FetchedBatch) -> None:
        """Notes that the loop has been given a batch."""
        self.batches += 1

    def end(self, complete: bool) -> None:
        """Notes that the iterator has run out, if `complete`, or else has been dropped."""
        self.is_open = False
        self.is_complete = complete
