"""Delivers batches on a device, copying the next one while the loop works on this one."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from loadtune.screen.summary import tensors_in
from loadtune.system import devices


class OnDevice:
    """While `prefetch()` is true, one batch is in flight on a side stream."""

    def __init__(
        self, batches: Iterator[Any], device: torch.device, prefetch: Callable[[], bool]
    ) -> None:
        self._batches, self._device, self._prefetch = batches, device, prefetch
        self._stream: Any = None
        self._ahead: tuple[Any, Any] | Exception | None = None

    def __iter__(self) -> "OnDevice":
        return self

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __next__(self) -> Any:
        ahead, self._ahead = self._ahead, None
        if isinstance(ahead, Exception):
            raise ahead
        prefetch = devices.has_streams(self._device) and self._prefetch()
        if ahead is None and not prefetch:
            return devices.to_device(next(self._batches), self._device)
        batch, copied = ahead or self._start_copy()
        current = torch.cuda.current_stream(self._device)
        current.wait_event(copied)
        for tensor in tensors_in(batch):
            # Otherwise the side stream could reuse this memory while the step still reads it.
            if tensor.device.type == self._device.type:
                tensor.record_stream(current)
        if prefetch:
            try:
                self._ahead = self._start_copy()
            except Exception as error:
                # It belongs to the next batch, and the end of the epoch is one of these too.
                self._ahead = error
        return batch

    def _start_copy(self) -> tuple[Any, Any]:
        batch = next(self._batches)
        self._stream = self._stream or torch.cuda.Stream(self._device)
        with torch.cuda.stream(self._stream):
            return devices.to_device(batch, self._device), self._stream.record_event()
