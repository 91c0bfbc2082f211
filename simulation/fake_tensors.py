"""The memory of `fake_gpu.py`: host tensors whose storage is marked as pinned, or as a device's."""

import contextlib
import weakref
from collections import Counter, defaultdict
from functools import partial
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_REAL = torch._C.TensorBase
_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "rand", "randn", "randperm", "tensor")
# These run no kernel.
_METADATA = {"__get__", "__set__", "__len__", "size", "dim", "stride", "numel", "data_ptr"}
_METADATA |= {"untyped_storage", "element_size", "is_floating_point", "is_complex", "is_inference"}
_METADATA |= {"_has_compatible_shallow_copy_type", "__hash__", "is_contiguous"}
# These may take host tensors beside a device's.
_MIXING = {"copy_", "__getitem__", "__setitem__"}
# These make the host wait for the stream.
_WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "equal"}


def _mark(tensor, name):
    """The "block" or the "pinned" block that a tensor's storage is marked with, or None."""
    with torch._C.DisableTorchFunction():
        is_dense = tensor.layout == torch.strided
        return getattr(tensor.untyped_storage(), name, None) if is_dense else None


class _Block:
    """A device allocation. Once it is freed, the stream that made it may get it again at once."""

    def __init__(self, memory, stream, size):
        self.memory = memory
        self.stream = stream
        self.size = size
        self.ready_at = 0.0
        # A copy that is still to run: its source, and the storage that it fills.
        self.late_copy = None
        # Until when each stream reads it, and those that `record_stream` was told of.
        self.read_until = {}
        self.recorded = {stream}

    def finish_copy(self):
        if self.late_copy is not None:
            source, storage = self.late_copy
            self.late_copy = None
            with torch._C.DisableTorchFunction():
                storage().copy_(source.clone().untyped_storage())

    def __del__(self):
        self.memory.release(self)


class _PinnedBlock:
    """A pinned allocation. torch rounds it up to a power of two, and keeps it once it is freed."""

    def __init__(self, memory, size):
        self.memory = memory
        self.size = 1 << max(0, size - 1).bit_length()
        memory.claim_pinned(self.size)

    def __del__(self):
        self.memory.cached_pinned[self.size] += 1


class DeviceTensor(torch.Tensor):
    """A tensor on a fake device. Each operation on it is a kernel on the current stream."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        name = function.__name__
        keywords = keywords or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METADATA:
                return function(*arguments, **keywords)
            inputs = [t for t in tree_leaves((arguments, keywords)) if torch.is_tensor(t)]
            block = next(filter(None, (_mark(tensor, "block") for tensor in inputs)))
            block.memory.launch(name, inputs, block.stream.device)

            def adopt(output):
                is_input = any(output is tensor for tensor in inputs)
                return output if is_input else block.memory.adopt(output, block.stream.device)

            return tree_map_only(torch.Tensor, adopt, function(*arguments, **keywords))


class _AnyGenerator(type(torch.Generator)):
    """Lets real generators pass `isinstance` while `torch.Generator` is replaced."""

    def __instancecheck__(cls, item):
        return isinstance(item, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """A CPU generator that reports the device that it was made for."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = torch.device(device)

    @property
    def device(self):
        return self._device


