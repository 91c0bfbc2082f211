"""Reads a few samples from a disposable copy of the dataset, and records what happened."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from loadtune.pipeline.nested import flatten, tensors_in
from loadtune.pipeline.source import ReadError, Source
from loadtune.screen.reading.device_use import is_on_device
from loadtune.screen.reading.side_effects import Effects, EffectsRecorder
from loadtune.state.graph.walk import HELD, Graph
from loadtune.state.transforms import transform_generators
from loadtune.state.values.digest import checksums_by_path
from loadtune.state.values.summary import Summary, differing, summarise
from loadtune.system.clock import perf_counter, process_time, thread_time
from loadtune.system.generators import seed_generator
from loadtune.system.process.failures import Failure
from loadtune.system.process.workers import OutOfTime
from loadtune.system.rng import RngState, derive_seed, seed_rngs

# Rule of thumb: the screen reads about seven times over, and should take under a second.
READING_SECONDS = 0.05
# Rules of thumb, in samples of an iterable: to read at most, to read again, and to collate.
_MOST_ITERATED = 512
_ITERATED_AGAIN = 8
_COLLATED = 4
# Rules of thumb: a sample that takes this much CPU time, or waits for the second figure, is read as
# seldom as a verdict allows.
SLOW_SAMPLE_SECONDS = 0.04
_LONG_WAIT_SECONDS = 0.4
# Collating is seeded as a sample at this position would be.
_COLLATING = -1


def differing_paths(ours: list[Summary], theirs: list[Summary]) -> set[str]:
    """The parts that differ in any pair of samples."""
    pairs = zip(ours, theirs, strict=False)
    return {path for one, other in pairs for path in differing(one, other)}


@dataclass
class KeyedReads:
    """A map-style dataset's samples. Each key is read twice, from the same random state."""

    samples: list[Summary] = field(default_factory=list)
    repeats: list[Summary] = field(default_factory=list)
    repeat_seconds: list[float] = field(default_factory=list)
    is_slow: bool = False
    # The global generators that were drawn from, as indices into `RngState.digests()`. Recorded
    # only where there is a `worker_init_fn`.
    drawn_from: set[int] = field(default_factory=set)

    def drift(self) -> set[str]:
        """The parts of a sample that changed when it was read again."""
        return differing_paths(self.samples, self.repeats)


@dataclass
class IteratedReads:
    """The start of two passes over an iterable, as the digests of each sample's parts."""

    samples: list[dict[str, int]] = field(default_factory=list)
    repeats: list[dict[str, int]] = field(default_factory=list)
    # Whether the first pass reached the end, and whether it drew from a global generator.
    ended: bool = False
    draws_random: bool = False


@dataclass
class WorkerSetup:
    """What `worker_init_fn` did before a reading. Empty for a reading outside a worker."""

    changed_dataset: bool = False
    # The global generators' digests, as it left them.
    rng_digests: tuple[int, ...] = ()
    # The paths of the transforms' generators that it did not seed.
    unseeded_transforms: set[str] = field(default_factory=set)
    # Worker 0 calls it again under another base seed. These say whether it then gives the same
    # state to any global generator, and to each of the dataset's generators that it seeds.
    has_fixed_seed: bool = False
    is_reseeded_alike: dict[str, bool] = field(default_factory=dict)


@dataclass
class Reading:
    """What reading a few samples from one copy of the dataset showed."""

    # One of these two is filled in, by the kind of dataset.
    keyed: KeyedReads = field(default_factory=KeyedReads)
    iterated: IteratedReads = field(default_factory=IteratedReads)
    collated: list[Summary] = field(default_factory=list)
    failure: Failure | None = None
    effects: Effects = field(default_factory=Effects)
    setup: WorkerSetup = field(default_factory=WorkerSetup)
    # Of each key's first read. An iterable has one figure, the mean.
    seconds: list[float] = field(default_factory=list)
    # CPU time of the process over that of the reading thread.
    thread_ratio: float = 1.0
    # The types and shapes of one sample.
    outline: str = ""
    has_float_image: bool = False
    has_transform_generators: bool = False
    uses_device: bool = False

    @property
    def knows_worker(self) -> bool:
        """Whether the dataset could have learnt which worker it is in."""
        return self.setup.changed_dataset or self.effects.asked_worker_info


