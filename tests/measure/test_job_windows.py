"""How a running job is cut into windows."""

from types import SimpleNamespace

import pytest

from loadtune import Config
from loadtune.measure.job_windows import JobWindows
from loadtune.measure.meter import Timing
from loadtune.records.record import Work
from loadtune.system.stopwatch import Cost


def first_window(steps):
    windows = JobWindows(Work(dataset="made up", epoch_batches=10_000))
    windows.epoch_started(Config())
    trials = (
        windows.add(Timing(Config(), Cost(0, 0.01, 0.01, 0), 0.01, 0.0, step)) for step in steps
    )
    return [trial.step_seconds for trial in trials if trial]


def test_a_pause_is_not_a_slow_step_but_a_slower_step_is():
    paused = first_window([0.01] * 10 + [30.0] + [0.01] * 60)
    assert paused and max(paused) < 0.0101
    assert first_window([0.01] * 10 + [0.5] * 60)[-1] == 0.5


@pytest.mark.parametrize("batches, pace", [(23, None), (31, 0.125)])
def test_workers_that_began_late_in_an_epoch_are_timed_if_they_have_had_a_steady_round(
    batches, pace
):
    config, windows = Config(num_workers=8), JobWindows(Work(dataset="made up", epoch_batches=32))
    windows.epoch_started(Config())
    for number in range(batches):
        wait = 0.0 if number % 8 else 0.92
        assert windows.add(Timing(config, Cost(0, 1.0, 0.1, 0), wait, 0.0, 0.01)) is None
    trial = windows.epoch_ended(config, SimpleNamespace(delivered=32, closing=0.0), counts=True)
    assert (trial and trial.steady_seconds) == pytest.approx(pace)
