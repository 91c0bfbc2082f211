"""Busy time on a stand-in GPU; then, where there is one, on hardware."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from loadtune.measure import gpu_timing
from loadtune.result import record_of
from loadtune.system import torch_internals
from simulation.simulated_call import call
from simulation.simulator import MEASURED_JOBS
from tests.helpers import codes, flat

CUDA = torch.device("cuda")


def kernel(start, end, device=0, annotation=False, kind=torch.autograd.DeviceType.CUDA):
    return SimpleNamespace(
        time_range=SimpleNamespace(start=start, end=end),
        device_type=kind,
        device_index=device,
        is_user_annotation=annotation,
    )


def test_a_profiles_busy_time_is_the_union_of_this_devices_kernels():
    events = [kernel(0, 10), kernel(5, 20), kernel(6, 7), kernel(30, 35), kernel(0, 99, device=1)]
    events += [kernel(0, 99, annotation=True), kernel(0, 99, kind=torch.autograd.DeviceType.CPU)]
    assert gpu_timing.profiled_seconds(events, 0) == pytest.approx(25e-6)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.ones(2).sum()
    assert set(vars(events[0])) <= set(dir(profile.events()[0]))


@pytest.mark.parametrize(("host", "busy"), [(0.013, 0.003), (0.025, 0.055), (0.0022, 0.00016)])
def test_busy_time_needs_no_profiler_unless_the_step_waits(timeline, monkeypatch, host, busy):
    monkeypatch.setattr(gpu_timing, "_busy_in_profile", lambda *_: 1e-5)

    def step(batch):
        timeline.step(host, busy)

    def step_that_waits(batch):
        timeline.step(host / 2, busy / 2)
        timeline.synchronize()
        timeline.step(host / 2, busy / 8)

    assert gpu_timing.busy_seconds(step, [None], max(host, busy), CUDA) == pytest.approx(busy)
    assert gpu_timing.busy_seconds(step_that_waits, [None], host + busy, CUDA) == 1e-5


def test_beside_the_users_profiler_busy_time_is_not_measured():
    assert not torch_internals.profiler_is_running()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result, _ = call(replace(MEASURED_JOBS["tiles"], batches=4, epochs=1))
    assert profile.events() and "idle time: not measured" in flat(result)
    for trial in record_of(result).trials:
        assert trial.gpu_idle is trial.gpu_busy is trial.gpu_launch_wait is None
    assert "limit-launch" not in codes(result)


def test_with_no_way_to_measure_busy_time_it_is_not_zero(monkeypatch):
    monkeypatch.setattr(torch.profiler, "supported_activities", set)
    result, _ = call(MEASURED_JOBS["tiles"], on_step=lambda host: host.gpu.synchronize())
    assert record_of(result).costs.step_busy is None and "not measured" in flat(result)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("size", [64, 4096])
def test_on_hardware_busy_time_agrees_with_the_profiler(size, waits):
    matrix = torch.rand(size, size, device="cuda")

    def step(batch=None):
        for _ in range(5):
            matrix @ matrix
            time.sleep(0.001)
        if waits:
            matrix.sum().item()

    step()
    torch.cuda.synchronize()
    began = time.perf_counter()
    step()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    ours = gpu_timing.busy_seconds(step, [None], seconds, CUDA)
    assert ours == pytest.approx(gpu_timing._busy_in_profile(step, CUDA, 3), abs=0.15 * seconds)
    with torch.profiler.profile():
        assert gpu_timing.busy_seconds(step, [None], seconds, CUDA) is None
