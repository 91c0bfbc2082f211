"""What an epoch's iterator tells of its progress."""

from loadtune.pipeline.stage import FetchedBatch


class Place:
    """How far the loop has come in one epoch. It outlives the iterator, and holds no reader."""

    def __init__(self) -> None:
        self.batches, self.is_open, self.is_complete = 0, True, False

    @property
    def epochs(self) -> dict[str, int]:
        """What `set_epoch` had set for it."""
        return {}

    def delivered(self, fetched: FetchedBatch) -> None:
        self.batches += 1

    def end(self, complete: bool) -> None:
        self.is_open, self.is_complete = False, complete
