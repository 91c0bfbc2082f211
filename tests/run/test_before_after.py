"""The timing of a loop before and after `--tune`, on a clock of the test's own."""

import pytest

from loadtune import Config
from loadtune.pipeline.delay import Delay
from loadtune.run.before_after import BeforeAndAfter
from loadtune.run.wall_clock import TimeAccount

BATCH_SIZE = 10
STEP = 0.01


class Loop:
    """Waits `before` for each batch while the speed-ups are held back, and `after` from then on."""

    def __init__(self, batches, before, after, workers=0, opening=0.0):
        self.comparison = BeforeAndAfter(Config(num_workers=workers), batches, Delay())
        self.account = TimeAccount()
        self.waits = {False: before, True: after}
        self.length = batches
        self.opening = opening
        self.batches = 0
        self.delayed_seconds = 0.0

    def run(self, epochs, batches=None, first_step=STEP):
        for _ in range(epochs):
            self.comparison.pass_begins(self.batches, self.account)
            self.account.waiting += self.opening
            for _ in range(batches or self.length):
                self._take_batch(STEP if self.batches else first_step)
        return self.comparison.throughput(self.batches, self.account, BATCH_SIZE, warms=False)

    def _take_batch(self, step):
        is_over = self.comparison.delay.is_over
        self.account.waiting += self.waits[is_over]
        self.batches += 1
        self.comparison.batch_arrived(self.batches, self.account)
        self.account.stepping += step
        if not is_over:
            self.delayed_seconds = self.account.waiting + self.account.stepping


@pytest.mark.parametrize("workers", [0, 4])
@pytest.mark.parametrize(("batches", "epochs"), [(2000, 1), (100, 5), (6, 50), (1, 200)])
@pytest.mark.parametrize("after", [0.01, 0.04, 0.09])
def test_both_speeds_are_those_that_the_loop_had(workers, batches, epochs, after):
    speeds = Loop(batches, 0.04, after, workers).run(epochs)
    assert speeds.before == pytest.approx(BATCH_SIZE / (0.04 + STEP), rel=0.02)
    assert speeds.after == pytest.approx(BATCH_SIZE / (after + STEP), rel=0.02)
    assert speeds.untuned_seconds == pytest.approx(batches * epochs * (0.04 + STEP), rel=0.02)


@pytest.mark.parametrize("batches", [6, 100])
def test_neither_a_slow_first_step_nor_starting_workers_passes_for_a_gain(batches):
    speeds = Loop(batches, 0.04, 0.04, workers=2, opening=0.5).run(20, first_step=5.0)
    assert speeds.after == pytest.approx(speeds.before, rel=0.02)


@pytest.mark.parametrize(("batches", "seconds"), [(100, 1), (5000, 5), (100_000, 10)])
def test_the_users_settings_run_for_a_fiftieth_of_an_epoch_within_bounds(batches, seconds):
    loop = Loop(batches, 0.04, 0.0)
    loop.run(1, batches=min(batches, 1000))
    assert loop.delayed_seconds == pytest.approx(seconds, abs=0.3)


@pytest.mark.parametrize("batches", [10, 23])
def test_a_loop_that_ends_too_soon_has_no_figures(batches):
    assert Loop(100, 0.04, 0.01).run(1, batches=batches) is None


def test_a_loop_of_peeks_is_tuned_though_it_cannot_be_timed():
    loop = Loop(100, 0.04, 0.01)
    assert loop.run(200, batches=1) is None and loop.comparison.delay.is_over
