"""Keeps track of a loader's epochs: which one the loop is in, and how new ones are numbered."""

from loadtune.live.resume.map_style import MapEpoch
from loadtune.live.resume.progress import EpochProgress


class EpochHistory:
    """The epochs that a loader has started since it was made or loaded, as far as they matter."""

    def __init__(self, ran_out: bool = True) -> None:
        # Those that are open, and the current one, oldest first.
        self._epochs: list[EpochProgress] = []
        # The last map-style one that gave batches, before the newest was started.
        self._previous: MapEpoch | None = None
        self._ran_out = ran_out

    def add(self, epoch: EpochProgress) -> None:
        current = self.current
        if isinstance(current, MapEpoch) and current.batches:
            self._previous = current
        self._epochs = [each for each in self._epochs if each.is_open or each is current]
        self._epochs.append(epoch)

    @property
    def current(self) -> EpochProgress | None:
        """The epoch that the loop is in.

        That is the newest, unless it was only a peek inside a longer one that is still open.
        """
        current = None
        for epoch in self._epochs:
            had = current.batches if current and current.is_open else 0
            if epoch.is_complete or (epoch.is_open and not had) or epoch.batches > had:
                current = epoch
        return current

    @property
    def runs_out(self) -> bool:
        """Whether the loop asks for a batch after the last, as it did in its last whole epoch."""
        for epoch in (self.current, self._previous):
            if not isinstance(epoch, MapEpoch) or epoch.is_open:
                continue
            if epoch.is_complete or epoch.has_had_all:
                return epoch.is_complete
        return self._ran_out


class EpochNumbering:
    """Numbers a loader's map-style epochs, and opens each.

    A framework may ask for an iterator as it resumes, and drop it for another. So the first epoch
    after a load hands its number and seed on to the next, if it was dropped unused.
    """

    def __init__(self, count: int = 0) -> None:
        self.count = count
        self.is_just_loaded = False
        self._first_since_load: MapEpoch | None = None

    def open(self, epoch: MapEpoch) -> None:
        first = self._first_since_load
        if first is not None and first.is_unused and not first.is_open:
            self._first_since_load = epoch
            epoch.open(first.number, first.seed)
            return
        self._first_since_load = epoch if self.is_just_loaded else None
        self.is_just_loaded = False
        self.count += 1
        epoch.open(self.count)
