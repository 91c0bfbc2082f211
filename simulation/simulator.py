"""A discrete-event model of workers, their queues, the step and a GPU. It shares no formula with
the product: times come out of events on contended cores and a disk with a few channels."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, replace
from functools import cache

from loadtune.records.config import Config
from loadtune.system.stopwatch import Cost
from simulation.fake_gpu import FakeGpu
from tests.outside import Outside

NOISE = 0.05
MIB = 2**20


@dataclass(frozen=True)
class World:
    """Seconds are per batch."""

    cores: int
    cpu: float
    read: float
    # On a GPU, the host's time to launch the step. `busy` is then the device's.
    step: float
    batches: int = 300
    epochs: int = 1
    channels: int = 1000
    step_on_cpu: bool = False
    send: float = 0.0005
    receive: float = 0.0005
    launch: float = 0.015
    boot: float = 0.005
    memory: int = 2**40
    worker_memory: int = 100 * MIB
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


class Engine:
    """Runs generators that yield ("sleep" | "cpu" | "disk", seconds) or ("until", key)."""

    def __init__(self, cores, channels):
        self.now = self.service = 0.0
        self.cores, self.free_channels = cores, channels
        self.timers, self.running, self.disk_queue = [], [], deque()
        self.happened, self.waiters, self.ready = set(), {}, deque()
        self.order = itertools.count()

    def signal(self, key):
        self.happened.add(key)
        self.ready.extend(self.waiters.pop(key, ()))

    def do(self, task):
        """Runs everything until `task` has ended, and returns what it returned."""
        done, answer = object(), []

        def whole():
            answer.append((yield from task))
            self.signal(done)

        self.ready.append(whole())
        self.run(done)
        return answer[0]

    def run(self, until, seconds=math.inf):
        """Whether `until` was signalled in time."""
        limit = self.now + seconds
        while True:
            while self.ready:
                self._advance(self.ready.popleft())
            if until in self.happened:
                return True
            # Every running task gets an equal share of the cores.
            rate = min(1.0, self.cores / max(1, len(self.running)))
            by_cpu = (self.running[0][0] - self.service) / rate if self.running else math.inf
            by_timer = self.timers[0][0] - self.now if self.timers else math.inf
            passed = min(by_cpu, by_timer, limit - self.now)
            assert passed < math.inf, "nothing is left that could end the wait"
            self.now, self.service = self.now + passed, self.service + passed * rate
            if passed == by_cpu:
                self.ready.append(heapq.heappop(self.running)[2])
            elif passed == by_timer:
                _, _, task, held_disk = heapq.heappop(self.timers)
                self.ready.append(task)
                self.free_channels += held_disk
                self._serve_disk()
            else:
                return False

    def end_all_tasks(self):
        self.free_channels += sum(timer[3] for timer in self.timers)
        for tasks in (self.timers, self.running, self.disk_queue, self.waiters, self.ready):
            tasks.clear()

    def _serve_disk(self):
        while self.free_channels and self.disk_queue:
            seconds, task = self.disk_queue.popleft()
            self.free_channels -= 1
            heapq.heappush(self.timers, (self.now + seconds, next(self.order), task, True))

    def _advance(self, task):
        kind, value = next(task, (None, None))
        if kind == "cpu":
            heapq.heappush(self.running, (self.service + value, next(self.order), task))
        elif kind == "sleep":
            heapq.heappush(self.timers, (self.now + value, next(self.order), task, False))
        elif kind == "disk":
            self.disk_queue.append((value, task))
            self._serve_disk()
        elif kind == "until" and value in self.happened:
            self.ready.append(task)
        elif kind == "until":
            self.waiters.setdefault(value, []).append(task)


class Host(Outside):
    """The training process on a world's machine, and a `Clock` for `running_on`.

    Its speed drifts by `noise` at each `drift()`.
    """

    def __init__(self, world, seed=1, noise=0.0):
        self.world, self.draw, self.noise = world, random.Random(seed), noise
        self.engine = Engine(world.cores, world.channels)
        self.cpu_seconds, self.speed, self.made, self.workers = 0.0, 1.0, 0, 0
        self.queued_seconds = 0.0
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
        self.cpu_seconds += seconds
        if len(self.engine.running) < self.world.cores / 2:
            # It has a core to itself, or as good as; this is quicker to simulate.
            self.sleep(seconds)
        else:
            self.engine.do(iter([("cpu", seconds)]))

    def slowdown(self, *, of_step):
        is_over = self.workers > self.world.cliff and of_step == self.world.cliff_slows_step
        return self.world.drop if is_over else 1.0

    def step(self):
        seconds = self.world.step * self.speed * self.slowdown(of_step=True)
        if self.gpu is not None:
            self.gpu.step(seconds, self.world.busy)
        else:
            (self.work if self.world.step_on_cpu else self.sleep)(seconds)

    def make(self, share=1.0, extra_cpu=0.0, gather=False, is_hit=False, as_bytes=False):
        """A task that reads `share` of a batch, turning between the disk and the CPU."""
        world, engine, began = self.world, self.engine, self.now()
        if is_hit or as_bytes:
            left = (world.uncached if is_hit else 1.0) - world.tail * as_bytes
            world = replace(world, cpu=world.cpu * left, read=world.read * (not is_hit))
        size = share * self.speed * self.draw.uniform(0.9, 1.1) * (0.05 if gather else 1)
        size *= self.slowdown(of_step=False)
        turns = 3 if world.read and (world.read + world.cpu) * share > 0.3 else 1
        before, cpu, waiting = self.draw.random(), 0.0, 0.0
        self.made += share == 1
        if (
            share == 1
            and world.slow_every
            and self.made % world.slow_every == world.slow_every // 2
        ):
            yield "sleep", world.slow_seconds
            waiting += world.slow_seconds
        for turn, part in enumerate([before, *[1] * (turns - 1), 1 - before]):
            if world.read:
                asked = self.now()
                readers = 1 + world.channels - engine.free_channels + len(engine.disk_queue)
                seeking = max(1.0, readers / world.knee) ** world.thrashing
                yield "disk", world.read * size * seeking * part / turns
                waiting += self.now() - asked
            if turn < turns:
                load = min(1.0, len(engine.running) / world.cores)
                seconds = (world.cpu * size * (1 + (world.crowded - 1) * load) + extra_cpu) / turns
                yield "cpu", seconds
                cpu += seconds
        return Cost(began, self.now() - began, cpu, waiting)


class Loader:
    """torch's loader: orders go round the workers, and come back in order."""

    def __init__(self, host, config, make=None):
        self.host, self.config, self.engine = host, config, host.engine
        self.sent, self._cached = 0.25 if config.finish_on_device else 1.0, set()
        self._make = make or self._whole_batch
        self._started, self.up_at, self._epoch = False, 0.0, None
        self._set_up = set()

    def _whole_batch(self, order):
        config, send = self.config, self.host.world.send * self.sent * bool(self.config.num_workers)
        keys = set(getattr(order, "keys", [order]) if config.sample_cache else ())
        is_hit = bool(keys) and keys <= self._cached
        cost = yield from self.host.make(1.0, send, config.gather, is_hit, config.finish_on_device)
        self._cached |= keys
        return cost

    def begin(self, orders):
        host, config = self.host, self.config
        self._orders, self._asked, self._made, self._taken = iter(orders), [], {}, 0
        self._epoch = epoch = object()
        host.workers = config.num_workers
        for number in range(config.num_workers):
            if not self._started:
                host.work(host.world.launch)
            self.engine.ready.append(self._worker(number, epoch, boots=not self._started))
        if config.num_workers and config.pin_memory:
            self._to_pin = deque()
            self.engine.ready.append(self._pinner(epoch))
        self._started = True
        for _ in range(config.num_workers * (config.prefetch_factor or 0)):
            self._ask()

    def is_ready(self):
        return self.config.pin_memory and (self._epoch, "made", self._taken) in self.engine.happened

    def take(self, seconds=math.inf):
        """The next order with its worker and cost; None after `seconds`."""
        host, world, place = self.host, self.host.world, self._taken
        if not self.config.num_workers:
            order = next(self._orders)
            cost = self.engine.do(self._first_use_and_make(0, order))
            host.cpu_seconds += cost.cpu
            host.work(world.copy * self.sent * self.config.pin_memory)
            return order, 0, cost
        if place == len(self._asked):
            raise StopIteration
        if not self.engine.run((self._epoch, "made", place), seconds):
            return None
        host.work(world.receive / (4 if self.config.pin_memory else 1))
        self._taken += 1
        self._ask()
        return self._asked[place], place % self.config.num_workers, self._made.pop(place)

    def give_up(self):
        self.engine.end_all_tasks()
        if self.config.num_workers and self._started:
            del self._asked[self._taken :]

    def close(self):
        self.give_up()
        if self._started:
            self._started, self.host.workers = False, 0
            self.host.sleep(self.host.world.stop * self.config.num_workers)

    def _ask(self):
        for order in itertools.islice(self._orders, 1):
            self.engine.signal((self._epoch, "asked", len(self._asked)))
            self._asked.append(order)

    def _first_use_and_make(self, number, order):
        if number not in self._set_up and self.host.world.first_use:
            self._set_up.add(number)
            yield "cpu", self.host.world.first_use
        return (yield from self._make(order))

    def _worker(self, number, epoch, boots):
        if boots:
            yield "cpu", self.host.world.boot
        for place in itertools.count(number, self.config.num_workers):
            yield "until", (epoch, "asked", place)
            if place == number and boots:
                self.up_at = max(self.up_at, self.host.now())
            self._made[place] = yield from self._first_use_and_make(number, self._asked[place])
            if self.config.pin_memory:
                self.engine.signal((epoch, "sent", len(self._to_pin)))
                self._to_pin.append(place)
            else:
                self.engine.signal((epoch, "made", place))

    def _pinner(self, epoch):
        for count in itertools.count():
            yield "until", (epoch, "sent", count)
            yield "cpu", self.host.world.copy * self.sent + self.host.world.receive
            self.engine.signal((epoch, "made", self._to_pin[count]))


