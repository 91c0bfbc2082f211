"""The sample cache for a dataset that reads whole batches, with `__getitems__`.

There a sample may depend on its neighbours. So a batch with any miss is made by the user's own
code, and a sample is stored only if reading it alone gives what that batch held.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image
from torch.utils.data import Dataset

from loadtune.cache.samples.code_paths import CodePath
from loadtune.cache.samples.codec import Packed, pack, strict_digest
from loadtune.cache.samples.entry import contents, replay
from loadtune.cache.samples.misfits import Misfit, MisfitCause, is_draw
from loadtune.cache.samples.recording import Recording
from loadtune.cache.samples.sample_store import SampleStore
from loadtune.cache.samples.status import MISFIT
from loadtune.cache.samples.transforms.cuts import TransformCuts
from loadtune.cache.store.memory import MemoryStore
from loadtune.pipeline.nested import flatten, is_array
from loadtune.pipeline.source import Source

NO_LIST = Misfit(
    "__getitems__ does not return a list with one sample for each index", MisfitCause.NO_LIST
)
NEIGHBOURS = Misfit("a sample depends on the others in its batch", MisfitCause.NEIGHBOURS)
_DRAWS = Misfit("reading it uses random numbers", MisfitCause.BATCH_DRAWS)


def is_batchwise(source: Source) -> bool:
    """Whether torch would read this dataset with `__getitems__`."""
    return source.batched and not source.iterable and not source.reads_one_by_one


class NoListError(Exception):
    """`__getitems__` has given something that cannot be taken apart into samples."""


class SingleSampleDataset(Dataset[Any]):
    """Reads each sample as a batch of one. The dataset's `__getitem__` might give another."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, key: Any) -> Any:
        samples = self._dataset.__getitems__([key])
        if type(samples) is not list or len(samples) != 1:
            raise NoListError
        return samples[0]


def find_mismatch(samples: Any, entries: Sequence[Packed | None]) -> Misfit | None:
    """Compares a batch with its samples' entries. A sample with no entry may be anything."""
    if type(samples) is not list or len(samples) != len(entries):
        return NO_LIST
    for entry, sample in zip(entries, samples, strict=True):
        if entry is not None and not _holds(entry, sample):
            return NEIGHBOURS
    return None


def _holds(entry: Packed, sample: Any) -> bool:
    try:
        # Comparing bytes is several times quicker, but equal values may pickle in other ways.
        if list(map(bytes, entry[1:])) == list(map(bytes, pack(sample))):
            return True
        *_, stored = contents(entry)
        return strict_digest(stored) == strict_digest(sample)
    except Exception:
        return False


def traits_of(samples: Sequence[Any], names: Sequence[bytes]) -> set[object]:
    """Describes what a dataset might react to in a batch.

    That is its size, a repeated index, and each type or length in which its samples differ.
    """
    first, *rest = (set(_measures(sample)) for sample in samples)
    traits: set[object] = {measure[:2] for other in rest for measure in first ^ other}
    traits.add(("size", len(samples)))
    if len(set(names)) < len(names):
        traits.add("repeats")
    return traits


def _measures(sample: Any) -> Iterator[tuple[str, str | int, object]]:
    """Yields the type and the lengths of each part: its path, "type" or the axis, and the value."""
    for path, part in flatten(sample, None):
        lengths: Sequence[int] = ()
        kind: object = type(part)
        if isinstance(part, Image.Image):
            lengths = part.size
            kind = part.mode
        elif is_array(part):
            lengths = getattr(part, "shape", ())
            kind = getattr(part, "dtype", kind)
        elif isinstance(part, str | bytes | list | tuple):
            lengths = (len(part),)
        yield path, "type", kind
        for axis, length in enumerate(lengths):
            yield path, axis, length


class _SingleRead(NamedTuple):
    """One sample as it was read alone. `entry` is None if it cannot be cached."""

    entry: Packed | None
    code_path: CodePath


class CachedBatches:
    """Wraps a dataset's `__getitems__`, and serves a batch from the cache if all of it is there.

    If it `checks_hits`, it also compares such a batch with the dataset's own now and then.
    """

    def __init__(self, cuts: TransformCuts, store: MemoryStore | None, checks_hits: bool) -> None:
        self._cuts = cuts
        self._samples = SampleStore(store, cuts)
        self._single = SingleSampleDataset(cuts.dataset)
        self._checks_hits = checks_hits
        # The traits of the batches that this reader has compared with the dataset's own.
        self._verified_traits: set[object] = set()

    def __getitems__(self, keys: Any) -> Any:
        store = self._samples.open()
        names = list(map(self._samples.name_of, keys)) if type(keys) is list else []
        if store is None or not names or not all(names):
            return self._cuts.dataset.__getitems__(keys)
        entries = list(map(store.get, names))
        if all(entries):
            samples = self._replay(entries, names)
            if samples is not None:
                return samples
            return self._read_and_compare(keys, names, entries, {})
        self._samples.count_miss()
        if store.is_full:
            return self._cuts.dataset.__getitems__(keys)
        rows = zip(names, keys, entries, strict=True)
        singles = self._read_singly({name: key for name, key, entry in rows if entry is None})
        if singles is None:
            return self._cuts.dataset.__getitems__(keys)
        for index, name in enumerate(names):
            if entries[index] is None:
                entries[index] = singles[name].entry
        return self._read_and_compare(keys, names, entries, singles)

    def _replay(self, entries: Sequence[Any], names: Sequence[bytes]) -> list[Any] | None:
        """The cached samples, or None if this batch has to be compared with the dataset's own."""
        if self._checks_hits and self._samples.is_check_due():
            return None
        with suppress(Exception):
            samples = [replay(self._cuts, entry)[0] for entry in entries]
            if traits_of(samples, names) <= self._verified_traits:
                return samples
        return None

    def _read_singly(self, keys: dict[bytes, Any]) -> dict[bytes, _SingleRead] | None:
        """Reads each key alone, by its entry's name. None if any read may have drawn.

        This comes before the real read, whose memory it might write to.
        """
        singles = {}
        with self._cuts.draws.generators_kept():
            for name, key in keys.items():
                single = self._read_single(key)
                if single is None:
                    return None
                singles[name] = single
        return singles

    def _read_single(self, key: Any) -> _SingleRead | None:
        recording = Recording(self._cuts, makes_entry=True)
        entry = None
        # The real read tells the user of any error.
        with suppress(Exception):
            entry = recording.read(self._single, key)[1]
        has_drawn = is_draw(recording.misfit)
        if has_drawn:
            self._samples.on_draw()
        has_new_generators = self._cuts.find_new_generators()
        if has_drawn or has_new_generators:
            return None
        return _SingleRead(entry, recording.code_path)

    def _read_and_compare(
        self,
        keys: list[Any],
        names: list[bytes],
        entries: Sequence[Packed | None],
        singles: dict[bytes, _SingleRead],
    ) -> Any:
        """Returns the dataset's own batch. It stores `singles`, unless an entry differs from it."""
        draws = self._cuts.draws
        mark = draws.mark()
        with draws.tracing_calls():
            samples = self._cuts.dataset.__getitems__(keys)
        misfit = _DRAWS if draws.mark() != mark else find_mismatch(samples, entries)
        if misfit is not None:
            why = f"A batch was not the same as its samples read alone: {misfit.why}."
            self._samples.stop(why, MISFIT)
            return samples
        for name, single in singles.items():
            if single.entry is not None:
                self._samples.put_if_verified(name, single.entry, single.code_path)
        if all(entries):
            with suppress(Exception):
                self._verified_traits |= traits_of(samples, names)
        return samples
