"""A CUDA device that exists only as a timeline. As on a real one, a step returns once it is queued,
and the host waits only at a sync, a pageable copy or a full launch queue. Tensors never move."""

import contextlib
import time
from collections import deque
from types import SimpleNamespace
from unittest import mock

import pynvml
import torch

from tests.outside import Outside

GIB = 2**30
_CYCLES_PER_SECOND = 1.7e9
_QUEUED_STEPS = 2


class Stream:
    def __init__(self, gpu):
        self.gpu, self.free_at = gpu, 0.0

    def run(self, seconds):
        self.free_at = max(self.free_at, self.gpu.now()) + seconds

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
        assert self.query() and other.query(), "CUDA refuses an event that has not happened"
        return 1000 * (other.at - self.at)


class FakeGpu(Outside):
    """`work(seconds)` uses the host's CPU, and `sleep(seconds)` does not."""

    def __init__(self, copy=0.0, copy_pinned=0.0, now=None, work=None, sleep=None):
        self.copy, self.copy_pinned = copy, copy_pinned
        self.now, self.sleep = now or time.perf_counter, sleep or time.sleep
        self.work = work or self.sleep
        self.streams = [Stream(self)]
        self.current = self.main = self.streams[0]
        self.selected, self.copies, self.free_bytes = None, [], 8 * GIB
        self._steps = deque(maxlen=_QUEUED_STEPS)

    def wait_until(self, moment):
        while (left := moment - self.now()) > 0:
            self.sleep(left + 1e-9)

    def step(self, host, busy):
        """The host takes `host` seconds to launch kernels that run for `busy` seconds in all."""
        if len(self._steps) == _QUEUED_STEPS:
            self.wait_until(self._steps[0])
        self.current.run(busy)
        self.work(host)
        self._steps.append(self.current.record_event().at)

    def move(self, pinned, share=1.0):
        if pinned:
            self.current.run(self.copy_pinned * share)
        else:
            self.wait_until(self.current.free_at)
            self.work(self.copy * share)

    def synchronize(self, device=None):
        self.wait_until(max(stream.free_at for stream in self.streams))

    def new_stream(self, device=None):
        self.streams.append(Stream(self))
        return self.streams[-1]

    @contextlib.contextmanager
    def _using(self, name, value):
        previous = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, previous)

    @contextlib.contextmanager
    def installed(self):
        """Puts the device behind torch's own names. Each tensor that is moved costs a copy."""
        real_to = torch.Tensor.to

        def to(tensor, *arguments, non_blocking=False, **keywords):
            if not (arguments and getattr(arguments[0], "type", arguments[0]) == "cuda"):
                return real_to(tensor, *arguments, non_blocking=non_blocking, **keywords)
            self.move(
                non_blocking and getattr(tensor, "pinned", False), getattr(tensor, "sent", 1.0)
            )
            self.copies.append((self.current, self.current.free_at))
            return tensor

        def pin(tensor, *device):
            twin = tensor.detach()
            twin.pinned = True
            return twin

        def no_driver():
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

        properties = SimpleNamespace(uuid="ab-12", name="Fake GPU", total_memory=16 * GIB)
        fakes = {
            torch.Tensor: {"to": to, "pin_memory": pin},
            pynvml: {"nvmlInit": no_driver},
            torch.accelerator: {
                "is_available": lambda: True,
                "current_accelerator": lambda **_: torch.device("cuda"),
                "current_device_index": lambda: 0,
                "set_device_index": lambda index: None,
                "synchronize": self.synchronize,
            },
            torch.cuda: {
                "Event": lambda enable_timing=False: Event(self),
                "Stream": self.new_stream,
                "current_stream": lambda device=None: self.current,
                "stream": lambda stream: self._using("current", stream),
                "device": lambda device: self._using("selected", device),
                "is_available": lambda: True,
                "current_device": lambda: 0,
                "set_device": lambda device: None,
                "device_count": lambda: 2,
                "get_device_properties": lambda device: properties,
                "memory_allocated": lambda device: 0,
                "mem_get_info": lambda device=None: (self.free_bytes, 16 * GIB),
                "empty_cache": lambda: None,
                "get_rng_state_all": list,
                "_sleep": lambda cycles: self.current.run(cycles / _CYCLES_PER_SECOND),
            },
        }
        with contextlib.ExitStack() as stack:
            for owner, names in fakes.items():
                stack.enter_context(mock.patch.multiple(owner, create=True, **names))
            yield self
