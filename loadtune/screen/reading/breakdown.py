"""Times the parts of a sample. This wraps the dataset's transforms, so give it only a copy."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from loadtune.pipeline.nested import attributes
from loadtune.pipeline.source import ReadError, Source
from loadtune.records.record import Costs, SamplePart, Work
from loadtune.records.sample_parts import COLLATING, DECODING, READING
from loadtune.screen.reading import remote_files
from loadtune.screen.reading.readings import READING_SECONDS
from loadtune.state.graph.walk import HELD, Graph
from loadtune.system.clock import perf_counter
from loadtune.system.stopwatch import Stopwatch


class Breakdown(NamedTuple):
    """What one sample takes."""

    # In seconds: the waiting, then each part's CPU time.
    stages: tuple[SamplePart, ...] = ()
    # The size of its files on slow storage.
    file_bytes: int = 0


class _TransformTimer:
    """Stands in for a transform, and adds up its CPU time."""

    def __init__(self, transform: Callable[..., Any]) -> None:
        self.transform = transform
        self.seconds = 0.0
        self.shown_as = str(getattr(transform, "__name__", type(transform).__name__))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for argument in args:
            if type(argument).__module__.startswith("PIL."):
                # Pillow decodes on first use, which would be charged to this transform.
                argument.load()
        stopwatch = Stopwatch(alone=True)
        stopwatch.start()
        try:
            return self.transform(*args, **kwargs)
        finally:
            self.seconds += stopwatch.stop().cpu

    def __getattr__(self, name: str) -> Any:
        return getattr(self.transform, name)


def time_stages(source: Source, keys: Sequence[Any]) -> Breakdown:
    """Reads `keys`, and returns what a sample took. It is empty if a read fails."""
    timers = _install_timers(source)
    stopwatch = Stopwatch(alone=True)
    samples = []
    try:
        # The first read pays for imports, indexes and connections.
        source.read(source.item_for(keys[0]))
        for timer in timers:
            timer.seconds = 0.0
        # All together, since one sample may be too brief for the CPU clock.
        deadline = perf_counter() + READING_SECONDS
        with remote_files.noting_opened_files() as paths:
            stopwatch.start()
            for key in keys[1:] or keys:
                samples.append(source.read(source.item_for(key)))
                if perf_counter() > deadline:
                    break
            cost = stopwatch.stop()
    except ReadError:
        return Breakdown()
    own = cost.cpu - sum(timer.seconds for timer in timers)
    totals = [
        (READING, cost.waiting),
        (DECODING, own),
    ]
    totals += [(timer.shown_as, timer.seconds) for timer in timers if timer.seconds]
    if source.batched and all(isinstance(read, list) for read in samples):
        with contextlib.suppress(ReadError):
            stopwatch.start()
            source.collate([sample for read in samples for sample in read], [])
            totals.append((COLLATING, stopwatch.stop().cpu))
    count = max(1, len(samples))
    stages = (SamplePart(name=name, seconds=max(0.0, total) / count) for name, total in totals)
    return Breakdown(tuple(stages), remote_files.bytes_per_sample(paths, count))


def scaled_to(
    stages: tuple[SamplePart, ...], costs: Costs | None, work: Work
) -> tuple[SamplePart, ...]:
    """Scales the screen's `stages`, which come from a few samples, to the cost of whole batches."""
    cpu = sum(stage.seconds for stage in stages[1:])
    if costs is None or not cpu or work.batch_size is None:
        return stages
    waiting, *working = stages
    scale = costs.batch_cpu / work.batch_size / cpu
    return (
        replace(waiting, seconds=costs.batch_wait / work.batch_size),
        *(replace(stage, seconds=stage.seconds * scale) for stage in working),
    )


def _install_timers(source: Source) -> list[_TransformTimer]:
    """Puts a timer in place of each transform, and of each step of a `Compose`."""
    timers: list[_TransformTimer] = []
    wrapped: set[int] = set()

    def wrap(transform: Any) -> Any:
        steps = attributes(transform).get("transforms")
        if "Compose" not in type(transform).__name__ or not isinstance(steps, list):
            wrapped.add(id(transform))
            timers.append(_TransformTimer(transform))
            return timers[-1]
        if id(transform) not in wrapped:
            wrapped.add(id(transform))
            steps[:] = map(wrap, steps)
        return transform

    for node in Graph.of(source, HELD).nodes:
        item = node.item
        if not callable(item):
            own = attributes(item)
            # Where torchvision has both, `transforms` only calls the other two.
            main = "transform" if "transform" in own else "transforms"
            for name in (main, "target_transform"):
                if callable(own.get(name)):
                    own[name] = wrap(own[name])
        elif "Compose" in type(item).__name__ and id(item) not in wrapped:
            wrap(item)
    return timers
