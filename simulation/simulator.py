"""A discrete-event model of workers, their queues, the step and a GPU.

It shares no formula with the product: times come out of events on contended cores and a disk.
"""

import itertools
import math
import random
from dataclasses import dataclass, replace
from functools import cache

from loadtune.records.config import Config
from loadtune.system.stopwatch import Cost
from simulation.engine import Engine
from simulation.fake_gpu import FakeGpu
from tests.outside import Outside

NOISE = 0.05
MIB = 2**20
# What is left of a batch's cost when the dataset has kept its samples.
_KEPT_SHARE = 0.01


@dataclass(frozen=True)
class World:
    """A machine and a job to simulate. Seconds are per batch."""

    cores: int
    # Making a batch: on a core, and on the disk.
    cpu: float
    read: float
    # On a GPU, the host's time to launch the step. `busy` is then the device's.
    step: float
    batches: int = 300
    epochs: int = 1
    # How many reads the disk serves at once.
    channels: int = 1000
    step_on_cpu: bool = False
    send: float = 0.0005
    receive: float = 0.0005
    # Starting one worker: the loop's share, and the worker's own.
    launch: float = 0.015
    boot: float = 0.005
    memory: int = 2**40
    worker_memory: int = 100 * MIB
    # One batch in `slow_every` waits for `slow_seconds` more.
    slow_every: int = 0
    slow_seconds: float = 0.0
    batch_size: int = 32
    batch_bytes: int = 2**16
    busy: float | None = None
    copy: float = 0.0
    copy_pinned: float = 0.0
    # Each reader pays this before its first sample, and a worker `stop` to end.
    first_use: float = 0.0
    stop: float = 0.0
    # How much more CPU time work takes when every core is busy, as with shared caches.
    crowded: float = 1.0
    # Rows of a TensorDataset, which one operation can gather.
    plain: bool = False
    # The shape of a batch of floats, in place of `batch_bytes`.
    shape: tuple[int, ...] = ()
    # With more workers than `cliff`, reading or else the step is `drop` times slower, as when
    # memory starts to swap or the job spills onto a second socket.
    cliff: float = math.inf
    drop: float = 1.0
    cliff_slows_step: bool = False
    # Past `knee` readers at once, a read slows by their number to this power, as on a disk that
    # seeks. Over 1, more readers get less done.
    knee: float = math.inf
    thrashing: float = 1.0
    # The shares of `cpu` that come after the cache's cut, and that a table of bytes stands for.
    uncached: float | None = None
    tail: float = 0.0
    # Only `simulated_call` heeds these two. The dataset keeps each sample in the process that read
    # it; or it is an iterable, with work for this many workers.
    caches: bool = False
    shards: int | None = None

    @property
    def start_method(self):
        return "spawn" if self.boot > 0.5 else "fork"


