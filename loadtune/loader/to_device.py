"""Delivers batches on a device, copying the next one while the loop works on this one."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from loadtune.system import devices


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
            return devices.to_device(batch, self.device), self._stream.record_event()


class _Ahead(NamedTuple):
    """`copied` is None for a batch that is still on the host."""

    batch: Any
    copied: Any = None


class OnDevice:
    """`look_ahead()` says that prefetch is on, and that a good batch has already arrived."""

    def __init__(
        self, batches: Iterator[Any], stream: CopyStream, look_ahead: Callable[[], bool]
    ) -> None:
        self._batches, self._stream, self._look_ahead = batches, stream, look_ahead
        self._device, self._has_streams = stream.device, devices.has_streams(stream.device)
        self._ahead: _Ahead | Exception | None = None

    def __iter__(self) -> "OnDevice":
        return self

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __next__(self) -> Any:
        if isinstance(self._ahead, Exception):
            raise self._take_ahead()
        batch, copied = self._take_ahead() or _Ahead(next(self._batches))
        if copied is None:
            batch = devices.to_device(batch, self._device)
        else:
            torch.cuda.current_stream(self._device).wait_event(copied)
        if self._has_streams and self._look_ahead():
            self._ahead = self._fetch()
        return batch

    def _take_ahead(self) -> Any:
        ahead, self._ahead = self._ahead, None
        return ahead

    def _fetch(self) -> _Ahead | Exception:
        try:
            batch = next(self._batches)
        except Exception as error:
            # It belongs to the next batch. Its traceback would hold this one in a cycle.
            return error.with_traceback(None)
        try:
            return _Ahead(*self._stream.start_copy(batch))
        except Exception:
            # With no room for two batches, say, it is copied again when its turn comes.
            return _Ahead(batch)