@cache
def simulate_epoch(world, config):
    """What a stopwatch would see in one epoch of a plain training loop."""
    host, costs, waited = Host(world), [], 0.0
    loader, gpu = Loader(host, config), host.gpu
    loader.begin(range(world.batches))
    for _ in range(world.batches):
        asked, hidden = host.now(), config.device_prefetch and loader.is_ready()
        costs.append(loader.take()[2])
        waited += host.now() - asked
        if gpu is not None and not hidden:
            gpu.move(config.pin_memory)
        host.step()
    if gpu is not None:
        gpu.synchronize()
    busy_until = host.now()
    loader.close()
    overhead = loader.up_at + host.now() - busy_until
    return {"seconds": host.now(), "up": overhead, "costs": costs, "waited": waited}


def simulate_job(world, config):
    """Epoch by epoch, for settings under which one epoch depends on the last."""
    host, epochs = Host(world), [range(world.batches)] * world.epochs
    loader = Loader(host, config)
    for orders in [list(itertools.chain(*epochs))] if config.across_epochs else epochs:
        loader.begin(orders)
        for _ in orders:
            hidden = config.device_prefetch and loader.is_ready()
            loader.take()
            if host.gpu is not None and not hidden:
                host.gpu.move(config.pin_memory, loader.sent)
            host.step()
    if host.gpu is not None:
        host.gpu.synchronize()
    loader.close()
    return host.now()


