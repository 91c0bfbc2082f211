"""How a running job is cut into windows."""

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
