"""A whole training job on a simulated machine, with the live loader or with torch's. Only the
clock, the readers and the screen's child are stand-ins, so each of the loop's stalls is counted."""

import contextlib
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple
from unittest import mock

import torch

import loadtune
from loadtune import Config
from loadtune.live import dataset_memo
from loadtune.live.environment import LiveEnvironment
from loadtune.pipeline.readers.reader import Plan, Reader
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import batches_in_flight, loader_kwargs
from loadtune.records.findings import finding
from loadtune.records.record import Machine
from loadtune.screen.checks.verdict import DatasetCosts, Verdict
from loadtune.system.clock import running_on
from loadtune.system.process.workers import NOTHING
from simulation import simulator
from simulation.simulated_call import savings_of, screen_seconds, stages_of

_PARTS = 8


class Pool(simulator.Loader):
    """One that can run beside others. As torch's do, its workers finish the batch in hand."""

    def __init__(self, host, config):
        super().__init__(host, config)
        self._tasks = set()
        self._in_hand = 0
        self._is_closing = False

    def _worker(self, *arguments, **keywords):
        self._tasks.add(task := super()._worker(*arguments, **keywords))
        return task

    def _whole_batch(self, order):
        if self._is_closing:
            yield "until", object()
        self._in_hand += 1
        cost = yield from super()._whole_batch(order)
        self._in_hand -= 1
        return cost

    def hand_out(self):
        for _ in range(batches_in_flight(self.config) - len(self._asked) + self._taken):
            self._ask()

    def give_up(self):
        self.engine.end_tasks(self._tasks)

    def close(self, cancels=False):
        world = self.host.world
        self._is_closing = True
        sample = (world.cpu + world.read) / world.batch_size
        until = self.host.now() + (sample if cancels else 5.0)
        while self._in_hand and self.host.now() < until:
            self.host.sleep(sample)
        super().close()


class SimulatedReader(Reader):
    def __init__(self, host, plan):
        self.host = host
        self.plan = plan
        self.pool = Pool(host, plan.config)

    def begin(self, requests):
        self.pool.begin(requests)

    def hand_out(self):
        self.pool.hand_out()

    def take(self, seconds):
        if (taken := self.pool.take(seconds + 1e-6)) is None:
            return NOTHING
        request, worker, cost = taken
        return FetchedBatch(
            request.number, batch_for(self.host, self.plan.config), cost, None, worker
        )

    def close(self, grace=0.0):
        self.pool.close(cancels=not self.plan.is_asked_for)


def batch_for(host, config):
    batch = torch.empty(host.world.batch_bytes, dtype=torch.uint8, device="meta")
    batch.pinned = config.pin_memory
    return batch


class SimulatedScreen:
    """Under fork it runs beside the loop. Otherwise most of it runs in the loop's process."""

    def __init__(self, host, hangs):
        world = host.world
        self.host = host
        self._end = object()
        self._deadline = host.now() + 30
        seconds = screen_seconds(world) - world.boot
        waiting = (seconds - 0.3) * world.read / (world.read + world.cpu)
        parts = [("cpu", seconds - waiting), ("sleep", waiting)]
        host.screens += 1
        host.work(world.launch)
        if world.start_method == "spawn":
            host.engine.do(iter(parts))
            parts = []
        self._task = self._run([*parts, ("cpu", world.boot), ("sleep", 1e9 * hangs)])
        host.engine.ready.append(self._task)

    def _run(self, parts):
        yield from parts
        self.host.engine.signal(self._end)

    def poll(self, seconds=0.0):
        world = self.host.world
        if self.host.engine.run(self._end, seconds):
            startup = 3 * world.launch + world.boot
            costs = DatasetCosts(
                startup_seconds=startup, worker_bytes=world.worker_memory, stages=stages_of(world)
            )
            return Verdict(costs=costs, savings=savings_of(world))
        if self.host.now() > self._deadline:
            return Verdict(stop=finding("too-slow", "It hung."))
        return None

    def wait(self):
        while (verdict := self.poll(0.2)) is None:
            pass
        return verdict

    def close(self):
        self.host.engine.end_tasks({self._task})


class Samples:
    """Read in the loop's own process, a batch comes in a few parts."""

    def __init__(self, host):
        self.host = host

    def __len__(self):
        return self.host.world.batches * _PARTS

    def __getitem__(self, index):
        host = self.host
        cost = host.engine.do(host.make(1 / _PARTS))
        host.cpu_seconds += cost.cpu
        host.queued_seconds += cost.seconds - cost.cpu - cost.waiting