class Host(Outside):
    """The training process on a world's machine, and a `Clock` for `running_on`.

    Its speed drifts by `noise` at each `drift()`.
    """

    def __init__(self, world, seed=1, noise=0.0):
        self.world = world
        self.draw = random.Random(seed)
        self.noise = noise
        self.engine = Engine(world.cores, world.channels)
        self.cpu_seconds = 0.0
        self.queued_seconds = 0.0
        self.speed = 1.0
        # Whole batches begun so far, and workers running now.
        self.made = 0
        self.workers = 0
        self.gpu = None
        if world.busy is not None:
            self.gpu = FakeGpu(world.copy, world.copy_pinned, self.now, self.work, self.sleep)

    def now(self):
        return self.engine.now

    def perf_counter(self):
        return self.engine.now

    def process_time(self):
        return self.cpu_seconds

    def thread_time(self):
        return self.cpu_seconds

    def queued_time(self):
        return self.queued_seconds

    def drift(self):
        self.speed = math.exp(self.draw.gauss(0, self.noise))

    def sleep(self, seconds):
        self.engine.run(None, seconds)

    def work(self, seconds):
        """Uses this much CPU time, which takes longer if the cores are contended."""
        self.cpu_seconds += seconds
        if len(self.engine.running) < self.world.cores / 2:
            # It has a core to itself, or as good as; this is quicker to simulate.
            self.sleep(seconds)
        else:
            self.engine.do(iter([("cpu", seconds)]))

    def slowdown(self, *, of_step):
        """How many times slower the step, or else reading, is because of the world's cliff."""
        is_over = self.workers > self.world.cliff and of_step == self.world.cliff_slows_step
        return self.world.drop if is_over else 1.0

    def step(self):
        seconds = self.world.step * self.speed * self.slowdown(of_step=True)
        if self.gpu is not None:
            self.gpu.step(seconds, self.world.busy)
        elif self.world.step_on_cpu:
            self.work(seconds)
        else:
            self.sleep(seconds)

    def make(self, share=1.0, extra_cpu=0.0, gather=False, is_hit=False, as_bytes=False, threads=0):
        """A task that makes `share` of a batch, turning between the disk and the CPU.

        It returns its `Cost`. `threads` wait for the disk side by side, but share the GIL.
        """
        world = self.world
        began = self.now()
        batch_cpu, batch_read = self._batch_seconds(is_hit, as_bytes)
        if threads:
            batch_read /= min(threads, world.batch_size, world.channels, world.knee)
        size = share * self.speed * self.draw.uniform(0.9, 1.1) * (0.05 if gather else 1)
        size *= self.slowdown(of_step=False)
        turns = 3 if batch_read and (batch_read + batch_cpu) * share > 0.3 else 1
        # One turn's reading is split between the start and the end, or workers would keep in step.
        first_part = self.draw.random()
        cpu = 0.0
        waiting = 0.0
        if share == 1:
            self.made += 1
            if world.slow_every and self.made % world.slow_every == world.slow_every // 2:
                yield "sleep", world.slow_seconds
                waiting += world.slow_seconds
        for turn, part in enumerate([first_part, *[1] * (turns - 1), 1 - first_part]):
            if batch_read:
                asked = self.now()
                yield "disk", batch_read * size * self._disk_slowdown() * part / turns
                waiting += self.now() - asked
            if turn < turns:
                seconds = (batch_cpu * size * self._cpu_slowdown() + extra_cpu) / turns
                yield "cpu", seconds
                cpu += seconds
        return Cost(began, self.now() - began, cpu, waiting)

    def _batch_seconds(self, is_hit, as_bytes):
        """The CPU time and the disk time that the cache and `finish_on_device` leave."""
        world = self.world
        left = world.uncached if is_hit else 1.0
        if as_bytes:
            left -= world.tail
        return world.cpu * left, 0.0 if is_hit else world.read

    def _disk_slowdown(self):
        world = self.world
        readers = 1 + world.channels - self.engine.free_channels + len(self.engine.disk_queue)
        return max(1.0, readers / world.knee) ** world.thrashing

    def _cpu_slowdown(self):
        load = min(1.0, len(self.engine.running) / self.world.cores)
        return 1 + (self.world.crowded - 1) * load


class _Epoch:
    """One pass over a loader. It is part of the keys that its tasks wait for."""

    def __init__(self):
        # The cost of each batch that is made and not yet taken, by its index.
        self.costs = {}
        # The indices of batches in the order that they reached the pinning thread.
        self.to_pin = []


