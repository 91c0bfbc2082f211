"""Two CUDA devices that exist only as timelines, behind torch's own names.

As on real ones, a step returns once it is queued, and the host waits only at a sync, a blocking
copy or a full launch queue. Where CUDA's behaviour is undefined, this takes the worst case.
`fake_tensors.py` has the devices' memory.
"""

import contextlib
import threading
import time
import weakref
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pynvml
import torch

from simulation.fake_tensors import Memory
from tests.outside import Outside

GIB = 2**30
_CYCLES_PER_SECOND = 1.7e9
_QUEUED_STEPS = 2
# As in torch's CUDAStream.h.
POOLED_STREAMS = 32
_GLOBAL_CAPTURE = 0


class Stream:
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
    """What CUDA keeps for each thread."""

    def __init__(self):
        self.index = 0
        self.streams = {}
        self.capture_mode = _GLOBAL_CAPTURE


class FakeGpu(Outside):
    """`work(seconds)` uses the host's CPU, and `sleep(seconds)` does not."""

    def __init__(self, copy=0.0, copy_pinned=0.0, now=None, work=None, sleep=None):
        self.copy, self.copy_pinned = copy, copy_pinned
        self.now, self.sleep = now or time.perf_counter, sleep or time.sleep
        self.work = work or self.sleep
        self._default_streams = [Stream(self, index) for index in range(2)]
        self.main = self._default_streams[0]
        self.streams, self.copies = [self.main], []
        self.memory = Memory(self)
        # Whether the driver has been called, after which a forked child cannot use it.
        self.has_driver = False
        self.contexts = set()
        self._pools = defaultdict(deque)
        self._thread = _ThreadState()
        self._steps = deque(maxlen=_QUEUED_STEPS)
        self._capturing_thread, self._is_capture_spoilt = None, False
        self._graphs = _Graphs()

    @property
    def selected(self):
        return torch.device("cuda", self._thread.index)

    @property
    def current(self):
        return self.current_stream()

    def index_of(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self._thread.index if index is None else index

    def open_context(self, device=None):
        self.has_driver = True
        self.contexts.add(self.index_of(device))

    def current_stream(self, device=None):
        index = self.index_of(device)
        return self._thread.streams.get(index, self._default_streams[index])

    def wait_until(self, moment):
        while (left := moment - self.now()) > 0:
            self.sleep(left + 1e-9)
        self.memory.finish_copies(moment)

    def step(self, host, busy):
        """The host takes `host` seconds to launch kernels that run for `busy` seconds in all."""
        if len(self._steps) == _QUEUED_STEPS:
            self.wait_until(self._steps[0])
        self.current.run(busy)
        self.work(host)
        self._steps.append(self.current.record_event().at)

    def move(self, is_queued, share=1.0, device=None):
        """Takes the time of one copy to the device."""
        stream = self.current_stream(device)
        if is_queued:
            stream.run(self.copy_pinned * share)
        else:
            self.wait_until(stream.free_at)
            self.work(self.copy * share)

    def synchronize(self, device=None):
        self.wait_until(max(self.now(), *(stream.free_at for stream in self.streams)))

    def new_stream(self, device=None):
        self.open_context(device)
        pool = self._pools[self.index_of(device)]
        if len(pool) < POOLED_STREAMS:
            self.streams.append(Stream(self, self.index_of(device)))
            pool.append(self.streams[-1])
        else:
            pool.rotate(-1)
        return pool[-1]

    def allocate_pinned(self):
        self.open_context()
        is_elsewhere = self._capturing_thread not in (None, threading.current_thread())
        if is_elsewhere and self._thread.capture_mode == _GLOBAL_CAPTURE:
            self._is_capture_spoilt = True

    def _set_device(self, device):
        self._thread.index = self.index_of(device)
        self.open_context()

    def _set_stream(self, stream):
        self._set_device(stream.device)
        self._thread.streams[stream.device.index] = stream

    def _exchange_device(self, index):
        previous = self._thread.index
        self._set_device(index)
        return previous

    def _go_back_to_device(self, index):
        """Unlike the other ways to select one, this opens no context."""
        self._thread.index = index

    def _is_available(self):
        self.has_driver = True
        return True

    def _exchange_capture_mode(self, pointer):
        mode = pointer.contents
        mode.value, self._thread.capture_mode = self._thread.capture_mode, mode.value
        return 0

    @contextlib.contextmanager
    def _capture(self, graph):
        self._capturing_thread, self._is_capture_spoilt = threading.current_thread(), False
        try:
            yield
        finally:
            self._capturing_thread = None
        if self._is_capture_spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")

    def _backward(self, backward, tensors, *arguments, **keywords):
        """On an accelerator, autograd runs on threads of its own."""
        first = tensors if isinstance(tensors, torch.Tensor) else tensors[0]
        if not first.is_cuda:
            return backward(tensors, *arguments, **keywords)

        def run():
            with torch._C.DisableTorchFunctionSubclass():
                backward(tensors, *arguments, **keywords)

        with self._graphs.backward(), ThreadPoolExecutor(1, "autograd") as thread:
            return thread.submit(run).result()

    @contextlib.contextmanager
    def installed(self):
        def no_driver():
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

        memory, backward = self.memory, torch.autograd.backward
        properties = SimpleNamespace(uuid="ab-12", name="Fake GPU", total_memory=16 * GIB)
        properties.multi_processor_count = 100
        driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=self._exchange_capture_mode)
        fakes = {
            "torch": {"compile": self._graphs.compile, **memory.factories()},
            "torch.Tensor": memory.tensor_attributes(),
            "torch._C": {"_host_emptyCache": memory.empty_host_cache},
            "torch.autograd": {"backward": lambda *a, **k: self._backward(backward, *a, **k)},
            "pynvml": {"nvmlInit": no_driver},
            "loadtune.system.accelerator.capture": {"cuda_driver": lambda: driver},
            "torch.accelerator": {
                "is_available": self._is_available,
                "current_accelerator": lambda **_: torch.device("cuda"),
                "current_device_index": lambda: self._thread.index,
                "set_device_index": self._set_device,
                "current_stream": self.current_stream,
                "synchronize": self.synchronize,
                "empty_host_cache": memory.empty_host_cache,
            },
            # torch's own `stream` and `device` are left in place, since they call only these.
            "torch.cuda": {
                "Event": lambda enable_timing=False: Event(self),
                "Stream": self.new_stream,
                "CUDAGraph": object,
                "graph": self._capture,
                "is_current_stream_capturing": lambda: False,
                "current_stream": self.current_stream,
                "set_stream": self._set_stream,
                "_exchange_device": self._exchange_device,
                "_maybe_exchange_device": self._go_back_to_device,
                "is_available": self._is_available,
                "is_initialized": lambda: bool(self.contexts),
                "current_device": lambda: self._thread.index,
                "set_device": self._set_device,
                "device_count": lambda: 2,
                "get_device_properties": lambda device: properties,
                "synchronize": self.synchronize,
                "memory_allocated": memory.allocated_bytes,
                "memory_reserved": memory.reserved_bytes,
                "mem_get_info": lambda device=None: (memory.free_bytes(device), 16 * GIB),
                "host_memory_stats": memory.host_stats,
                "empty_cache": memory.empty_cache,
                "get_rng_state_all": list,
                "manual_seed_all": lambda seed: None,
                "_sleep": lambda cycles: self.current.run(cycles / _CYCLES_PER_SECOND),
            },
        }
        with contextlib.ExitStack() as stack:
            for owner, names in fakes.items():
                stack.enter_context(mock.patch.multiple(owner, create=True, **names))
            yield self


