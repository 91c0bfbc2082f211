"""A whole training job on a simulated machine, with the live loader or with torch's. Only the
clock, the readers and the screen's child are stand-ins, so each of the loop's stalls is counted."""

import contextlib
import heapq
from collections import deque
from dataclasses import replace
from unittest import mock

import torch

import loadtune
import loadtune.live.tuning.tuner
from loadtune import Config
from loadtune.live import dataset_memo
from loadtune.pipeline.readers import Plan, Reader
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import batches_in_flight, loader_kwargs
from loadtune.records.record import Machine
from loadtune.screen.evidence import Verdict
from loadtune.system.process.workers import NOTHING
from simulation import simulator
from simulation.simulated_call import screen_seconds

_PARTS = 8


def end_tasks(engine, tasks):
    engine.free_channels += sum(timer[3] for timer in engine.timers if timer[2] in tasks)
    for queue in (engine.timers, engine.running):
        queue[:] = [entry for entry in queue if entry[2] not in tasks]
        heapq.heapify(queue)
    engine.disk_queue = deque(entry for entry in engine.disk_queue if entry[1] not in tasks)
    engine.ready = deque(task for task in engine.ready if task not in tasks)
    engine._serve_disk()
    for task in tasks:
        task.close()


class Pool(simulator.Loader):
    """One that can run beside others. As torch's do, its workers finish the batch in hand."""

    def __init__(self, host, config):
        super().__init__(host, config)
        self._tasks, self._in_hand, self._is_closing = set(), 0, False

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
        end_tasks(self.engine, self._tasks)

    def close(self, halts=False):
        world, self._is_closing = self.host.world, True
        sample = (world.cpu + world.read) / world.batch_size
        until = self.host.now() + (sample if halts else 5.0)
        while self._in_hand and self.host.now() < until:
            self.host.sleep(sample)
        super().close()


class SimulatedReader(Reader):
    def __init__(self, host, plan):
        self.host, self.plan, self.pool = host, plan, Pool(host, plan.config)

    def begin(self, feed):
        self.pool.begin(feed)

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
        self.pool.close(halts=not self.plan.is_asked_for)


def batch_for(host, config):
    batch = torch.empty(host.world.batch_bytes, dtype=torch.uint8, device="meta")
    batch.pinned = config.pin_memory
    return batch


class SimulatedScreen:
    """Under fork it runs beside the loop. Otherwise most of it runs in the loop's process."""

    def __init__(self, host, hangs):
        world, self.host = host.world, host
        self._end, self._deadline = object(), host.now() + 30
        seconds = screen_seconds(world) - world.boot
        waiting = (seconds - 0.3) * world.read / (world.read + world.cpu)
        parts = [("cpu", seconds - waiting), ("sleep", waiting)]
        host.screens += 1
        host.work(world.launch)
        if world.boot > 0.5:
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
            return Verdict(startup_seconds=startup, worker_bytes=world.worker_memory)
        if self.host.now() > self._deadline:
            return Verdict(stop=loadtune.records.findings.finding("too-slow", "It hung."))
        return None

    def wait(self):
        while (verdict := self.poll(0.2)) is None:
            pass
        return verdict

    def close(self):
        end_tasks(self.host.engine, {self._task})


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


class StockLoader:
    def __init__(self, host, config):
        self.host, self.config = host, config

    def __iter__(self):
        pool = Pool(self.host, self.config)
        pool.begin(range(self.host.world.batches))
        try:
            for _ in range(self.host.world.batches):
                pool.take()
                yield batch_for(self.host, self.config)
        finally:
            pool.close()


class Job:
    """What a loop needs: `loader()` makes one, and `step(batch)` trains."""

    def __init__(self, world, config, is_live, seed, noise, **arguments):
        self.world, self.config, self.is_live, self.arguments = world, config, is_live, arguments
        self.host = simulator.Host(world, seed, noise)
        self.host.screens, self.host.queued_seconds = 0, 0.0
        self.dataset, self._drifted, self.made = Samples(self.host), 0.0, []
        self.batches, self.busy, self.idle = world.batches, self.host.work, self.host.sleep

    def loader(self):
        if not self.is_live:
            return StockLoader(self.host, self.config)
        settings = loader_kwargs(self.config) | self.arguments
        context = "spawn" if self.world.boot > 0.5 else "fork"
        loader = loadtune.DataLoader(
            self.dataset,
            _PARTS,
            collate_fn=lambda samples: batch_for(self.host, Config()),
            ignore="shared-state",
            multiprocessing_context=context,
            **settings,
        )
        self.made[:] = [loader]
        return loader

    def step(self, batch):
        host = self.host
        if host.now() > self._drifted + 1.0:
            self._drifted = host.now()
            host.drift()
        if host.gpu is not None:
            host.gpu.move(batch.pinned)
        host.step()


def run(world, loop, config=None, *, live=True, seed=0, noise=0.0, hangs=False, **arguments):
    """The job, with the `seconds` that it took and its last loader's `result`."""
    dataset_memo.forget_all()
    ranks = arguments.pop("ranks", 1)
    job = Job(world, config or Config(), live, seed, noise, **arguments)
    host, method = job.host, "spawn" if world.boot > 0.5 else "fork"
    machine = Machine(
        cores=world.cores / ranks,
        host_cores=world.cores,
        local_ranks=ranks,
        start_method=method,
        memory_free_bytes=world.memory // ranks,
    )

    def plan_for(source, device, config, resources=None):
        plan = Plan(source, config)
        workers = replace(plan, reader=lambda plan, seed: SimulatedReader(host, plan))
        return workers if config.num_workers else plan

    def work_of(loader, source, **rest):
        return replace(describe(loader, source, **rest), batch_size=world.batch_size)

    at_once = loadtune.live.tuning.tuner.LiveTuner._screen_at_once
    describe = loadtune.pipeline.source.describe_work
    stand_ins = {
        "time.perf_counter": host.now,
        "time.process_time": lambda: host.cpu_seconds,
        "time.thread_time": lambda: host.cpu_seconds,
        "loadtune.system.stopwatch.queued_time": lambda: host.queued_seconds,
        "torch.cuda.is_initialized": lambda: False,
        "loadtune.levers.plan_for": plan_for,
        "loadtune.live.monitors.background_screen.handles_held": lambda source: None,
        "loadtune.live.tuning.tuner.LiveTuner._screen_at_once": lambda tuner, keys, seconds: (
            at_once(tuner, keys * (world.batch_size // _PARTS), seconds * _PARTS / world.batch_size)
        ),
        "loadtune.levers.check_batch": lambda *_: None,
        "loadtune.live.monitors.background_screen.Screening": lambda *_: SimulatedScreen(
            host, hangs
        ),
        "loadtune.live.runtime.look_at_machine": lambda *_, **__: machine,
        "loadtune.live.runtime.describe_work": work_of,
        "loadtune.system.limits.descriptors_free": lambda: None,
    }
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        if host.gpu is not None:
            stack.enter_context(host.gpu.installed())
            job.weights = torch.ones(1, device="cuda")
        loop(job)
        if host.gpu is not None:
            host.gpu.synchronize()
        job.seconds, job.result = host.now(), job.made[0].result if live else None
        job.made.clear()
    return job
