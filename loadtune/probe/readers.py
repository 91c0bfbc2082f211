"""Readers for trials. None of them reads the user's own dataset object, unless it is tensors."""

import enum
import itertools
import math
import multiprocessing
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from loadtune.loader.maker import InWorker, Maker, WorkerDataset
from loadtune.loader.pools import InlinePool, Pool, WorkerPool, open_pool, pins
from loadtune.loader.tasks import Feed
from loadtune.probe.excerpts import ExcerptMaker
from loadtune.probe.streams import InlineStream, StreamDataset, Wanted, stream_parcels
from loadtune.records.config import Config
from loadtune.screen.copies import protected
from loadtune.screen.objects import array_addresses, walk
from loadtune.screen.source import Source
from loadtune.screen.tensors import plain_tensors
from loadtune.system import devices, fork
from loadtune.system.parcel import Parcel
from loadtune.system.workers import NOTHING

_CHUNK_SECONDS = 0.02
# An accelerator works while the next batch is read, and each chunk's end breaks that overlap.
_ACCELERATOR_CHUNK_SECONDS = 0.3
_MOST_IN_CHUNK = 32
_HALT_CHECK_SECONDS = 0.005
# What workers get to finish a sample when a trial has failed or the budget has run out.
_LAST_GRACE_SECONDS = 0.1


class Reading(enum.Enum):
    """What a reader makes of a batch's keys."""

    BATCHES = enum.auto()
    # A batch of the real size from some of its samples, with the cost of them all.
    EXCERPTS = enum.auto()
    # That cost, and no batch.
    COSTS = enum.auto()


@contextmanager
def trial_reader(
    source: Source,
    config: Config,
    device: torch.device,
    reading: Reading,
    *,
    in_child: bool,
    deadline: float,
    interruptible: bool,
) -> Iterator[Pool]:
    """An `interruptible` reader in this process checks the deadline between samples."""
    is_plain = plain_tensors(source) is not None
    wanted = (lambda: time.perf_counter() < deadline) if interruptible else None
    with ExitStack() as stack:
        pool: Pool
        if config.num_workers:
            if source.method != "fork":
                # Spawning would move the user's tensors into shared memory.
                source = stack.enter_context(protected(source))
            signal = stack.enter_context(closing(_HaltSignal()))
            pool = _TrialWorkers(source, config, device, reading, signal, deadline)
        elif in_child and not is_plain and not config.threads:
            pool = LockStep(source, config, device, reading)
        else:
            twin = source if is_plain else stack.enter_context(protected(source))
            if source.iterable:
                pool = InlineStream(twin, excerpts=reading != Reading.BATCHES, wanted=wanted)
            elif config.threads:
                pool = open_pool(twin, config, device, 0)
            else:
                pool = InlinePool(_maker(twin, config, reading, False, wanted), config, device)
        stack.callback(pool.close, _LAST_GRACE_SECONDS if config.num_workers else 0.0)
        stack.callback(halt, pool)
        yield pool


def halt(pool: Pool) -> None:
    """Has workers give up the batches that they were asked for, until the pool begins again."""
    if isinstance(pool, _TrialWorkers):
        pool.signal.set(True)


def _maker(
    source: Source, config: Config, reading: Reading, alone: bool, wanted: Wanted | None = None
) -> Maker:
    if reading == Reading.BATCHES:
        return Maker(source, use_gather=config.gather, alone=alone, wanted=wanted)
    return ExcerptMaker(source, alone=alone, collates=reading == Reading.EXCERPTS)


class _HaltSignal:
    """A byte in a pipe. Workers stop between two samples: killed in one, a worker could leave a
    file of the dataset's half written. Unlike an Event, a pipe has no lock for them to die with."""

    def __init__(self) -> None:
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)
        self._is_set, self._next_look = False, 0.0

    def set(self, halted: bool) -> None:
        if halted != self._reader.poll():
            self._writer.send_bytes(b"1") if halted else self._reader.recv_bytes()

    def wanted(self) -> bool:
        """For workers, and cheap enough to ask for every sample."""
        if self._is_set or time.perf_counter() > self._next_look:
            self._is_set = self._reader.poll()
            self._next_look = time.perf_counter() + _HALT_CHECK_SECONDS
        return not self._is_set

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