def _dataset(host):
    """Plain tensors are never read. Even with no workers, a `SimulatedReader` stands in."""
    if host.world.plain:
        return torch.utils.data.TensorDataset(torch.zeros(host.world.batches * _PARTS))
    return Samples(host)


class StockLoader:
    def __init__(self, host, config):
        self.host = host
        self.config = config

    def __iter__(self):
        pool = Pool(self.host, self.config)
        pool.begin(range(self.host.world.batches))
        try:
            for _ in range(self.host.world.batches):
                pool.take()
                yield batch_for(self.host, self.config)
        finally:
            pool.close()


class SimulatedEnvironment(LiveEnvironment):
    """A world's machine, which `ranks` share. If it `hangs`, no screen ever answers."""

    def __init__(self, host, ranks, hangs):
        self.host = host
        self.ranks = ranks
        self.hangs = hangs

    def machine(self, start_method, **_):
        world = self.host.world
        return Machine(
            cores=world.cores / self.ranks,
            host_cores=world.cores,
            local_ranks=self.ranks,
            start_method=start_method,
            memory_free_bytes=world.memory // self.ranks,
        )

    def start_screen(self, source, keys, options, seconds):
        return SimulatedScreen(self.host, self.hangs)

    def plan(self, source, device, config, resources):
        if not config.num_workers and not self.host.world.plain:
            return Plan(source, config)
        return Plan(source, config, reader=lambda plan, seed: SimulatedReader(self.host, plan))

    def describe_work(self, loader, source, **rest):
        work = super().describe_work(loader, source, **rest)
        return replace(work, batch_size=self.host.world.batch_size)

    def handles_held(self, source):
        return None

    def check_batch(self, space, batch, device):
        """Its batches hold no data, so no lever can spoil them."""


class Job:
    """What a loop needs: `loader()` makes one, and `step(batch)` trains.

    With no `environment`, its loaders are torch's.
    """

    def __init__(self, host, config, environment, arguments):
        self.host = host
        self.dataset = _dataset(host)
        self.batches = host.world.batches
        self.busy = host.work
        self.idle = host.sleep
        self.last_loader = None
        self._config = config
        self._environment = environment
        self._arguments = arguments
        self._drifted = 0.0

    def loader(self):
        if self._environment is None:
            return StockLoader(self.host, self._config)
        self.last_loader = self._loader_class(
            self.dataset,
            _PARTS,
            collate_fn=None if self.host.world.plain else self._collate,
            # Its readers are no processes, so there is nothing for the real guards to watch.
            ignore=("shared-state", "writes-files"),
            multiprocessing_context=self.host.world.start_method,
            **loader_kwargs(self._config) | self._arguments,
        )
        return self.last_loader

    def step(self, batch):
        host = self.host
        if host.now() > self._drifted + 1.0:
            self._drifted = host.now()
            host.drift()
        if host.gpu is not None and not batch.is_cuda:
            host.gpu.move(batch.pinned)
        host.step()

    def _collate(self, samples):
        return batch_for(self.host, Config())

    @cached_property
    def _loader_class(self):
        class SimulatedLoader(loadtune.DataLoader):
            _loadtune_environment = self._environment

        return SimulatedLoader


class Outcome(NamedTuple):
    """What a job took, and its last live loader's result."""

    seconds: float
    result: loadtune.Result | None
    host: simulator.Host


def run(world, loop, config=None, *, live=True, seed=0, noise=0.0, hangs=False, ranks=1, **rest):
    """Runs `loop(job)`, with loaders that start from `config` and take the `rest` as keywords."""
    dataset_memo.forget_all()
    host = simulator.Host(world, seed, noise)
    host.screens = 0
    environment = SimulatedEnvironment(host, ranks, hangs) if live else None
    job = Job(host, config or Config(), environment, rest)
    with running_on(host), _on_worlds_gpu(host):
        loop(job)
        if host.gpu is not None:
            host.gpu.synchronize()
        outcome = Outcome(host.now(), job.last_loader.result if live else None, host)
        job.last_loader = None
    return outcome


@contextlib.contextmanager
def _on_worlds_gpu(host):
    """Has torch see the world's GPU in use, or none, whatever this machine has."""
    if host.gpu is None:
        with mock.patch.object(torch.cuda, "is_initialized", return_value=False):
            yield
        return
    with host.gpu.installed():
        weights = torch.ones(1, device="cuda")
        yield
        del weights