def fits(world, config):
    return config.num_workers * world.worker_memory <= world.memory


def job_seconds(world, config):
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
    """Its own ladder of counts, so that a gap in the product's would show."""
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
    """The best stock loader with persistent workers, pinned."""
    counts = (count for count in (2, 4, 8, 12, 16, 24, 32, 48) if count <= world.batches)
    kept = (Config(num_workers=n, persistent_workers=True, pin_memory=True) for n in counts)
    return min(job_seconds(world, config) for config in kept)


@cache
def best_stock_seconds(world):
    def at_least(config):
        count, device = config.num_workers, world.busy or 0.0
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


def _between(draw, low, high):
    return math.exp(draw.uniform(math.log(low), math.log(high)))


def random_world(seed):
    """Batches of a fraction of a millisecond to several seconds; no GPU."""
    draw = random.Random(seed)
    step, cores = _between(draw, 0.003, 0.2), draw.choice([2, 4, 8, 12, 16, 32, 64, 128])
    world = World(
        cores=cores,
        step=step,
        cpu=step * _between(draw, 0.05, 40),
        read=step * _between(draw, 0.02, 40) if draw.random() < 0.6 else 0.0,
        batches=round(_between(draw, 20, 500)),
        epochs=draw.choice([1, 3, 20]),
        channels=draw.choice([2, 4, 8, 16, 1000]),
        step_on_cpu=draw.random() < 0.3,
        send=_between(draw, 0.0002, 0.004),
        receive=_between(draw, 0.0002, 0.002),
        launch=_between(draw, 0.005, 0.04),
    )
    if draw.random() < 0.25:
        world = replace(world, boot=_between(draw, 1, 4), worker_memory=300 * MIB)
    if draw.random() < 0.25:
        world = replace(world, memory=round(world.worker_memory * _between(draw, 3, 40)))
    return world


