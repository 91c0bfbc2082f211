"""Where a script's time goes, on a clock that only the test moves."""

import time
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loadtune.records.run import LoaderTime, Run, Slice
from loadtune.report.run.verdict import gpu_time
from loadtune.run import timeline as slicing
from loadtune.run.wall_clock import WallClock
from simulation.fake_gpu import FakeGpu


class Script:
    def __init__(self):
        self.now = 100.0
        self.clock = WallClock(lambda: self.now)
        self.train = self.clock.open_account()
        self.val = self.clock.open_account()

    def work(self, seconds):
        self.now += seconds

    def batches(self, loader, count, wait, *, ends=True):
        self.clock.enter_iter(loader)
        self.clock.leave(loader)
        for _ in range(count):
            self.clock.enter_next(loader)
            self.work(wait)
            self.clock.leave(loader, with_batch=True)
            yield
        if ends:
            self.clock.enter_next(loader)
            self.clock.leave(loader)

    def parts(self):
        totals = self.clock.totals()
        waits = [account.waiting for account in totals.accounts]
        parts = totals.startup, *waits, sum(a.stepping for a in totals.accounts), totals.rest
        assert sum(parts) == pytest.approx(totals.seconds)
        return pytest.approx(parts)


@pytest.mark.parametrize("ends", [True, False], ids=["to the end", "stops at len"])
def test_training_and_validation(ends):
    script = Script()
    script.work(7)
    for _ in range(2):
        for _ in script.batches(script.train, 10, 0.3, ends=ends):
            script.work(0.1)
        script.work(5)
        for _ in script.batches(script.val, 4, 0.5, ends=ends):
            script.work(0.05)
        script.work(1)
    assert script.parts() == (7, 6, 4, 2.4, 12)


def test_what_follows_a_peek_at_one_batch_is_start_up():
    script = Script()
    next(script.batches(script.train, 10, 1))
    script.work(20)
    for _ in script.batches(script.train, 3, 1):
        script.work(2)
    assert script.parts() == (20, 4, 0, 6, 0)


def test_a_loop_over_next_iter_has_steps():
    script = Script()
    for _ in range(10):
        next(script.batches(script.train, 10, 1))
        script.work(2)
    assert script.parts() == (2, 10, 0, 18, 0)


def test_zipped_loaders_share_one_step():
    script = Script()
    loaders = script.batches(script.train, 5, 1), script.batches(script.val, 5, 2)
    for _ in zip(*loaders, strict=True):
        script.work(3)
    assert script.parts() == (0, 5, 10, 15, 0)


def test_a_loader_inside_another_and_a_wait_that_has_not_ended():
    script = Script()
    script.clock.enter_next(script.train)
    script.work(1)
    list(script.batches(script.val, 2, 3))
    script.work(4)
    assert script.parts() == (0, 5, 6, 0, 0)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 3), st.booleans(), st.floats(0, 9))))
def test_the_parts_always_add_up(loop):
    script = Script()
    for which, count, ends, seconds in loop:
        for _ in script.batches((script.train, script.val)[which], count, seconds, ends=ends):
            script.work(seconds / 3)
        script.work(seconds / 2)
    assert min(script.parts().expected) >= 0


def test_a_long_run_keeps_few_slices_and_all_their_time():
    slices = []
    for number in range(1000):
        waiting = (0.5,) if number < 10 else (0.5, 0.5)
        part = Slice(seconds=1 + number % 3, waiting=waiting, cpu=1.0)
        slices = slicing.thinned([*slices, part])
    assert len(slices) == 240 and sum(part.seconds for part in slices) == 1999
    assert sum(sum(part.waiting) for part in slices) == 995
    assert sum(part.cpu for part in slices) == pytest.approx(1000)
    assert {part.gpu_busy for part in slices} == {None}


@pytest.mark.parametrize(
    ("host", "busy", "wait", "has_driver", "expected"),
    [
        (0.012, 0.003, 0.008, True, (0.4, 0.15, 0.45)),
        (0.012, 0.003, 0.008, False, (0.4, None, None)),
        # The host's wait for data is hidden behind the device's backlog.
        (0.005, 0.05, 0.02, False, (0, 1, 0)),
        (0.005, 0.05, 0.095, False, (0.5, 0.5, 0)),
    ],
)
def test_the_three_parts_of_gpu_time(monkeypatch, host, busy, wait, has_driver, expected):
    script = Script()
    gpu = FakeGpu(now=lambda: script.now, sleep=script.work)
    driver = mock.Mock(busy_share=lambda *_: busy / (host + wait)) if has_driver else None
    monkeypatch.setattr(time, "perf_counter", lambda: script.now)
    monkeypatch.setattr(slicing.devices, "gpu_in_use", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(slicing, "open_nvml", lambda _: mock.MagicMock(__enter__=lambda _: driver))
    with gpu.installed():
        timeline = slicing.Timeline(script.clock, 0.0)
        for _ in script.batches(script.train, 500, wait):
            timeline.cut_if_due(script.now)
            timeline.step_begins()
            began = script.now
            gpu.step(host, busy)
            timeline.step_ended(script.now - began)
    account, _ = script.clock.totals().accounts
    counts = {"batches": 500, "epochs": 1, "passes": 1}
    spent = LoaderTime(waiting_seconds=account.waiting, step_seconds=account.stepping, **counts)
    run = {"script": "", "ending": "exited", "seconds": 0, "startup_seconds": 0}
    shares = gpu_time(Run(**run, loaders=(spent,), timeline=tuple(timeline.slices())))
    assert shares == pytest.approx(expected, abs=0.02)