class _TrialWorkers(WorkerPool):
    """They stay alive after a pass, so that they can be measured, shared and stopped apart."""

    def __init__(
        self,
        source: Source,
        config: Config,
        device: torch.device,
        reading: Reading,
        signal: _HaltSignal,
        deadline: float,
    ) -> None:
        self.signal, whole = signal, reading == Reading.BATCHES
        dataset: InWorker
        if source.iterable:
            dataset = StreamDataset(source, excerpts=not whole, wanted=signal.wanted)
        else:
            maker = _maker(source, config, reading, True, signal.wanted)
            dataset = WorkerDataset(maker, disposable=True, counts_sending=whole)
        alive = replace(config, persistent_workers=True)
        super().__init__(dataset, alive, device, time.perf_counter_ns() % 2**31, deadline)

    def begin(self, feed: Feed, seed: int | None) -> None:
        self.signal.set(False)
        super().begin(feed, seed)


class LockStep:
    """Stands in for 0 workers: a forked child reads while the loop stands still.

    `off_clock` is how far the real clock has run ahead of one that counts only the reading.
    """

    def __init__(
        self, source: Source, config: Config, device: torch.device, reading: Reading
    ) -> None:
        self._is_timed = reading == Reading.BATCHES
        self._iterable, self._pins, self._device = source.iterable, pins(config), device
        self._child: fork.Child | None = fork.Child(
            partial(_serve, source, reading, torch.get_num_threads())
        )
        self.pids = [self._child.pid]
        self.off_clock = 0.0
        self._ready: deque[Parcel] = deque()
        self._asked = False
        self._chunk = 1

    def begin(self, feed: Feed, seed: int | None) -> None:
        self._feed, self._restart = feed, True
        self._ready.clear()

    def take(self, seconds: float) -> Any:
        if not self._ready and not self._refill(seconds):
            return NOTHING
        parcel = self._ready.popleft()
        parcel.cost = parcel.cost._replace(cpu=min(parcel.cost.cpu, parcel.cost.seconds))
        if self._device.type == "cpu":
            self.off_clock -= parcel.cost.seconds
        elif self._is_timed:
            # The device works on through this, as it would while the batch was read.
            time.sleep(parcel.cost.seconds)
        if self._pins:
            with devices.selected(self._device):
                return parcel.pin_memory()
        return parcel

    def is_ready(self) -> bool:
        return False

    def close(self, grace: float = 0.0) -> None:
        child, self._child = self._child, None
        if child is not None:
            child.close()

    def _refill(self, seconds: float) -> bool:
        assert self._child is not None
        devices.synchronize(self._device)
        began = time.perf_counter()
        if not self._asked:
            wanted = (
                self._chunk if self._iterable else list(itertools.islice(self._feed, self._chunk))
            )
            if not wanted:
                raise StopIteration
            self._child.line.send((self._restart, wanted))
            self._asked, self._restart = True, False
        parcels = self._child.receive(seconds)
        self.off_clock += time.perf_counter() - began
        if parcels is NOTHING:
            return False
        self._asked = False
        if not parcels:
            raise StopIteration
        self._ready.extend(parcels)
        span = _CHUNK_SECONDS if self._device.type == "cpu" else _ACCELERATOR_CHUNK_SECONDS
        slowest = max(parcel.cost.seconds for parcel in self._ready)
        self._chunk = min(_MOST_IN_CHUNK, 4 * self._chunk, math.ceil(span / max(slowest, 1e-6)))
        return True


def _serve(source: Source, reading: Reading, threads: int, line: fork.Line) -> None:
    fork.own_memory(array_addresses(walk(source)))

    def serve() -> None:
        torch.set_num_threads(threads)
        maker, excerpts = _maker(source, Config(), reading, True), reading != Reading.BATCHES
        stream: Iterator[Parcel] = iter(())
        while True:
            restart, wanted = line.receive()
            if source.iterable:
                stream = (
                    stream_parcels(source, alone=True, excerpts=excerpts) if restart else stream
                )
                parcels = list(itertools.islice(stream, wanted))
            else:
                parcels = [maker.make(position, keys, None) for position, keys in wanted]
            line.send([_ByValue(parcel) for parcel in parcels])

    # A new thread gets new OpenMP threads, so the dataset has as many as in the main process.
    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()


class _ByValue:
    """Arrives as a Parcel, without the shared memory that a worker's would use."""

    def __init__(self, parcel: Parcel) -> None:
        self._parcel = parcel

    def __reduce__(self) -> tuple[Any, ...]:
        parcel = self._parcel
        batch = devices.map_tensors(parcel.batch, _own_storage)
        return Parcel, (parcel.position, batch, parcel.cost, parcel.failure)


def _own_storage(part: Any) -> Any:
    """Pickling a slice would send all of the tensor that it is cut from."""
    is_dense = (
        isinstance(part, torch.Tensor) and part.layout == torch.strided and not part.is_nested
    )
    return part.clone() if is_dense and part.untyped_storage().nbytes() > part.nbytes else part