class Memory:
    """The devices' allocator and the host's pinned one. Each device has `capacity` bytes."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.capacity = 8 * 2**30
        self.has_asserted = False
        self.cached_pinned = Counter()
        self._pinned_bytes = 0
        self._allocated = Counter()
        self._cached = Counter()
        # For each stream: until when another stream reads a block that it may hand out again.
        self._unsafe_until = defaultdict(float)
        self._arriving = weakref.WeakSet()
        self._default = torch.device("cpu")

    def allocated_bytes(self, device=None):
        return self._allocated[self.gpu.index_of(device)]

    def reserved_bytes(self, device=None):
        return self.allocated_bytes(device) + self._cached[self.gpu.index_of(device)]

    def free_bytes(self, device=None):
        self.gpu.open_context(device)
        index = self.gpu.index_of(device)
        return self.capacity - self._allocated[index] - self._cached[index]

    def empty_cache(self):
        self._cached.clear()

    def claim_pinned(self, size):
        if self.cached_pinned[size]:
            self.cached_pinned[size] -= 1
        else:
            self.gpu.allocate_pinned()
            self._pinned_bytes += size

    def empty_host_cache(self):
        self._pinned_bytes -= sum(self.cached_pinned.elements())
        self.cached_pinned.clear()

    def host_stats(self):
        return {"allocated_bytes.current": self._pinned_bytes}

    def adopt(self, tensor, device):
        """Marks `tensor` as a device's. New storage is allocated on the current stream."""
        if _mark(tensor, "block") is None:
            self.gpu.open_context(device)
            stream = self.gpu.current_stream(device)
            storage = tensor.untyped_storage()
            is_safe = self._unsafe_until[stream] <= max(stream.free_at, self.gpu.now())
            assert is_safe, "memory was handed out again while another stream reads it"
            block = _Block(self, stream, storage.nbytes())
            storage.block = block
            index = stream.device.index
            self._allocated[index] += block.size
            self._cached[index] = max(0, self._cached[index] - block.size)
        return tensor.as_subclass(DeviceTensor)

    def release(self, block):
        self._allocated[block.stream.device.index] -= block.size
        self._cached[block.stream.device.index] += block.size
        for stream, until in block.read_until.items():
            if stream not in block.recorded:
                self._unsafe_until[block.stream] = max(self._unsafe_until[block.stream], until)

    def finish_copies(self, moment):
        for block in [block for block in self._arriving if block.ready_at <= moment]:
            self._arriving.discard(block)
            block.finish_copy()

    def launch(self, name, inputs, device):
        """Checks the operation `name` as CUDA would, and waits if it needs a result."""
        stream = self.gpu.current_stream(device)
        if name == "numpy":
            raise TypeError("can't convert cuda device type tensor to numpy")
        for tensor in inputs:
            if tensor.is_cuda:
                self._read(tensor, stream)
            # What is worked out from parameters alone bears no mark.
            elif tensor.dim() and tensor.grad_fn is None and name not in _MIXING:
                raise RuntimeError("Expected all tensors to be on the same device")
        if name == "index_select":
            source, rows = inputs
            self.has_asserted |= not ((rows >= 0) & (rows < len(source))).all()
        if self.has_asserted:
            raise RuntimeError("CUDA error: device-side assert triggered")
        if name in _WAITING:
            self.gpu.wait_until(stream.free_at)

    def _read(self, tensor, stream):
        if (block := _mark(tensor, "block")) is not None:
            start = max(stream.free_at, self.gpu.now())
            assert block.ready_at <= start, "a stream reads a tensor whose copy it has not awaited"
            block.finish_copy()
            block.read_until[stream] = stream.free_at

    def _to(self, tensor, *arguments, **keywords):
        if torch.overrides._is_torch_function_mode_enabled():
            return torch.overrides.handle_torch_function(
                torch.Tensor.to, (tensor,), tensor, *arguments, **keywords
            )
        copy = keywords.pop("copy", False)
        if arguments and torch.is_tensor(arguments[0]):
            other = arguments[0]
            arguments = (other.device, other.dtype, *arguments[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **keywords)
        if device is not None and device.type == "cuda":
            device = torch.device("cuda", self.gpu.index_of(device))
        options = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
        if device in (None, tensor.device):
            return _REAL.to(tensor, copy=copy, **options)
        with torch._C.DisableTorchFunctionSubclass():
            if tensor.is_cuda:
                self.launch("item", [tensor], tensor.device)
            if device.type != "cuda":
                return _REAL.to(tensor, device, copy=True, **options)
            is_queued = non_blocking and tensor.is_pinned()
            return self._copy_in(tensor, _REAL.to(tensor, copy=True, **options), device, is_queued)

    def _copy_in(self, source, copied, device, is_queued):
        moved = self.adopt(copied, device)
        stream = self.gpu.current_stream(device)
        self.gpu.move(is_queued, getattr(source, "sent", 1.0), device)
        self.gpu.copies.append((stream, stream.free_at))
        if is_queued and not source.is_meta and source.dtype == copied.dtype:
            # It reads its source as late as it may: when the result is first used or awaited.
            storage = copied.untyped_storage()
            storage.fill_(255)
            storage.block.ready_at = stream.free_at
            storage.block.late_copy = source, weakref.ref(storage)
            self._arriving.add(storage.block)
        return moved

    def _pin(self, tensor, *device):
        if tensor.is_cuda:
            raise RuntimeError("only dense CPU tensors can be pinned")
        if tensor.is_pinned():
            return tensor
        pinned = tensor.clone()
        pinned.untyped_storage().pinned = _PinnedBlock(self, tensor.nbytes)
        return pinned

    def _make(self, factory, *arguments, device=None, **keywords):
        device = torch.device(self._default if device is None else device)
        _check_generator(device, keywords.get("generator"))
        if device.type == "cuda":
            return self.adopt(factory(*arguments, **keywords), device)
        return factory(*arguments, device=device, **keywords)

    def _empty_like(self, empty_like, tensor, pin_memory=False, **keywords):
        made = empty_like(tensor, **keywords)
        return made.pin_memory() if pin_memory else made

    def _random(self, tensor, *arguments, generator=None):
        _check_generator(tensor.device, generator)
        return _REAL.random_(tensor, *arguments, generator=generator)

    def factories(self):
        fakes = {name: partial(self._make, getattr(torch, name)) for name in _FACTORIES}
        return fakes | {"empty_like": partial(self._empty_like, torch.empty_like)}

    def tensor_attributes(self):
        def device_of(tensor):
            block = _mark(tensor, "block")
            return _REAL.device.__get__(tensor) if block is None else block.stream.device

        return {
            "device": property(device_of),
            "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
            "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
            "to": lambda *arguments, **keywords: self._to(*arguments, **keywords),
            "cuda": lambda tensor, device=None, **rest: tensor.to(device or "cuda", **rest),
            "cpu": lambda tensor: tensor.to("cpu"),
            "pin_memory": lambda *arguments: self._pin(*arguments),
            "is_pinned": lambda tensor: _mark(tensor, "pinned") is not None,
            "random_": lambda *arguments, **keywords: self._random(*arguments, **keywords),
            "record_stream": lambda tensor, stream: _mark(tensor, "block").recorded.add(stream),
        }

    @contextlib.contextmanager
    def as_default(self):
        """Does what `with torch.device("cuda")` does."""
        device = torch.device("cuda", 0)
        fakes = {"Generator": _Generator, "get_default_device": lambda: device}
        before = self._default
        self._default = device
        try:
            with mock.patch.multiple(torch, **fakes):
                yield
        finally:
            self._default = before


def _check_generator(device, generator):
    if generator is not None and generator.device.type != device.type:
        raise RuntimeError(f"Expected a '{device.type}' device type for generator")
