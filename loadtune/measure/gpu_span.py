"""Time on a CUDA device's own clock. The host's clock sees only how long it took to queue work."""

import torch

# If this much of a step was still to run when the host had finished, the device was not waiting.
BACKLOG = 0.25


class GpuSpan:
    """Times the work that is queued on a device from now until `end()`, with two CUDA events.

    The two may be on different CUDA streams, so either can be the later.
    """

    __slots__ = ("_device", "_end", "_start")

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._record_event()

    def end(self) -> None:
        self._end = self._record_event()

    def has_started(self) -> bool:
        """Whether the device has finished the work that was queued before this span."""
        return self._start.query()

    def has_finished(self) -> bool:
        return self._start.query() and self._end.query()

    def seconds(self) -> float:
        """The length of a span that has finished."""
        return max(0.0, self._start.elapsed_time(self._end) / 1000)

    def wait(self) -> float:
        """Waits for the device to finish the span, and returns its length in seconds."""
        self._start.synchronize()
        self._end.synchronize()
        return self.seconds()

    def _record_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event
