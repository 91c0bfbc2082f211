"""The last stage: batches move to the device."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from loadtune.pipeline.nested import is_pinned, map_parts, map_tensors
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.system.accelerator import devices

# MPS has no doubles, and the default collate makes them from Python floats.
_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def to_device(batch: Any, device: torch.device) -> Any:
    """Moves a batch. A copy from pinned memory is only queued, so its source must not change."""

    def move(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            # Some classes move themselves in place.
            moved = item.to(device)
            return item if moved is None else moved
        if device.type == "mps" and item.dtype in _ON_MPS:
            item = item.to(_ON_MPS[item.dtype])
        return item.to(device, non_blocking=devices.can_pin(device))

    return map_tensors(batch, move)


def _safe_to_copy(fetched: FetchedBatch, device: torch.device) -> Any:
    """The batch, with a copy in place of any pinned memory that the user's code may refill."""
    is_ours = fetched.is_pinned_copy or fetched.config.num_workers > 0
    if is_ours or not devices.can_pin(device):
        return fetched.batch

    def pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
        # A blocking copy to the device would make the host wait for every queued step.
        with devices.selected(device):
            return torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    return map_parts(fetched.batch, is_pinned, pinned_copy)


class _NewTensors(TorchFunctionMode):
    """Notes each CUDA tensor that is made, wherever a batch's class may then keep it."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[weakref.ref[torch.Tensor]] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = function(*args, **kwargs or {})
        if isinstance(output, torch.Tensor) and output.is_cuda and output.layout == torch.strided:
            self.made.append(weakref.ref(output))
        return output


class EarlyCopy(NamedTuple):
    """A batch's copy on the side stream: the event that ends it, and the tensors that it made."""

    done: torch.cuda.Event
    tensors: list[weakref.ref[torch.Tensor]]

    def hand_over(self, stream: torch.cuda.Stream) -> None:
        """Lets `stream` use the batch."""
        stream.wait_event(self.done)
        # torch's streams come from a small pool, so the script may allocate on ours too. It must
        # not be given memory that a queued step still reads.
        for reference in self.tensors:
            if (tensor := reference()) is not None:
                tensor.record_stream(stream)


class CopyStream:
    """A loader's one side stream. torch caches memory by stream, so a new one strands the last."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream: torch.cuda.Stream | None = None

    def start_copy(self, batch: Any) -> tuple[Any, EarlyCopy]:
        """The batch on the device, which may be used once its copy has been handed over."""
        # Leaving a stream selects the earlier device, and opens a context there if it has none.
        with devices.selected(self.device):
            self._stream = self._stream or torch.cuda.Stream(self.device)
            # An extension can allocate unseen, and reuse memory that a queued step still reads.
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            with torch.cuda.stream(self._stream), _NewTensors() as tensors:
                moved = to_device(batch, self.device)
            return moved, EarlyCopy(self._stream.record_event(), tensors.made)


class ToDevice(Stage):
    """Moves each batch. With `device_prefetch`, it starts on the next if that has arrived."""

    def __init__(self, upstream: Stage, stream: CopyStream) -> None:
        self.upstream = upstream
        self._stream = stream
        self._device = stream.device
        self._has_streams = devices.has_cuda_streams(stream.device)
        # The next batch, with its copy if that has begun.
        self._ahead: tuple[FetchedBatch, EarlyCopy | None] | Exception | None = None

    def __next__(self) -> FetchedBatch:
        if isinstance(self._ahead, Exception):
            raise self._take_ahead()
        if self._ahead is not None and self.upstream.is_stale():
            self.upstream.recall([self._take_ahead()[0]])
        fetched, copy = self._take_ahead() or (next(self.upstream), None)
        if copy is None:
            fetched.batch = to_device(_safe_to_copy(fetched, self._device), self._device)
        else:
            copy.hand_over(torch.cuda.current_stream(self._device))
        if fetched.config.device_prefetch and self._has_streams and self.upstream.is_ready():
            self._ahead = self._fetch()
        return fetched

    def _take_ahead(self) -> Any:
        ahead = self._ahead
        self._ahead = None
        return ahead

    def _fetch(self) -> tuple[FetchedBatch, EarlyCopy | None] | Exception:
        try:
            fetched = next(self.upstream)
            copy = None
        except Exception as error:
            # It belongs to the next batch. Its traceback would hold this one in a cycle.
            return error.with_traceback(None)
        # With no room for two batches, say, it is copied again when its turn comes.
        with suppress(Exception):
            fetched.batch, copy = self._stream.start_copy(_safe_to_copy(fetched, self._device))
        return fetched, copy
