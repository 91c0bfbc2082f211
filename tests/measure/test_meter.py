"""The meter, on a clock that only the test advances."""

from loadtune.measure.meter import Meter
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.system.stopwatch import Cost


class Slow(Stage):
    """A transport whose batches take these times. Closing it takes 4."""

    def __init__(self, *waits):
        self.now, self.waits = 0.0, iter(waits)

    def __next__(self):
        self.now += next(self.waits)
        return FetchedBatch(0, None, Cost(0, 0, 0, 0))

    def close(self):
        self.now += 4


def test_time_inside_is_waiting_and_time_outside_is_the_step():
    transport = Slow(3, 1)

    def listener(fetched, timing):
        transport.now += 100

    meter = Meter(lambda: transport.now, listener)
    transport.now += 20
    timings = []
    for step, _ in zip((5, 7), meter.around(transport), strict=True):
        transport.now += step
        timings.append(meter.lap())
    assert [(timing.wait, timing.step) for timing in timings] == [(23, 5), (1, 7)]
    meter.close()
    assert (meter.opening, meter.closing, meter.lap()) == (20, 4, None)


def test_a_batch_that_is_fetched_ahead_keeps_its_own_wait():
    transport = Slow(3, 1)
    meter = Meter(lambda: transport.now, lambda *_: None).around(transport)
    next(meter)
    transport.now += 2
    next(meter)
    transport.now += 5
    first = meter.lap()
    assert (first.wait, first.step, meter.closing) == (3, 7, 1)
