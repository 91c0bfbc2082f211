"""Times the kernels and the decode cache on a few samples, in a throwaway fork."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from loadtune import kernels
from loadtune.cache.decode.decoding import SAVED_BY_A_HIT, DecodeCache
from loadtune.kernels.gate import FIRST_COMPARED
from loadtune.pipeline.source import Source
from loadtune.records.record import WorkerGains
from loadtune.screen.checks.verdict import Verdict
from loadtune.screen.reading.collecting import RunOnCopy
from loadtune.screen.tensors import plain_tensors
from loadtune.state.files.guard import WriteStopped
from loadtune.state.sandbox import ConnectionUsed, Sandbox, TaskError
from loadtune.system.clock import perf_counter, thread_time
from loadtune.system.process.failures import ReaderLost
from loadtune.system.process.fork import can_isolate
from loadtune.system.process.workers import OutOfTime
from loadtune.system.rng import seed_rngs

# Rule of thumb: no quicker sample has a library call that is worth replacing.
_LEAST_SAMPLE_SECONDS = 1e-4
# Rules of thumb: the length of one pass over the samples, and how many must fit in the time given.
_PASS_SECONDS = 0.05
_MOST_SAMPLES = 16
_PASSES = 5
# Room for any few samples. Only what is written takes space.
_STORE_BYTES = 2**30


def measure_gains(
    sandbox: Sandbox, verdict: Verdict, keys: Sequence[Any], seconds: float
) -> WorkerGains | None:
    """What the levers in workers would save on each sample, or None if they are not to be tried.

    It is all zeros where there is nothing to gain, or no answer within `seconds`.
    """
    if verdict.stop or plain_tensors(sandbox.source) is not None:
        return None
    gains = _measure_in_fork(sandbox, verdict, keys, seconds)
    return replace(gains, file_bytes=verdict.costs.file_bytes)


def _measure_in_fork(
    sandbox: Sandbox, verdict: Verdict, keys: Sequence[Any], seconds: float
) -> WorkerGains:
    source = sandbox.source
    # Only a fork can be patched, and it stands in for workers of any kind.
    can_fork = verdict.forkable or (source.method != "fork" and can_isolate("fork"))
    if not can_fork:
        return WorkerGains()
    run = partial(replace(sandbox, forks=True).run, deadline=perf_counter() + 2 * seconds)
    return gains_trial(run, keys, verdict.costs.sample_seconds or 0.0, seconds)


def gains_trial(
    run: RunOnCopy, keys: Sequence[Any], sample_seconds: float, seconds: float
) -> WorkerGains:
    """Measures the gains by `run`, which must give its task a fork, since that gets patched."""
    if not _LEAST_SAMPLE_SECONDS < sample_seconds < seconds / _PASSES:
        return WorkerGains()
    count = max(1, min(_MOST_SAMPLES, int(_PASS_SECONDS / sample_seconds)))
    if keys:
        count = min(count, len(keys))
    with suppress(OutOfTime, ReaderLost, ConnectionUsed, TaskError, WriteStopped):
        return run(partial(_measure, keys, count))
    return WorkerGains()


def _measure(keys: Sequence[Any], count: int, source: Source) -> WorkerGains:
    time_a_pass = partial(_seconds_for_each, partial(_samples, source, keys, count))
    # The first pass pays for imports and connections, and shows which kernels are called.
    kernels.install()
    if time_a_pass() < _LEAST_SAMPLE_SECONDS:
        # The dataset only waits.
        return WorkerGains()
    plain = time_a_pass()
    began = thread_time()
    called = tuple(sorted(kernels.called()))
    kernels.prepare(called)
    compiling = thread_time() - began
    faster = plain
    if called:
        # A kernel's first calls are made twice, to compare them, and a pass may hold only one.
        for _ in range(FIRST_COMPARED):
            time_a_pass()
        faster = min(plain, time_a_pass())
    gains = WorkerGains(
        plain=plain, kernels_save=plain - faster, compiling=compiling, kernels=called
    )
    cache = DecodeCache.private(_STORE_BYTES)
    if cache is None:
        return gains
    cache.install()
    miss = time_a_pass()
    cache.batch_made()
    usage = cache.usage()
    stored = usage.admitted_bytes
    if not stored:
        return gains
    storing = max(0.0, miss - faster)
    made = count
    if source.iterable:
        made += 1
        # A stream may begin with other samples each time, so its hits cannot be timed.
        hit_saves = SAVED_BY_A_HIT * min(faster, usage.miss_seconds / made)
    else:
        hit_saves = max(0.0, faster - time_a_pass())
    return replace(gains, storing=storing, hit_saves=hit_saves, decoded_bytes=stored // made)


def _samples(source: Source, keys: Sequence[Any], count: int) -> Iterator[Any]:
    if source.iterable:
        stream = islice(source.dataset, count + 1)
        # Its first sample is not timed, since that also opens it and fills any shuffle buffer.
        next(stream, None)
        return stream
    return (source.read(source.item_for(key)) for key in keys[:count])


def _seconds_for_each(samples: Callable[[], Iterator[Any]]) -> float:
    seed_rngs(0)
    unread = samples()
    began = thread_time()
    count = sum(1 for _ in unread)
    return (thread_time() - began) / max(1, count)
