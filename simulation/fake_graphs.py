"""The CUDA graphs of `fake_gpu.py`: capturing one, and `torch.compile` in the modes that do."""

import contextlib
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

# CU_STREAM_CAPTURE_MODE_GLOBAL, which every thread starts in.
_GLOBAL_CAPTURE = 0


class _CaptureMode(threading.local):
    value = _GLOBAL_CAPTURE


class GraphCapture:
    """A capture fails if another thread allocates pinned memory, unless that thread opted out."""

    def __init__(self):
        self._mode = _CaptureMode()
        self._capturing_thread = None
        self._is_spoilt = False

    def note_pinned_allocation(self):
        is_elsewhere = self._capturing_thread not in (None, threading.current_thread())
        if is_elsewhere and self._mode.value == _GLOBAL_CAPTURE:
            self._is_spoilt = True

    def exchange_mode(self, pointer):
        """Stands in for `cuThreadExchangeStreamCaptureMode`."""
        previous = self._mode.value
        self._mode.value = pointer.contents.value
        pointer.contents.value = previous
        return 0

    @contextlib.contextmanager
    def capturing(self, graph):
        """Stands in for `torch.cuda.graph`."""
        self._capturing_thread = threading.current_thread()
        self._is_spoilt = False
        try:
            yield
        finally:
            self._capturing_thread = None
        if self._is_spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")


class GraphCompiler:
    """Stands in for `torch.compile`, with the two traps of CUDA graphs.

    A graph owns the gradients that its backward pass makes, and the next replay of any graph
    overwrites them. A second shape makes dynamo's graph dynamic, and the plain backend then
    replays that for every shape.
    """

    def __init__(self):
        self._parameters = []
        # Weak references to gradients.
        self._owned = []
        self._overwritten = []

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

    def backward(self, real_backward, tensors, *arguments, **keywords):
        """Stands in for `torch.autograd.backward`, which on a GPU runs on a thread of its own."""
        first = tensors if isinstance(tensors, torch.Tensor) else tensors[0]
        if not first.is_cuda:
            real_backward(tensors, *arguments, **keywords)
            return

        def run():
            with torch._C.DisableTorchFunctionSubclass():
                real_backward(tensors, *arguments, **keywords)

        held = {id(p.grad) for p in self._parameters if p.grad is not None}
        if any(id(each()) in held for each in self._overwritten):
            raise RuntimeError("accessing tensor output of CUDAGraphs that has been overwritten")
        fresh = [p for p in self._parameters if p.grad is None]
        with ThreadPoolExecutor(1, "autograd") as thread:
            thread.submit(run).result()
        self._owned += [weakref.ref(p.grad) for p in fresh if p.grad is not None]
