"""GPU logic against a stand-in with a real clock; then, where there is one, on hardware."""

import threading

import pytest
import torch
from torch import nn

import loadtune
from loadtune.result import record_of
from simulation.fake_gpu import FakeGpu
from simulation.simulated_call import call
from simulation.simulator import World
from tests.helpers import (
    assert_same,
    codes,
    counts_tried,
    flat,
    loss_of,
    small_model,
    state_of,
    tensors,
    tune,
)
from tests.outside import Journal
from tests.probe.helpers import tune_trying
from tests.samples import Numbers


@pytest.mark.fork
def test_a_whole_run_with_real_workers():
    with FakeGpu(copy=0.004, copy_pinned=0.0005).installed() as fake:
        result = tune_trying(
            Numbers(400, wait=0.01),
            loadtune.Config(num_workers=1, pin_memory=True),
            device="cuda",
            train_step=lambda *_: fake.step(0.03, 0.002),
            max_workers=1,
        )
    record = record_of(result)
    assert record.costs.copy >= 0.004 and record.costs.copy_pinned >= 0.0005
    assert 1 in counts_tried(result)
    assert record.costs.step_busy == pytest.approx(0.002, rel=0.5)
    assert min(trial.gpu_idle for trial in record.trials) > 0.5
    assert min(trial.gpu_launch_wait for trial in record.trials) > 0
    assert "waiting for the host's launches" in flat(result)


def test_slow_storage_beside_a_launch_bound_step_gets_workers():
    world = World(cores=2, cpu=0.001, read=0.08, step=0.03, busy=0.002, copy=0.004)
    result, _ = call(world)
    assert result.config.num_workers > 0


def test_a_step_that_never_fits_is_one_clear_error(fake_gpu):
    def step(model, batch):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(loadtune.LoadtuneError, match="Lower the batch size"):
        tune(tensors(), train_step=step, device="cuda")


@pytest.mark.gpu
def test_on_hardware_the_figures_are_measured_and_state_is_kept():
    model = small_model().cuda()
    optimizer = torch.optim.Adam(model.parameters())
    before = state_of(model, optimizer)
    streams = torch.cuda.get_rng_state()
    result = tune(tensors(4096), model=model, step=loss_of, optimizer=optimizer)
    assert_same(state_of(model, optimizer), before)
    assert torch.equal(torch.cuda.get_rng_state(), streams)
    record = record_of(result)
    assert record.machine.gpu.name and record.costs.copy_pinned > 0
    idle = [trial.gpu_idle for trial in record.trials if not trial.error]
    assert 0.5 < min(idle) <= max(idle) <= 1
    assert "limit-launch" in codes(result)


@pytest.mark.gpu
def test_on_hardware_running_out_of_memory_loses_one_trial():
    failed = Journal()

    def step(model, batch):
        if batch.is_cuda and not failed and threading.active_count() > threads:
            failed.append(True)
            torch.empty(2**50, device="cuda")

    threads = threading.active_count()
    result = tune(Numbers(64, wait=0.01), train_step=step, device="cuda")
    assert failed and result.config.num_workers > 0 and "worker-failure" not in codes(result)


@pytest.mark.gpu
def test_on_hardware_heavy_batches_get_workers_for_the_stock_loader_too():
    class Photos(Numbers):
        def read(self, index):
            return torch.zeros(3, 224, 224), 0

    model = nn.Sequential(nn.Conv2d(3, 8, 7, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten()).cuda()
    result = tune(Photos(12_800, wait=0.008), batch_size=128, model=model, step=loss_of, budget=30)
    assert result.loader_kwargs["num_workers"] >= 4 and result.config.num_workers >= 4