class Loader:
    """Simulates torch's loader: orders go round the workers, and batches come back in order.

    `make(order)` gives the task that makes a batch.
    """

    def __init__(self, host, config, make=None):
        self.host = host
        self.config = config
        # When the last worker had started.
        self.up_at = 0.0
        self._make = make or self._whole_batch
        self._started = False
        self._cached = set()
        # The readers that have paid for their first use.
        self._set_up = set()
        self._epoch = _Epoch()
        self._orders = iter(())
        self._asked = []
        self._taken = 0

    @property
    def engine(self):
        return self.host.engine

    @property
    def sent(self):
        """The share of a batch's bytes that a worker sends."""
        return 0.25 if self.config.finish_on_device else 1.0

    def begin(self, orders):
        host = self.host
        config = self.config
        self._epoch = _Epoch()
        self._orders = iter(orders)
        self._asked = []
        self._taken = 0
        host.workers = config.num_workers
        for number in range(config.num_workers):
            if not self._started:
                host.work(host.world.launch)
            self.engine.ready.append(self._worker(number, self._epoch, boots=not self._started))
        if config.num_workers and config.pin_memory:
            self.engine.ready.append(self._pinner(self._epoch))
        self._started = True
        for _ in range(config.num_workers * (config.prefetch_factor or 0)):
            self._ask()

    def is_ready(self):
        """Whether the next batch is pinned already, so that it could be copied ahead."""
        return self.config.pin_memory and (self._epoch, "made", self._taken) in self.engine.happened

    def take(self, seconds=math.inf):
        """The next order with its worker and cost; None after `seconds`."""
        if not self.config.num_workers:
            return self._make_here()
        index = self._taken
        if index == len(self._asked):
            raise StopIteration
        if not self.engine.run((self._epoch, "made", index), seconds):
            return None
        self.host.work(self.host.world.receive / (4 if self.config.pin_memory else 1))
        self._taken += 1
        self._ask()
        return self._asked[index], index % self.config.num_workers, self._epoch.costs.pop(index)

    def give_up(self):
        """Drops the batches in flight."""
        self.engine.end_all_tasks()
        del self._asked[self._taken :]

    def close(self):
        self.give_up()
        if self._started:
            self._started = False
            self.host.workers = 0
            self.host.sleep(self.host.world.stop * self.config.num_workers)

    def _make_here(self):
        host = self.host
        order = next(self._orders)
        cost = self.engine.do(self._first_use_and_make(0, order))
        host.cpu_seconds += cost.cpu
        host.work(host.world.copy * self.sent if self.config.pin_memory else 0.0)
        return order, 0, cost

    def _ask(self):
        for order in itertools.islice(self._orders, 1):
            self.engine.signal((self._epoch, "asked", len(self._asked)))
            self._asked.append(order)

    def _whole_batch(self, order):
        config = self.config
        send = self.host.world.send * self.sent if config.num_workers else 0.0
        is_kept = config.sample_cache or self.host.world.caches
        keys = set(getattr(order, "keys", [order])) if is_kept else set()
        is_hit = bool(keys) and keys <= self._cached
        if is_hit and self.host.world.caches:
            return (yield from self.host.make(_KEPT_SHARE, send))
        cost = yield from self.host.make(
            1.0, send, config.gather, is_hit, config.finish_on_device, config.threads
        )
        self._cached |= keys
        return cost

    def _first_use_and_make(self, number, order):
        if number not in self._set_up and self.host.world.first_use:
            self._set_up.add(number)
            yield "cpu", self.host.world.first_use
        return (yield from self._make(order))

    def _worker(self, number, epoch, boots):
        if boots:
            yield "cpu", self.host.world.boot
        for index in itertools.count(number, self.config.num_workers):
            yield "until", (epoch, "asked", index)
            if index == number and boots:
                self.up_at = max(self.up_at, self.host.now())
            epoch.costs[index] = yield from self._first_use_and_make(number, self._asked[index])
            if self.config.pin_memory:
                self.engine.signal((epoch, "sent", len(epoch.to_pin)))
                epoch.to_pin.append(index)
            else:
                self.engine.signal((epoch, "made", index))

    def _pinner(self, epoch):
        for count in itertools.count():
            yield "until", (epoch, "sent", count)
            yield "cpu", self.host.world.copy * self.sent + self.host.world.receive
            self.engine.signal((epoch, "made", epoch.to_pin[count]))


def _train(loader, orders):
    """Runs one epoch of a plain loop. Returns each batch's cost, and the seconds spent waiting."""
    host = loader.host
    config = loader.config
    costs = []
    waited = 0.0
    loader.begin(orders)
    for _ in orders:
        asked = host.now()
        is_copied_ahead = config.device_prefetch and loader.is_ready()
        _, _, cost = loader.take()
        costs.append(cost)
        waited += host.now() - asked
        if host.gpu is not None and not is_copied_ahead:
            host.gpu.move(config.pin_memory, loader.sent)
        host.step()
    return costs, waited


@cache
def simulate_epoch(world, config):
    """What a stopwatch would see in one epoch. "up" is the time to start and stop the workers."""
    host = Host(world)
    loader = Loader(host, config)
    costs, waited = _train(loader, range(world.batches))
    if host.gpu is not None:
        host.gpu.synchronize()
    busy_until = host.now()
    loader.close()
    overhead = loader.up_at + host.now() - busy_until
    return {"seconds": host.now(), "up": overhead, "costs": costs, "waited": waited}


def simulate_job(world, config):
    """The job's seconds, run epoch by epoch, for a config under which each depends on the last."""
    host = Host(world)
    loader = Loader(host, config)
    epochs = [range(world.batches)] * world.epochs
    if config.across_epochs:
        epochs = [list(itertools.chain(*epochs))]
    for orders in epochs:
        _train(loader, orders)
    if host.gpu is not None:
        host.gpu.synchronize()
    loader.close()
    return host.now()