class _Graphs:
    """Stands in for `torch.compile`. A CUDA graph owns the gradients that its backward pass makes,
    and the next replay of any graph overwrites them. A second shape makes dynamo's graph dynamic,
    and the plain backend then replays that for every shape."""

    def __init__(self):
        self._parameters = []
        self._owned, self._overwritten = [], []

    def compile(self, call, backend="inductor", mode=None, dynamic=None):
        if backend != "cudagraphs" and mode != "reduce-overhead":
            return call

        shapes = []

        def replay(*arguments, **keywords):
            shape = [part.shape for part in arguments if torch.is_tensor(part)]
            if len(shapes) == 2 and shape != shapes[1]:
                raise RuntimeError("The size of tensor a must match the size of tensor b")
            if backend == "cudagraphs" and dynamic is not False and shape not in shapes:
                shapes.append(shape)
            module = getattr(call, "__self__", None) or arguments[0]
            self._parameters = list({*self._parameters, *module.parameters()})
            self._overwritten = [
                each for each in self._overwritten + self._owned if each() is not None
            ]
            self._owned = []
            return call(*arguments, **keywords)

        return replay

    @contextlib.contextmanager
    def backward(self):
        held = {id(p.grad) for p in self._parameters if p.grad is not None}
        if any(id(each()) in held for each in self._overwritten):
            raise RuntimeError("accessing tensor output of CUDAGraphs that has been overwritten")
        fresh = [p for p in self._parameters if p.grad is None]
        yield
        self._owned += [weakref.ref(p.grad) for p in fresh if p.grad is not None]
