"""Counts a loop's passes over a loader, and how many of them were whole epochs."""

from dataclasses import dataclass

from loadtune.search.passive import Passes


@dataclass(eq=False, slots=True)
class OpenPass:
    """One `iter(loader)`. Whoever hands the loop a batch adds it to `batches`."""

    batches: int = 0


class PassCounter:
    """Counts passes, of which several may be open at once.

    Some loops stop at `len()` and never ask for the end, so a pass of `epoch_batches` is whole too.
    """

    def __init__(self, epoch_batches: int | None) -> None:
        self.epoch_batches = epoch_batches
        self.open = set[OpenPass]()
        self._ended = Passes()

    def begin(self) -> OpenPass:
        begun = OpenPass()
        self.open.add(begun)
        return begun

    def end(self, ended: OpenPass, is_exhausted: bool) -> None:
        """Counts a pass as over. A second call for the same pass does nothing."""
        if ended in self.open:
            self.open.discard(ended)
            is_whole = is_exhausted or ended.batches == self.epoch_batches
            self._ended = self._ended.plus(ended.batches, is_whole)

    def so_far(self) -> Passes:
        """Returns all the passes, the open ones included. Another thread may ask."""
        passes = self._ended
        for each in list(self.open):
            passes = passes.plus(each.batches, each.batches == self.epoch_batches)
        return passes