def random_gpu_world(seed, heaviest=5.0):
    """A GPU, many cores, and batches of 50 ms up to `heaviest` seconds."""
    draw = random.Random(-1 - seed)
    making, waiting = _between(draw, 0.05, heaviest), draw.choice([0, 0, 0.1, 0.5, 0.85])
    busy, size = _between(draw, 0.002, 0.15), round(making * _between(draw, 5, 80) * MIB)
    size = min(size, 160 * MIB)
    world = World(
        cores=draw.choice([8, 12, 16, 16, 32, 64]),
        cpu=making * (1 - waiting),
        read=making * waiting,
        step=_between(draw, 0.003, 0.025),
        busy=busy,
        batches=round(_between(draw, 30, 400)),
        epochs=draw.choice([1, 3, 20]),
        channels=draw.choice([4, 16, 1000, 1000]),
        batch_size=draw.choice([32, 64, 128, 256]),
        batch_bytes=size,
        send=0.0005 + size / _between(draw, 1e9, 4e9),
        copy=size / 7e9,
        copy_pinned=size / 5e10,
        launch=_between(draw, 0.01, 0.03),
        stop=_between(draw, 0.002, 0.01),
        first_use=draw.choice([0, 0, 0.05, 0.3]),
        crowded=draw.uniform(1.0, 1.4),
    )
    if draw.random() < 0.15:
        world = replace(world, boot=_between(draw, 1, 3), worker_memory=300 * MIB)
    return world


def _wants_many_workers(draw):
    """A machine, and the count that would be best there if it behaved as predicted."""
    cores = draw.choice([8, 12, 16, 32, 64])
    step, wanted = _between(draw, 0.005, 0.04), round(_between(draw, 6, cores))
    batches, epochs = round(_between(draw, 150, 500)), draw.choice([1, 3, 20])
    return World(cores, step * wanted, 0.0, step, batches, epochs, launch=0.01), wanted


def cliff_world(seed):
    draw = random.Random(f"cliff {seed}")
    world, wanted = _wants_many_workers(draw)
    waiting = draw.choice([0, 0, 0.5, 0.85])
    return replace(
        world,
        cpu=world.cpu * (1 - waiting),
        read=world.cpu * waiting,
        cliff=max(2, round(wanted * draw.uniform(0.3, 0.95))),
        drop=_between(draw, 2, 6),
        cliff_slows_step=draw.random() < 0.5,
    )


def thrashing_world(seed):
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
