"""Two CUDA devices that exist only as timelines, behind torch's own names.

As on real ones, a step returns once it is queued, and the host waits only at a sync, a blocking
copy or a full launch queue. Where CUDA's behaviour is undefined, this takes the worst case.
`fake_tensors.py` has the devices' memory, and `fake_graphs.py` their CUDA graphs.
"""

import contextlib
import threading
import time
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pynvml
import torch

from simulation.fake_graphs import GraphCapture, GraphCompiler
from simulation.fake_tensors import Memory
from tests.outside import Outside

GIB = 2**30
_DEVICES = 2
_TOTAL_BYTES = 16 * GIB
_CYCLES_PER_SECOND = 1.7e9
_QUEUED_STEPS = 2
# As in torch's CUDAStream.h.
POOLED_STREAMS = 32


class Stream:
    """A CUDA stream, whose queued work ends at `free_at`."""

    def __init__(self, gpu, index):
        self.gpu = gpu
        self.device = torch.device("cuda", index)
        self.free_at = 0.0

    def run(self, seconds):
        self.free_at = max(self.free_at, self.gpu.now()) + seconds

    def is_capturing(self):
        return False

    def record_event(self):
        event = Event(self.gpu)
        event.record(self)
        return event

    def wait_event(self, event):
        self.free_at = max(self.free_at, event.at)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Event:
    """A CUDA event, which happens `at` the time that its stream reaches it."""

    def __init__(self, gpu):
        self.gpu = gpu

    def record(self, stream):
        self.at = max(stream.free_at, self.gpu.now())

    def query(self):
        return self.gpu.now() >= self.at

    def synchronize(self):
        self.gpu.wait_until(self.at)

    def elapsed_time(self, other):
        if not (self.query() and other.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (other.at - self.at)


class _ThreadState(threading.local):
    """What CUDA keeps for each thread: the selected device, and the current stream of each."""

    def __init__(self):
        self.index = 0
        self.streams = {}


class _Driver:
    """Keeps track of the contexts that are open, and of what each thread has selected."""

    def __init__(self):
        # After the first call, a forked child cannot use CUDA.
        self.was_called = False
        self.contexts = set()
        self.thread = _ThreadState()

    def is_available(self):
        self.was_called = True
        return True

    def index_of(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.thread.index if index is None else index

    def open_context(self, device=None):
        self.was_called = True
        self.contexts.add(self.index_of(device))

    def set_device(self, device):
        self.thread.index = self.index_of(device)
        self.open_context()

    def set_stream(self, stream):
        self.set_device(stream.device)
        self.thread.streams[stream.device.index] = stream

    def exchange_device(self, index):
        previous = self.thread.index
        self.set_device(index)
        return previous

    def go_back_to_device(self, index):
        """Selects a device. Unlike the other ways to, it opens no context."""
        self.thread.index = index


class _StreamPools:
    """Each device's default stream, and the pool that its other streams are taken from."""

    def __init__(self, gpu):
        self._gpu = gpu
        self._pools = defaultdict(deque)
        self.defaults = [Stream(gpu, index) for index in range(_DEVICES)]
        # The first device's default stream, and every pooled one.
        self.in_use = [self.defaults[0]]

    def take(self, index):
        """A new stream; or once the pool is full, the oldest again."""
        pool = self._pools[index]
        if len(pool) < POOLED_STREAMS:
            pool.append(Stream(self._gpu, index))
            self.in_use.append(pool[-1])
        else:
            pool.rotate(-1)
        return pool[-1]


class FakeGpu(Outside):
    """The devices. `copy` and `copy_pinned` are the seconds that moving one batch takes.

    Time is read from `now()`. `work(seconds)` uses the host's CPU, and `sleep(seconds)` does not.
    """

    def __init__(self, copy=0.0, copy_pinned=0.0, now=None, work=None, sleep=None):
        self.copy = copy
        self.copy_pinned = copy_pinned
        self.now = now or time.perf_counter
        self.sleep = sleep or time.sleep
        self.work = work or self.sleep
        # The stream of each copy to a device, and when it ends.
        self.copies = []
        self.memory = Memory(self)
        self._driver = _Driver()
        self._streams = _StreamPools(self)
        # When each of the last steps ends.
        self._steps = deque(maxlen=_QUEUED_STEPS)
        self._capture = GraphCapture()
        self._compiler = GraphCompiler()

    @property
    def has_driver(self):
        return self._driver.was_called

    @property
    def contexts(self):
        return self._driver.contexts

    @property
    def selected(self):
        return torch.device("cuda", self._driver.thread.index)

    @property
    def streams(self):
        return self._streams.in_use

    @property
    def main(self):
        return self._streams.defaults[0]

    @property
    def current(self):
        return self.current_stream()

    def index_of(self, device):
        return self._driver.index_of(device)

    def open_context(self, device=None):
        self._driver.open_context(device)

    def current_stream(self, device=None):
        index = self.index_of(device)
        return self._driver.thread.streams.get(index, self._streams.defaults[index])

    def new_stream(self, device=None):
        self.open_context(device)
        return self._streams.take(self.index_of(device))

    def allocate_pinned(self):
        self.open_context()
        self._capture.note_pinned_allocation()

    def wait_until(self, moment):
        while (left := moment - self.now()) > 0:
            self.sleep(left + 1e-9)
        self.memory.finish_copies(moment)

    def synchronize(self, device=None):
        self.wait_until(max(self.now(), *(stream.free_at for stream in self.streams)))

    def step(self, host, busy):
        """Runs a step. The host takes `host` seconds to launch kernels that take `busy` in all."""
        if len(self._steps) == _QUEUED_STEPS:
            self.wait_until(self._steps[0])
        stream = self.current_stream()
        stream.run(busy)
        self.work(host)
        self._steps.append(stream.record_event().at)

    def move(self, is_queued, share=1.0, device=None):
        """Takes the time of one copy to the device."""
        stream = self.current_stream(device)
        if is_queued:
            stream.run(self.copy_pinned * share)
        else:
            self.wait_until(stream.free_at)
            self.work(self.copy * share)

    @contextlib.contextmanager
    def installed(self):
        """Replaces torch's CUDA functions with these devices'."""

        def no_driver():
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

        memory = self.memory
        driver = self._driver
        properties = SimpleNamespace(uuid="ab-12", name="Fake GPU", total_memory=_TOTAL_BYTES)
        properties.multi_processor_count = 100
        libcuda = SimpleNamespace(cuThreadExchangeStreamCaptureMode=self._capture.exchange_mode)
        fakes = {
            "torch": {"compile": self._compiler.compile, **memory.factories()},
            "torch.Tensor": memory.tensor_attributes(),
            "torch._C": {"_host_emptyCache": memory.empty_host_cache},
            "torch.autograd": {
                "backward": partial(self._compiler.backward, torch.autograd.backward)
            },
            "pynvml": {"nvmlInit": no_driver},
            # Not `ctypes.CDLL`: its answer is cached, and would outlast this block.
            "loadtune.system.accelerator.capture": {"cuda_driver": lambda: libcuda},
            "torch.accelerator": {
                "is_available": driver.is_available,
                "current_accelerator": lambda **_: torch.device("cuda"),
                "current_device_index": lambda: driver.thread.index,
                "set_device_index": driver.set_device,
                "current_stream": self.current_stream,
                "synchronize": self.synchronize,
                "empty_host_cache": memory.empty_host_cache,
            },
            # torch's own `stream` and `device` are left in place, since they call only these.
            "torch.cuda": {
                "Event": lambda enable_timing=False: Event(self),
                "Stream": self.new_stream,
                "CUDAGraph": object,
                "graph": self._capture.capturing,
                "is_current_stream_capturing": lambda: False,
                "current_stream": self.current_stream,
                "set_stream": driver.set_stream,
                "_exchange_device": driver.exchange_device,
                "_maybe_exchange_device": driver.go_back_to_device,
                "is_available": driver.is_available,
                "is_initialized": lambda: bool(self.contexts),
                "current_device": lambda: driver.thread.index,
                "set_device": driver.set_device,
                "device_count": lambda: _DEVICES,
                "get_device_properties": lambda device: properties,
                "synchronize": self.synchronize,
                "memory_allocated": memory.allocated_bytes,
                "memory_reserved": memory.reserved_bytes,
                "mem_get_info": lambda device=None: (memory.free_bytes(device), _TOTAL_BYTES),
                "host_memory_stats": memory.host_stats,
                "empty_cache": memory.empty_cache,
                "get_rng_state_all": list,
                "manual_seed_all": lambda seed: None,
                "_sleep": lambda cycles: self.current_stream().run(cycles / _CYCLES_PER_SECOND),
            },
        }
        with contextlib.ExitStack() as stack:
            for owner, names in fakes.items():
                stack.enter_context(mock.patch.multiple(owner, create=True, **names))
            yield self
