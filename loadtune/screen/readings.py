"""Reads a few samples from a disposable dataset, and notes what happened."""

import contextlib
import copy
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any

from loadtune.pipeline.nested import tensors_in
from loadtune.pipeline.source import ReadError, Source
from loadtune.screen.device_use import is_on_device
from loadtune.screen.objects import walk
from loadtune.screen.summary import Summary, digests, summarise
from loadtune.screen.watch import Effects, Watch
from loadtune.system.failures import Failure
from loadtune.system.rng import RngState, derive_seed, seed_rngs
from loadtune.system.snapshot import is_generator, seed_generator
from loadtune.system.workers import OutOfTime

# Rule of thumb: the screen reads about seven times over, and should take under a second.
READING_SECONDS, _MOST_ITERATED, _ITERATED_AGAIN = 0.05, 512, 8


@dataclass
class Reading:
    """Map-style: each key is read twice, both times from the same random state."""

    effects: Effects = field(default_factory=Effects)
    failure: Failure | None = None
    first: list[Summary] = field(default_factory=list)
    again: list[Summary] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    seconds_again: list[float] = field(default_factory=list)
    collated: list[Summary] = field(default_factory=list)
    # CPU time of the process over that of the reading thread.
    thread_ratio: float = 1.0
    uses_device: bool = False
    # Whether it changed any state that reading uses. Only a first reading looks.
    wrote: bool = False
    # The types and shapes of one sample.
    outline: str = ""
    # Iterable: the digests of each sample's parts, from two passes.
    sequence: list[dict[str, int]] = field(default_factory=list)
    sequence_again: list[dict[str, int]] = field(default_factory=list)
    ended: bool = False
    draws_random: bool = False
    # Set for a reading in a worker.
    init_changed_dataset: bool = False
    ready_at: float = 0.0


@dataclass(frozen=True)
class ReadingPlan:
    """`keys[0]` warms the code up. `count` of the rest are read; None means as many as fit."""

    keys: Sequence[Any]
    count: int | None = None
    backwards: bool = False
    # For reading in the user's own process, which cannot be killed. Raises OutOfTime.
    deadline: float = math.inf
    # The dataset's own generators, to be seeded for each read as the global ones are.
    held: Sequence[Any] = ()

    def __call__(self, source: Source) -> tuple[Reading, Any]:
        """The reading, and a small batch made from it."""
        reading, batch = Reading(), None
        watch = Watch(source, self.keys)
        try:
            if source.iterable:
                samples = _read_iterable(source, reading, watch, self.deadline)
            else:
                samples = self._read_keys(source, reading, watch)
            one = samples[:1] if isinstance(samples, list) else samples
            reading.outline = " ".join(leaf.kind for leaf in summarise(one).values())
            self.seed(-1)
            with watch.closely(libraries=False):
                batch = _collate(source, samples, reading, watch)
            if not source.iterable:
                watch.half_way()
                samples = self._read_again(source, reading)
                self.seed(-1)
                batch = _collate(source, samples, reading, watch)
            reading.uses_device |= any(map(is_on_device, tensors_in([samples, batch])))
        except ReadError as error:
            reading.failure = error.failure
            reading.uses_device |= _is_about_cuda(error)
        reading.effects = watch.finish()
        reading.uses_device |= reading.effects.used_device
        if reading.effects.generators and not (source.iterable or reading.failure or self.held):
            held = [node.item for node in walk(source, self.keys) if is_generator(node.item)]
            steady, batch = replace(self, count=len(reading.first), held=held)(source)
            reading.first, reading.again, reading.collated = (
                steady.first,
                steady.again,
                steady.collated,
            )
            reading.failure = steady.failure
        return reading, batch

    def seed(self, place: int) -> None:
        seed_rngs(derive_seed(place))
        for number, generator in enumerate(self.held):
            seed_generator(generator, derive_seed(place, number))

    def read_as_batch(self, source: Source, count: int) -> tuple[Any, Any]:
        """The first `count` samples and their batch, the same way each time."""
        self.seed(0)
        if source.iterable:
            samples = list(islice(source.dataset, count))
            samples = samples if source.batched or not samples else samples[0]
        else:
            keys = (self.keys[place] for place in self._places(count))
            samples = _joined(source, [source.read(item_for(source, key)) for key in keys])
        with contextlib.suppress(ReadError):
            return samples, _collated(source, samples)
        return samples, None

    def _places(self, count: int | None) -> list[int]:
        places = list(range(min(1, len(self.keys) - 1), len(self.keys)))[:count]
        return places[::-1] if self.backwards else places

    def _read_keys(self, source: Source, reading: Reading, watch: Watch) -> Any:
        with watch.closely(), watch.for_device_use():
            source.read(item_for(source, self.keys[0]))
        process, thread = time.process_time(), time.thread_time()
        samples = []
        for place in self._places(self.count):
            samples.append(self._read_one(source, place, reading.first, reading.seconds))
            watch.after_sample()
            if self.count is None and len(samples) >= 2 and sum(reading.seconds) > READING_SECONDS:
                break
        used = time.process_time() - process
        if used > READING_SECONDS / 4:
            reading.thread_ratio = used / max(time.thread_time() - thread, 1e-3)
        if self.backwards:
            reading.first.reverse()
        return _joined(source, samples)

    def _read_again(self, source: Source, reading: Reading) -> Any:
        samples = [
            self._read_one(source, place, reading.again, reading.seconds_again)
            for place in self._places(len(reading.first))
        ]
        return _joined(source, samples)

    def _read_one(
        self, source: Source, place: int, summaries: list[Summary], seconds: list[float]
    ) -> Any:
        self.seed(place)
        if (began := time.perf_counter()) > self.deadline:
            raise OutOfTime
        sample = source.read(item_for(source, self.keys[place]))
        seconds.append(time.perf_counter() - began)
        summaries.append(summarise(sample))
        return sample