def fits(world, config):
    return config.num_workers * world.worker_memory <= world.memory


def job_seconds(world, config):
    """The true time of the whole job, with no noise. Infinite if memory would run out."""
    if not fits(world, config):
        return math.inf
    if config.sample_cache or config.finish_on_device or config.across_epochs:
        return simulate_job(world, config)
    once = replace(config, persistent_workers=False)
    first = simulate_epoch(world, once)["seconds"]
    if config.num_workers and not config.persistent_workers:
        return first * world.epochs
    warm = simulate_epoch(replace(world, first_use=0.0), once)
    return first + (warm["seconds"] - warm["up"]) * (world.epochs - 1)


def grid(world):
    """The stock configs to compare with. Its counts are its own, so that a gap in the product's
    would show."""
    counts = {round(1.2**power) for power in range(31)} | {world.cores}
    counts |= {math.ceil(world.batches / rounds) for rounds in (1, 2, 3)}
    return [
        Config(num_workers=count, prefetch_factor=depth, pin_memory=pinned)
        for count in sorted({0} | counts)
        for depth in (2, 8)
        for pinned in ((False,) if world.busy is None else (False, True))
        if count <= world.batches and (depth == 2 or 0 < count <= 16)
    ]


@cache
def best_kept_seconds(world):
    """The job's time with the best stock loader that has persistent workers and pinning."""
    counts = (count for count in (2, 4, 8, 12, 16, 24, 32, 48) if count <= world.batches)
    kept = (Config(num_workers=n, persistent_workers=True, pin_memory=True) for n in counts)
    return min(job_seconds(world, config) for config in kept)


@cache
def best_stock_seconds(world):
    """The job's time with the best config on the grid. A lower bound spares most simulations."""

    def at_least(config):
        count = config.num_workers
        device = world.busy or 0.0
        making = (world.cpu + world.read) / max(1, count)
        pace = max(world.step, device, making, world.cpu / world.cores, world.read / world.channels)
        return world.epochs * (count * (world.launch + world.stop) + 0.97 * world.batches * pace)

    best = math.inf
    for config in sorted(grid(world), key=at_least):
        if at_least(config) < best:
            best = min(best, job_seconds(world, config))
    return best


def regret(world, config):
    """How many times the best stock setting's job time these settings take."""
    return job_seconds(world, config) / best_stock_seconds(world)


def _log_uniform(draw, low, high):
    """A draw that is uniform on a log scale."""
    return math.exp(draw.uniform(math.log(low), math.log(high)))


def random_world(seed):
    """A machine with no GPU, and batches of a fraction of a millisecond to several seconds."""
    draw = random.Random(seed)
    step = _log_uniform(draw, 0.003, 0.2)
    cores = draw.choice([2, 4, 8, 12, 16, 32, 64, 128])
    world = World(
        cores=cores,
        step=step,
        cpu=step * _log_uniform(draw, 0.05, 40),
        read=step * _log_uniform(draw, 0.02, 40) if draw.random() < 0.6 else 0.0,
        batches=round(_log_uniform(draw, 20, 500)),
        epochs=draw.choice([1, 3, 20]),
        channels=draw.choice([2, 4, 8, 16, 1000]),
        step_on_cpu=draw.random() < 0.3,
        send=_log_uniform(draw, 0.0002, 0.004),
        receive=_log_uniform(draw, 0.0002, 0.002),
        launch=_log_uniform(draw, 0.005, 0.04),
    )
    if draw.random() < 0.25:
        world = replace(world, boot=_log_uniform(draw, 1, 4), worker_memory=300 * MIB)
    if draw.random() < 0.25:
        world = replace(world, memory=round(world.worker_memory * _log_uniform(draw, 3, 40)))
    return world


