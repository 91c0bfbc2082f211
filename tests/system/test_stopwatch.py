"""What counts as waiting, on made-up clocks."""

import time

import pytest

from loadtune.system import stopwatch


class Clocks:
    def __init__(self, monkeypatch, tick=0.0):
        self.wall = 0.0
        self.cpu = 0.0
        self.queued = 0.0

        def cpu():
            return self.cpu - self.cpu % tick if tick else self.cpu

        monkeypatch.setattr(time, "perf_counter", lambda: self.wall)
        monkeypatch.setattr(time, "thread_time", cpu)
        monkeypatch.setattr(stopwatch, "queued_time", lambda: self.queued)
        monkeypatch.setattr(stopwatch, "_TICK", tick)
        self.stopwatch = stopwatch.Stopwatch()

    def read(self, cpu=0.0, queued=0.0, waiting=0.0):
        self.stopwatch.start()
        self.wall += cpu + queued + waiting
        self.cpu += cpu
        self.queued += queued
        return self.stopwatch.stop()


@pytest.mark.parametrize("cpu", [0.0004, 0.005, 0.02, 0.3])
def test_a_coarse_cpu_clock_invents_no_waiting(monkeypatch, cpu):
    clocks = Clocks(monkeypatch, tick=0.015625)
    costs = [clocks.read(cpu) for _ in range(50)]
    assert [(cost.cpu, cost.waiting) for cost in costs] == [pytest.approx((cpu, 0))] * 50
    assert clocks.read(cpu, waiting=0.5).waiting == pytest.approx(0.5, abs=0.032)


def test_a_coarse_clock_is_found(monkeypatch):
    assert min(stopwatch.cpu_tick() for _ in range(5)) == stopwatch._TICK
    reads = iter(range(10**6))
    monkeypatch.setattr(time, "thread_time", lambda: next(reads) // 1000 * 0.015625)
    assert stopwatch.cpu_tick() == 0.015625


def test_queueing_for_a_core_is_not_waiting_even_among_brief_reads(monkeypatch):
    clocks = Clocks(monkeypatch)
    costs = [clocks.read(0.0005, queued=queued) for queued in [0.0, 0.0, 0.004] * 10]
    assert sum(cost.waiting for cost in costs) == pytest.approx(0)
    clocks.read(0.0005)
    assert clocks.read(0.001, queued=0.01, waiting=0.1).waiting == pytest.approx(0.1)