def item_for(source: Source, key: Any) -> Any:
    """What the sampler would give for a batch of this one sample."""
    return [key] if source.batched else key


def check_readable(source: Source, keys: Sequence[Any], deadline: float) -> None:
    """Raises LoadtuneError for the first key that cannot be read."""
    for key in keys:
        try:
            if time.perf_counter() < deadline:
                source.read(item_for(source, key))
        except ReadError as error:
            raise error.failure.as_loadtune_error() from error.failure.error


def _joined(source: Source, reads: list[Any]) -> Any:
    if source.batched and all(isinstance(read, list) for read in reads):
        return [sample for read in reads for sample in read]
    return reads[0]


def _collate(source: Source, samples: Any, reading: Reading, watch: Watch) -> Any:
    try:
        with watch.for_device_use():
            batch = _collated(source, samples)
    except ReadError as error:
        # The trials report a real fault.
        reading.uses_device |= _is_about_cuda(error)
        return None
    reading.collated.append(summarise(batch))
    return batch


def _collated(source: Source, samples: Any) -> Any:
    """A collate_fn may insist on a whole batch, which repeats of these samples then make."""
    try:
        return source.collate(samples, [])
    except ReadError:
        if not (source.batch_size and isinstance(samples, list)):
            raise
        return source.collate(list(map(copy.copy, islice(cycle(samples), source.batch_size))), [])


def _is_about_cuda(error: ReadError) -> bool:
    """CUDA refuses to start in a forked child."""
    return "CUDA" in str(error.failure.error)


def _read_iterable(source: Source, reading: Reading, watch: Watch, deadline: float) -> Any:
    samples: list[Any] = []
    rngs = RngState()
    began = time.perf_counter()
    try:
        with watch.closely(), watch.for_device_use():
            iterator = iter(source.dataset)
            sample = next(iterator)
        while True:
            reading.sequence.append(digests(sample))
            samples += [sample] if len(samples) < 4 else []
            watch.after_sample()
            read, took = len(reading.sequence), time.perf_counter() - began
            if read >= _MOST_ITERATED or (read >= 4 and took > 4 * READING_SECONDS):
                break
            if began + took > deadline:
                raise OutOfTime
            sample = next(iterator)
    except StopIteration:
        reading.ended = True
    except OutOfTime:
        raise
    except Exception as error:
        raise ReadError(Failure(error, f"reading sample {len(reading.sequence)}")) from None
    reading.seconds = [(time.perf_counter() - began) / max(1, len(reading.sequence))]
    reading.draws_random = RngState().digests() != rngs.digests()
    watch.half_way()
    rngs.restore()
    try:
        wanted = min(len(reading.sequence), _ITERATED_AGAIN)
        reading.sequence_again = [digests(sample) for sample in islice(source.dataset, wanted)]
    except Exception as error:
        raise ReadError(Failure(error, "starting a second epoch")) from None
    return samples if source.batched or not samples else samples[0]