def random_gpu_world(seed, heaviest=5.0):
    """A GPU, many cores, and batches of 50 ms up to `heaviest` seconds."""
    draw = random.Random(-1 - seed)
    making = _log_uniform(draw, 0.05, heaviest)
    waiting = draw.choice([0, 0, 0.1, 0.5, 0.85])
    busy = _log_uniform(draw, 0.002, 0.15)
    size = round(making * _log_uniform(draw, 5, 80) * MIB)
    size = min(size, 160 * MIB)
    world = World(
        cores=draw.choice([8, 12, 16, 16, 32, 64]),
        cpu=making * (1 - waiting),
        read=making * waiting,
        step=_log_uniform(draw, 0.003, 0.025),
        busy=busy,
        batches=round(_log_uniform(draw, 30, 400)),
        epochs=draw.choice([1, 3, 20]),
        channels=draw.choice([4, 16, 1000, 1000]),
        batch_size=draw.choice([32, 64, 128, 256]),
        batch_bytes=size,
        send=0.0005 + size / _log_uniform(draw, 1e9, 4e9),
        copy=size / 7e9,
        copy_pinned=size / 5e10,
        launch=_log_uniform(draw, 0.01, 0.03),
        stop=_log_uniform(draw, 0.002, 0.01),
        first_use=draw.choice([0, 0, 0.05, 0.3]),
        crowded=draw.uniform(1.0, 1.4),
    )
    if draw.random() < 0.15:
        world = replace(world, boot=_log_uniform(draw, 1, 3), worker_memory=300 * MIB)
    return world


def _wants_many_workers(draw):
    """A machine, and the count that would be best there if it behaved as predicted."""
    cores = draw.choice([8, 12, 16, 32, 64])
    step = _log_uniform(draw, 0.005, 0.04)
    wanted = round(_log_uniform(draw, 6, cores))
    batches = round(_log_uniform(draw, 150, 500))
    epochs = draw.choice([1, 3, 20])
    return World(cores, step * wanted, 0.0, step, batches, epochs, launch=0.01), wanted


def cliff_world(seed):
    """A machine that slows severalfold past some count of workers."""
    draw = random.Random(f"cliff {seed}")
    world, wanted = _wants_many_workers(draw)
    waiting = draw.choice([0, 0, 0.5, 0.85])
    return replace(
        world,
        cpu=world.cpu * (1 - waiting),
        read=world.cpu * waiting,
        cliff=max(2, round(wanted * draw.uniform(0.3, 0.95))),
        drop=_log_uniform(draw, 2, 6),
        cliff_slows_step=draw.random() < 0.5,
    )


def thrashing_world(seed):
    """A machine whose storage gets less done as readers are added."""
    draw = random.Random(f"thrashing {seed}")
    world, wanted = _wants_many_workers(draw)
    waiting = draw.uniform(0.6, 0.95)
    return replace(
        world,
        cpu=world.cpu * (1 - waiting),
        read=world.cpu * waiting,
        knee=max(2, wanted * draw.uniform(0.15, 0.7)),
        thrashing=draw.uniform(1.3, 2.2),
    )


def _measured(size, **figures):
    copies = {"copy": 2e-5 + size / 7.3e9, "copy_pinned": 1e-5 + size / 5.5e10}
    usual = {"read": 0.0, "send": 0.0005 + size / 2e9, "receive": 0.0008, "crowded": 1.15}
    return World(16, batch_bytes=size, launch=0.02, stop=0.008, **copies, **usual | figures)


_PHOTOS = {"cpu": 0.88, "batches": 100, "batch_size": 128, "first_use": 0.05}
# Jobs timed on an H200 with 16 cores. The tests hold each to the best stock time seen there.
MEASURED_JOBS = {
    "small": _measured(1_600_000, cpu=0.15, step=0.0038, busy=0.0007, batches=8, epochs=5),
    "table": _measured(
        135_000, cpu=0.004, step=0.0022, busy=0.00016, batches=500, epochs=2, batch_size=512,
        plain=True,
    ),
    "tiles": _measured(
        3_100_000, cpu=0.065, step=0.0135, busy=0.003, batches=196, epochs=2, batch_size=256
    ),
    "photos-18": _measured(77_000_000, step=0.012, busy=0.0235, **_PHOTOS),
    "photos-50": _measured(77_000_000, step=0.025, busy=0.0555, **_PHOTOS),
    "remote": _measured(
        38_500_000, cpu=0.4, read=1.9, step=0.012, busy=0.013, batches=125, batch_size=64
    ),
}  # fmt: skip
# The same over many epochs. The shares are from the benchmark's own jobs, on one core.
_CROPS = {"uncached": 0.55, "tail": 0.2, "epochs": 10}
LONG_JOBS = {
    "small": replace(MEASURED_JOBS["small"], uncached=0.12, tail=0.03, epochs=20),
    "photos": replace(MEASURED_JOBS["photos-18"], batches=50, **_CROPS),
    "remote": replace(MEASURED_JOBS["remote"], batches=50, **_CROPS),
}
