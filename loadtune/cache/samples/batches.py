"""The cache for a dataset that reads whole batches, with `__getitems__`.

There a sample may depend on its neighbours. So a batch with any miss is made by the user's own
code, and a sample is kept only if reading it alone gives what that batch held.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image
from torch.utils.data import Dataset

from loadtune.cache.samples.codec import Packed, exact_digest, pack
from loadtune.cache.samples.entries import DRAWS_BY_COUNT, Entries
from loadtune.cache.samples.proof import Route
from loadtune.cache.samples.recording import DRAWS, Recording, contents, replay
from loadtune.cache.store.memory import Store
from loadtune.cache.transforms.cuts import TransformCuts
from loadtune.pipeline.nested import flatten, is_array
from loadtune.pipeline.source import Source

NO_LIST = "__getitems__ does not return a list with one sample for each index"
NEIGHBOURS = "a sample depends on the others in its batch"


def is_batchwise(source: Source) -> bool:
    return source.batched and not source.iterable and not source.reads_one_by_one


class NoList(Exception):
    """`__getitems__` has given something that cannot be taken apart into samples."""


class OneByOne(Dataset[Any]):
    """Reads each sample as a batch of one. The dataset's `__getitem__` might give another."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, key: Any) -> Any:
        samples = self._dataset.__getitems__([key])
        if type(samples) is not list or len(samples) != 1:
            raise NoList
        return samples[0]


def why_unlike(samples: Any, entries: Sequence[Packed | None]) -> str | None:
    """Why a batch is not what its samples' entries hold. One with no entry may be anything."""
    if type(samples) is not list or len(samples) != len(entries):
        return NO_LIST
    pairs = zip(entries, samples, strict=True)
    return None if all(_holds(entry, sample) for entry, sample in pairs if entry) else NEIGHBOURS


def _holds(entry: Packed, sample: Any) -> bool:
    try:
        # Comparing bytes is several times quicker, but equal values may pickle in other ways.
        is_same = list(map(bytes, entry[1:])) == list(map(bytes, pack(sample)))
        return is_same or exact_digest(contents(entry)[-1]) == exact_digest(sample)
    except Exception:
        return False


def traits_of(samples: Sequence[Any], names: Sequence[Any]) -> set[Any]:
    """What a dataset might react to in a batch: its size, a repeated index, and each type or
    length in which its samples differ."""
    first, *rest = (set(_measures(sample)) for sample in samples)
    traits: set[Any] = {measure[:2] for other in rest for measure in first ^ other}
    traits.add(("size", len(samples)))
    if len(set(names)) < len(names):
        traits.add("repeats")
    return traits


def _measures(sample: Any) -> Iterator[tuple[str, Any, Any]]:
    """For each part: its path, what is measured, and the answer."""
    for path, part in flatten(sample, None):
        lengths: Sequence[int] = ()
        kind: Any = type(part)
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


class _Alone(NamedTuple):
    """One sample as it was read alone. `entry` is None if it cannot be kept."""

    entry: Packed | None
    route: Route
    has_drawn: bool = False


class CachedBatches:
    """Stands in for the dataset. With `remakes` off, as in a trial, hits are trusted."""

    def __init__(self, wiring: TransformCuts, store: Store | None, remakes: bool) -> None:
        self._wiring = wiring
        self._entries = Entries(store, wiring)
        self._one_by_one = OneByOne(wiring.dataset)
        self._remakes = remakes
        # Those of the batches that this reader has compared with the dataset's own.
        self._proved_traits: set[Any] = set()
        # Whether the last batch had no miss.
        self.is_warm = False

    def __getitems__(self, keys: Any) -> Any:
        self.is_warm = False
        store = self._entries.open_store()
        names = list(map(self._entries.name_of, keys)) if type(keys) is list else []
        if store is None or not names or not all(names):
            return self._wiring.dataset.__getitems__(keys)
        entries = list(map(store.get, names))
        if all(entries):
            self.is_warm = True
            samples = self._trusted(entries, names)
            return samples or self._compared(keys, names, entries, {})
        missing = {name: key for name, key, e in zip(names, keys, entries, strict=True) if not e}
        fresh = None if store.is_full else self._read_each(missing)
        if fresh is None:
            return self._wiring.dataset.__getitems__(keys)
        entries = [entry or fresh[name].entry for name, entry in zip(names, entries, strict=True)]
        return self._compared(keys, names, entries, fresh)

    def _trusted(self, entries: Sequence[Any], names: Sequence[bytes]) -> list[Any] | None:
        """The kept samples, unless this batch has to be compared with the dataset's own."""
        if self._remakes and self._entries.is_due():
            return None
        with suppress(Exception):
            samples = [replay(self._wiring, entry)[0] for entry in entries]
            if traits_of(samples, names) <= self._proved_traits:
                return samples
        return None

    def _read_each(self, missing: dict[bytes, Any]) -> dict[bytes, _Alone] | None:
        """None if any draws. This comes before the real read, whose memory it might write to."""
        fresh = {}
        with self._wiring.draws.taken_back():
            for name, key in missing.items():
                fresh[name] = self._read_alone(key)
                if fresh[name].has_drawn:
                    return None
        return fresh

    def _read_alone(self, key: Any) -> _Alone:
        recording = Recording(self._wiring, keeps=True)
        entry = None
        # The real read tells the user of any error.
        with suppress(Exception):
            entry = recording.read(self._one_by_one, key)[1]
        has_drawn = recording.why_not == DRAWS
        if has_drawn and self._wiring.keeps_state:
            self._entries.post(stop=DRAWS_BY_COUNT)
        if self._wiring.found_generators():
            return _Alone(None, recording.route, has_drawn=True)
        return _Alone(entry, recording.route, has_drawn)

    def _compared(
        self, keys: Any, names: list[bytes], entries: Sequence[Any], fresh: dict[bytes, _Alone]
    ) -> Any:
        """The dataset's own batch. `fresh` is kept, unless an entry differs from it."""
        draws = self._wiring.draws
        mark = draws.mark()
        with draws.closely():
            samples = self._wiring.dataset.__getitems__(keys)
        has_drawn = draws.mark() != mark
        why = "reading it draws random numbers" if has_drawn else why_unlike(samples, entries)
        if why is not None:
            self._entries.post(stop=f"A batch was not the same as its samples read alone: {why}.")
            return samples
        for name, alone in fresh.items():
            if alone.entry is not None:
                self._entries.keep_if_proved(name, alone.entry, alone.route)
        if all(entries):
            with suppress(Exception):
                self._proved_traits |= traits_of(samples, names)
        return samples
