"""The last stage: batches move to the device."""

from contextlib import suppress
from typing import Any

import torch

from loadtune.pipeline.nested import map_tensors
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.system import devices

# MPS has no doubles, and the default collate makes them from Python floats.
_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def to_device(batch: Any, device: torch.device) -> Any:
    def move(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            # Some classes move themselves in place.
            return item if (moved := item.to(device)) is None else moved
        if device.type == "mps" and item.dtype in _ON_MPS:
            item = item.to(_ON_MPS[item.dtype])
        return item.to(device, non_blocking=devices.can_pin(device))

    return map_tensors(batch, move)


class CopyStream:
    """A loader's one side stream. torch caches memory by stream, so a new one strands the last."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream: Any = None

    def start_copy(self, batch: Any) -> tuple[Any, Any]:
        """The batch on the device, and the event after which it may be used."""
        self._stream = self._stream or torch.cuda.Stream(self.device)
        # The copy may reuse an earlier batch's memory, which a queued step may still read. Waiting
        # for those steps is safe for any batch class, whether or not its tensors can be found.
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            return to_device(batch, self.device), self._stream.record_event()


class ToDevice(Stage):
    """Moves each batch. Where the plan looks ahead, it starts on the next if that has arrived."""

    def __init__(self, upstream: Stage, stream: CopyStream) -> None:
        self.upstream, self._stream = upstream, stream
        self._device, self._has_streams = stream.device, devices.has_streams(stream.device)
        # The next batch, with the event that ends its copy if that has begun.
        self._ahead: tuple[FetchedBatch, Any] | Exception | None = None

    def __next__(self) -> FetchedBatch:
        if isinstance(self._ahead, Exception):
            raise self._take_ahead()
        if self._ahead is not None and self.upstream.is_stale():
            self.upstream.recall([self._take_ahead()[0]])
        fetched, copied = self._take_ahead() or (next(self.upstream), None)
        if copied is None:
            fetched.batch = to_device(fetched.batch, self._device)
        else:
            torch.cuda.current_stream(self._device).wait_event(copied)
        if fetched.looks_ahead and self._has_streams and self.upstream.is_ready():
            self._ahead = self._fetch()
        return fetched

    def _take_ahead(self) -> Any:
        ahead, self._ahead = self._ahead, None
        return ahead

    def _fetch(self) -> tuple[FetchedBatch, Any] | Exception:
        try:
            fetched, copied = next(self.upstream), None
        except Exception as error:
            # It belongs to the next batch. Its traceback would hold this one in a cycle.
            return error.with_traceback(None)
        # With no room for two batches, say, it is copied again when its turn comes.
        with suppress(Exception):
            fetched.batch, copied = self._stream.start_copy(fetched.batch)
        return fetched, copied
