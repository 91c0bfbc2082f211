"""What an epoch's iterator tells of its progress."""

from loadtune.pipeline.stage import FetchedBatch


class EpochProgress:
    """How far the loop has come in one epoch. It outlives the iterator, and holds no reader."""

    def __init__(self) -> None:
        self.batches = 0
        self.is_open = True
        self.is_complete = False

    @property
    def epochs(self) -> dict[str, int]:
        """What `set_epoch` had set for it."""
        return {}

    def delivered(self, fetched: FetchedBatch) -> None:
        self.batches += 1

    def end(self, complete: bool) -> None:
        self.is_open = False
        self.is_complete = complete