@dataclass(frozen=True)
class ReadingPlan:
    """Says which keys to read. `keys[0]` warms the code up, and `count` of the rest are read."""

    keys: Sequence[Any]
    # None means as many as fit in READING_SECONDS.
    count: int | None = None
    backwards: bool = False
    # For reading in the user's own process, which cannot be killed. Raises OutOfTime.
    deadline: float = math.inf
    # The dataset's own generators, to be seeded for each read as the global ones are.
    generators: Sequence[object] = ()
    # Whether that is done from the start for those of its transforms, as in loadtune's loader.
    seeds_transforms: bool = True
    warms_up: bool = True

    def read(self, source: Source) -> tuple[Reading, Any]:
        """Returns the reading, and a small batch of its samples."""
        of_transforms = transform_generators(source)
        plan = replace(self, generators=of_transforms) if self.seeds_transforms else self
        reading, batch = plan._read_once(source)
        reading.has_transform_generators = bool(of_transforms)
        if reading.effects.generators and not (source.iterable or reading.failure):
            # The dataset's own generators made the samples differ. Seeded, they can be compared.
            generators = Graph.of(source, HELD).generators
            count = len(reading.keyed.samples)
            plan = replace(self, count=count, generators=generators, warms_up=False)
            seeded, batch = plan._read_once(source)
            reading.keyed.samples = seeded.keyed.samples
            reading.keyed.repeats = seeded.keyed.repeats
            reading.collated = seeded.collated
            reading.failure = seeded.failure
        return reading, batch

    def _read_once(self, source: Source) -> tuple[Reading, Any]:
        reading = Reading()
        batch = None
        recorder = EffectsRecorder(source, self.keys)
        try:
            if source.iterable:
                samples = _read_iterable(source, reading, recorder, self.deadline)
            else:
                samples = self._read_keys(source, reading, recorder)
            one = samples[:1] if isinstance(samples, list) else samples
            reading.outline = " ".join(leaf.kind for leaf in summarise(one).values())
            reading.has_float_image = any(_is_float_image(part) for _, part in flatten(one))
            self._seed(_COLLATING)
            with recorder.tracing_calls(libraries=False):
                batch = _collate(source, samples, reading, recorder)
            if not source.iterable:
                recorder.after_first_pass()
                samples = self._repeat_keys(source, reading.keyed)
                self._seed(_COLLATING)
                batch = _collate(source, samples, reading, recorder)
            reading.uses_device |= any(map(is_on_device, tensors_in([samples, batch])))
        except ReadError as error:
            reading.failure = error.failure
            reading.uses_device |= _is_about_cuda(error)
        reading.effects = recorder.finish()
        reading.uses_device |= reading.effects.used_device
        return reading, batch

    def _seed(self, position: int) -> None:
        seed_rngs(derive_seed(position))
        # One seed for all, since a worker may find them in another order.
        for generator in self.generators:
            seed_generator(generator, derive_seed(position, "held"))

    def _positions(self, count: int | None) -> list[int]:
        """Indices into `keys`, in the order of reading. A lone key is read after warming up too."""
        start = min(1, len(self.keys) - 1)
        positions = list(range(start, len(self.keys)))[:count]
        return positions[::-1] if self.backwards else positions

    def _read_keys(self, source: Source, reading: Reading, recorder: EffectsRecorder) -> Any:
        if self.warms_up:
            with recorder.tracing_calls(), recorder.refusing_device_use():
                source.read(source.item_for(self.keys[0]))
        keyed = reading.keyed
        process_began = process_time()
        thread_began = thread_time()
        samples = []
        for position in self._positions(self.count):
            samples.append(self._read_one(source, position, keyed.samples, reading.seconds))
            recorder.after_sample()
            if self.count is not None:
                continue
            is_heavy = thread_time() - thread_began > SLOW_SAMPLE_SECONDS * len(samples)
            keyed.is_slow = is_heavy or min(reading.seconds) > _LONG_WAIT_SECONDS
            if keyed.is_slow or (len(samples) >= 2 and sum(reading.seconds) > READING_SECONDS):
                break
        used = process_time() - process_began
        if used > READING_SECONDS / 4:
            reading.thread_ratio = used / max(thread_time() - thread_began, 1e-3)
        if self.backwards:
            keyed.samples.reverse()
        return source.joined(samples)

    def _repeat_keys(self, source: Source, keyed: KeyedReads) -> Any:
        samples = []
        for position in self._positions(len(keyed.samples)):
            samples.append(self._read_one(source, position, keyed.repeats, keyed.repeat_seconds))
            if source.worker_init_fn is not None:
                reached = RngState()
                self._seed(position)
                keyed.drawn_from |= reached.moved_since(RngState())
        return source.joined(samples)

    def _read_one(
        self, source: Source, position: int, summaries: list[Summary], seconds: list[float]
    ) -> Any:
        """Returns one key's sample, and appends to `summaries` and `seconds`."""
        self._seed(position)
        began = perf_counter()
        if began > self.deadline:
            raise OutOfTime
        sample = source.read(source.item_for(self.keys[position]))
        seconds.append(perf_counter() - began)
        summaries.append(summarise(sample))
        return sample


