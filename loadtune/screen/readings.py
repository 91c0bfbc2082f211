"""Reads a few samples from a disposable dataset, and notes what happened."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from loadtune.pipeline.nested import tensors_in
from loadtune.pipeline.source import ReadError, Source
from loadtune.screen.device_use import is_on_device
from loadtune.screen.side_effects import Effects, EffectsRecorder
from loadtune.state.graph.walk import HELD, Graph
from loadtune.state.summary import Summary, digests, summarise
from loadtune.state.transforms import transform_generators
from loadtune.system.clock import perf_counter, process_time, thread_time
from loadtune.system.process.failures import Failure
from loadtune.system.process.workers import OutOfTime
from loadtune.system.rng import RngState, derive_seed, seed_rngs
from loadtune.system.snapshot import seed_generator

# Rule of thumb: the screen reads about seven times over, and should take under a second.
READING_SECONDS = 0.05
_MOST_ITERATED = 512
_ITERATED_AGAIN = 8
# Rules of thumb: a sample that takes this much CPU time, or waits for the second figure, is read as
# seldom as a verdict allows.
SLOW_SAMPLE_SECONDS = 0.04
_LONG_WAIT_SECONDS = 0.4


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
    is_slow: bool = False
    has_transform_generators: bool = False
    # CPU time of the process over that of the reading thread.
    thread_ratio: float = 1.0
    uses_device: bool = False
    # Map-style: the places, among the global generators, of those that it drew from.
    drawn_from: set[int] = field(default_factory=set)
    # The types and shapes of one sample.
    outline: str = ""
    # Iterable: the digests of each sample's parts, from two passes.
    sequence: list[dict[str, int]] = field(default_factory=list)
    sequence_again: list[dict[str, int]] = field(default_factory=list)
    ended: bool = False
    draws_random: bool = False
    # Set for a reading in a worker.
    init_changed_dataset: bool = False
    # The global generators' digests, as `worker_init_fn` left them.
    seeded: tuple[int, ...] = ()
    # Whether it leaves one of them the same under another seed of the loader's.
    has_fixed_seed: bool = False
    # The paths of its transforms' generators that `worker_init_fn` has not seeded. Of the
    # generators that it has, whether they get the same state under another seed of the loader's.
    transform_paths: set[str] = field(default_factory=set)
    is_reseeded_alike: dict[str, bool] = field(default_factory=dict)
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
    # Whether that is done from the start for those of its transforms, as in loadtune's loader.
    seeds_transforms: bool = True
    warms_up: bool = True

    def __call__(self, source: Source) -> tuple[Reading, Any]:
        """The reading, and a small batch made from it."""
        of_transforms = transform_generators(source)
        plan = replace(self, held=of_transforms) if self.seeds_transforms else self
        reading, batch = plan._read(source)
        reading.has_transform_generators = bool(of_transforms)
        if reading.effects.generators and not (source.iterable or reading.failure):
            held = Graph.of(source, HELD).generators
            plan = replace(self, count=len(reading.first), held=held, warms_up=False)
            steady, batch = plan._read(source)
            reading.first = steady.first
            reading.again = steady.again
            reading.collated = steady.collated
            reading.failure = steady.failure
        return reading, batch

    def _read(self, source: Source) -> tuple[Reading, Any]:
        reading = Reading()
        batch = None
        watch = EffectsRecorder(source, self.keys)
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
        return reading, batch

    def seed(self, place: int) -> None:
        seed_rngs(derive_seed(place))
        # One seed for all, since a worker may find them in another order.
        for generator in self.held:
            seed_generator(generator, derive_seed(place, "held"))

    def _places(self, count: int | None) -> list[int]:
        places = list(range(min(1, len(self.keys) - 1), len(self.keys)))[:count]
        return places[::-1] if self.backwards else places

    def _read_keys(self, source: Source, reading: Reading, watch: EffectsRecorder) -> Any:
        if self.warms_up:
            with watch.closely(), watch.for_device_use():
                source.read(source.item_for(self.keys[0]))
        process = process_time()
        thread = thread_time()
        samples = []
        for place in self._places(self.count):
            samples.append(self._read_one(source, place, reading.first, reading.seconds))
            watch.after_sample()
            if self.count is not None:
                continue
            is_heavy = thread_time() - thread > SLOW_SAMPLE_SECONDS * len(samples)
            reading.is_slow = is_heavy or min(reading.seconds) > _LONG_WAIT_SECONDS
            if reading.is_slow or (len(samples) >= 2 and sum(reading.seconds) > READING_SECONDS):
                break
        used = process_time() - process
        if used > READING_SECONDS / 4:
            reading.thread_ratio = used / max(thread_time() - thread, 1e-3)
        if self.backwards:
            reading.first.reverse()
        return source.joined(samples)

    def _read_again(self, source: Source, reading: Reading) -> Any:
        samples = []
        for place in self._places(len(reading.first)):
            samples.append(self._read_one(source, place, reading.again, reading.seconds_again))
            if source.worker_init_fn is not None:
                reached = RngState()
                self.seed(place)
                reading.drawn_from |= reached.moved_since(RngState())
        return source.joined(samples)

    def _read_one(
        self, source: Source, place: int, summaries: list[Summary], seconds: list[float]
    ) -> Any:
        self.seed(place)
        if (began := perf_counter()) > self.deadline:
            raise OutOfTime
        sample = source.read(source.item_for(self.keys[place]))
        seconds.append(perf_counter() - began)
        summaries.append(summarise(sample))
        return sample


def check_readable(source: Source, keys: Sequence[Any], deadline: float) -> None:
    """Raises LoadtuneError for the first key that cannot be read."""
    for key in keys:
        try:
            if perf_counter() < deadline:
                source.read(source.item_for(key))
        except ReadError as error:
            raise error.failure.as_loadtune_error() from error.failure.error


def _collate(source: Source, samples: Any, reading: Reading, watch: EffectsRecorder) -> Any:
    try:
        with watch.for_device_use():
            batch = source.collate_some(samples)
    except ReadError as error:
        # The trials report a real fault.
        reading.uses_device |= _is_about_cuda(error)
        return None
    reading.collated.append(summarise(batch))
    return batch


def _is_about_cuda(error: ReadError) -> bool:
    """CUDA refuses to start in a forked child."""
    return "CUDA" in str(error.failure.error)


def _read_iterable(
    source: Source, reading: Reading, watch: EffectsRecorder, deadline: float
) -> Any:
    samples: list[Any] = []
    rngs = RngState()
    began = perf_counter()
    try:
        with watch.closely(), watch.for_device_use():
            iterator = iter(source.dataset)
            sample = next(iterator)
        while True:
            reading.sequence.append(digests(sample))
            samples += [sample] if len(samples) < 4 else []
            watch.after_sample()
            read = len(reading.sequence)
            took = perf_counter() - began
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
    reading.seconds = [(perf_counter() - began) / max(1, len(reading.sequence))]
    reading.draws_random = RngState().digests() != rngs.digests()
    watch.half_way()
    rngs.restore()
    try:
        wanted = min(len(reading.sequence), _ITERATED_AGAIN)
        reading.sequence_again = [digests(sample) for sample in islice(source.dataset, wanted)]
    except Exception as error:
        raise ReadError(Failure(error, "starting a second epoch")) from None
    return samples if source.batched or not samples else samples[0]