def take_reading(plan: ReadingPlan, source: Source) -> Reading:
    """A task for a sandbox: reads outside any worker, from a fixed random state."""
    seed_rngs(0)
    reading, _ = plan.read(source)
    return reading


def check_readable(source: Source, keys: Sequence[Any], deadline: float) -> None:
    """Raises LoadtuneError for the first key that cannot be read before `deadline`."""
    for key in keys:
        if perf_counter() >= deadline:
            return
        try:
            source.read(source.item_for(key))
        except ReadError as error:
            raise error.failure.as_loadtune_error() from error.failure.error


def _collate(source: Source, samples: Any, reading: Reading, recorder: EffectsRecorder) -> Any:
    """Returns the batch, or None. A fault in collating is left for the trials to report."""
    try:
        with recorder.refusing_device_use():
            batch = source.collate_some(samples)
    except ReadError as error:
        reading.uses_device |= _is_about_cuda(error)
        return None
    reading.collated.append(summarise(batch))
    return batch


def _is_about_cuda(error: ReadError) -> bool:
    """Whether this may be CUDA's refusal to start in a forked child, a plain RuntimeError."""
    return "CUDA" in str(error.failure.error)


def _is_float_image(part: object) -> bool:
    """Whether this is a float array of up to four channels, with the channels first."""
    if isinstance(part, torch.Tensor):
        is_float = part.is_floating_point() and not part.is_nested
    elif isinstance(part, np.ndarray):
        is_float = part.dtype.kind == "f"
    else:
        return False
    return is_float and part.ndim == 3 and 1 <= part.shape[0] <= 4


def _read_iterable(
    source: Source, reading: Reading, recorder: EffectsRecorder, deadline: float
) -> Any:
    """Reads the start of two passes from the same random state. Returns samples to collate."""
    iterated = reading.iterated
    rng_state = RngState()
    began = perf_counter()
    samples = _read_first_pass(source, iterated, recorder, deadline)
    reading.seconds = [(perf_counter() - began) / max(1, len(iterated.samples))]
    iterated.draws_random = RngState().digests() != rng_state.digests()
    recorder.after_first_pass()
    rng_state.restore()
    wanted = min(len(iterated.samples), _ITERATED_AGAIN)
    try:
        iterated.repeats = [checksums_by_path(sample) for sample in islice(source.dataset, wanted)]
    except Exception as error:
        raise ReadError(Failure(error, "starting a second epoch")) from None
    return samples if source.batched or not samples else samples[0]


def _read_first_pass(
    source: Source, iterated: IteratedReads, recorder: EffectsRecorder, deadline: float
) -> list[Any]:
    """Fills in `iterated.samples`, and returns the first few samples themselves."""
    samples: list[Any] = []
    began = perf_counter()
    try:
        with recorder.tracing_calls(), recorder.refusing_device_use():
            iterator = iter(source.dataset)
            sample = next(iterator)
        while True:
            iterated.samples.append(checksums_by_path(sample))
            if len(samples) < _COLLATED:
                samples.append(sample)
            recorder.after_sample()
            count = len(iterated.samples)
            now = perf_counter()
            has_enough = count >= _COLLATED and now - began > 4 * READING_SECONDS
            if has_enough or count >= _MOST_ITERATED:
                break
            if now > deadline:
                raise OutOfTime
            sample = next(iterator)
    except StopIteration:
        iterated.ended = True
    except OutOfTime:
        raise
    except Exception as error:
        raise ReadError(Failure(error, f"reading sample {len(iterated.samples)}")) from None
    return samples
