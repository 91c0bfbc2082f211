"""GPU logic against a stand-in with a real clock; then, where there is one, on hardware."""

import json
import os
import threading
import time
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import torch
from torch import nn

import loadtune
from loadtune import Config
from loadtune.loader.to_device import CopyStream, OnDevice
from loadtune.probe.device_notes import device_notes
from loadtune.probe.training import Training
from loadtune.records.record import Pick
from loadtune.result import record_of
from loadtune.screen.narrowing import pinning_hazard
from loadtune.system import devices, gpu, gpu_timing, torch_internals
from tests.conftest import FIXTURE
from tests.fake_gpu import GIB, FakeGpu
from tests.helpers import (
    assert_same,
    codes,
    flat,
    loss_of,
    needs_fork,
    small_model,
    state_of,
    tensors,
    tune,
)  # fmt: skip
from tests.samples import Numbers, Stream
from tests.simulated_call import call
from tests.simulator import MEASURED_JOBS, Host

CUDA, SECOND_GPU = torch.device("cuda"), torch.device("cuda:1")
PREFETCHED = Config(pin_memory=True, device_prefetch=True)


def test_nvml_is_found_by_uuid_and_tells_who_holds_memory(fake_gpu, monkeypatch):
    running = [SimpleNamespace(pid=pid, usedGpuMemory=4 * GIB) for pid in (os.getpid(), -1)]
    log = []
    with monkeypatch.context() as patch:
        for name, fake in {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: log.append("shutdown"),
            "nvmlDeviceGetHandleByUUID": {"GPU-ab-12": "handle"}.__getitem__,
            "nvmlDeviceGetMemoryInfo": lambda handle: pynvml.c_nvmlMemory_t(used=8 * GIB),
            "nvmlDeviceGetComputeRunningProcesses": lambda handle: running,
        }.items():
            patch.setattr(pynvml, name, fake)
        patch.setattr(torch.cuda, "memory_allocated", lambda device: 3 * GIB)
        with gpu.open_nvml(SECOND_GPU) as nvml:
            assert nvml.used_bytes() == 8 * GIB
            seen = gpu.look_at_gpu(SECOND_GPU, nvml, own_bytes=GIB)
            del running[0]
            assert nvml.others_bytes() is None
    assert (seen.others_bytes, seen.leftover_bytes, log) == (4 * GIB, 2 * GIB, ["shutdown"])
    notes = device_notes(Training(small_model(), None, None, None, (), None), seen)
    assert [note.code for note in notes] == ["model-on-cpu", "gpu-shared", "gpu-leftovers"]


def test_a_missing_driver_is_quiet(fake_gpu, capfd):
    with gpu.open_nvml(SECOND_GPU) as nvml:
        assert gpu.look_at_gpu(SECOND_GPU, nvml, None).others_bytes is None
    assert capfd.readouterr() == ("", "")


@pytest.fixture
def timeline(monkeypatch):
    """A GPU whose clock only its own work advances."""
    host = Host(MEASURED_JOBS["tiles"])
    monkeypatch.setattr(time, "perf_counter", host.now)
    with host.gpu.installed():
        yield host.gpu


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
    monkeypatch.setattr(gpu_timing, "_profiled", lambda *_: 1e-5)

    def step():
        timeline.step(host, busy)

    def step_that_waits():
        timeline.step(host / 2, busy / 2)
        timeline.synchronize()
        timeline.step(host / 2, busy / 8)

    assert gpu_timing.busy_seconds(step, max(host, busy), CUDA) == pytest.approx(busy)
    assert gpu_timing.busy_seconds(step_that_waits, host + busy, CUDA) == 1e-5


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


def test_an_old_results_idle_figure_is_the_wait_for_data(tmp_path):
    document = json.loads(FIXTURE.read_text())
    for trial in document["trials"]:
        trial.update(gpu_idle=0.05, gpu_utilisation=0.4, gpu_memory_bytes=70 * GIB)
    document["work"]["device"] = "cuda:0"
    (tmp_path / "old.json").write_text(json.dumps(document))
    result = loadtune.Result.load(tmp_path / "old.json")
    for trial in record_of(result).trials:
        assert (trial.gpu_data_wait, trial.gpu_idle, trial.gpu_utilisation) == (0.05, None, 0.4)
    assert "5% waiting for data. Busy time, and so idle time: not measured" in flat(result)
    assert "70 GiB" in flat(result) and max(map(len, str(result).splitlines())) <= 80
    result.save(tmp_path / "new.json")
    assert loadtune.Result.load(tmp_path / "new.json") == result


class Sealed:
    """A batch whose tensor no walk can find."""

    __slots__ = ("get",)

    def __init__(self, tensor):
        self.get = lambda: tensor

    def to(self, device):
        return Sealed(self.get().to(device, non_blocking=True))


def test_a_copy_overlaps_the_step_but_never_one_that_could_read_its_memory(timeline):
    batches = (Sealed(torch.tensor(number).pin_memory()) for number in range(6))
    seen, step_ends = [], []
    for batch in OnDevice(batches, CopyStream(CUDA), lambda: True):
        seen.append(batch.get().item())
        assert timeline.main.free_at >= timeline.copies[len(seen) - 1][1], "it has arrived"
        timeline.step(0.001, 0.05)
        step_ends.append(timeline.main.free_at)
    assert seen == list(range(6))
    for number, (stream, copied) in list(enumerate(timeline.copies))[2:]:
        assert stream is not timeline.main
        assert step_ends[number - 2] < copied < step_ends[number - 1]


def test_trouble_with_the_next_batch_waits_for_its_turn(timeline):
    class NoRoomForTwo:
        def to(self, device):
            if timeline.current is not timeline.main:
                raise torch.OutOfMemoryError
            return "moved"

    def batches():
        yield from (NoRoomForTwo(), NoRoomForTwo())
        raise KeyError("third")

    arriving = OnDevice(batches(), CopyStream(CUDA), lambda: True)
    assert [next(arriving), next(arriving)] == ["moved", "moved"]
    with pytest.raises(KeyError):
        next(arriving)


def arrivals(loader):
    for batch in loader:
        time.sleep(0.05)
        yield batch


@needs_fork
@pytest.mark.parametrize(
    ("dataset", "readers"),
    [
        (Numbers(16), {"num_workers": 2}),
        (Numbers(16), {"threads": 2}),
        (Stream(16, shards=2), {"num_workers": 2}),
    ],
    ids=["workers", "threads", "iterable"],
)
def test_a_loader_copies_ahead_on_one_stream_for_life(fake_gpu, dataset, readers):
    loader = loadtune.DataLoader(dataset, 2, config=replace(PREFETCHED, **readers), device="cuda")
    for _ in range(3):
        assert sorted(torch.cat(list(arrivals(loader))).tolist()) == list(range(16))
    assert len(fake_gpu.streams) == 2
    assert {stream for stream, _ in fake_gpu.copies} == set(fake_gpu.streams)


@needs_fork
@pytest.mark.parametrize("readers", [{}, {"num_workers": 1}, {"threads": 2}])
def test_a_ready_batch_is_never_held_back_for_the_next(any_gpu, readers, tmp_path):
    class WaitsForTheLoop(Numbers):
        def read(self, index):
            deadline = time.monotonic() + 20
            while index and not (tmp_path / str(index - 1)).exists():
                assert time.monotonic() < deadline, "the loop never got the batch before"
                threading.Event().wait(0.005)
            return index

    config = replace(PREFETCHED, **readers)
    for batch in loadtune.DataLoader(WaitsForTheLoop(4), config=config, device="cuda"):
        (tmp_path / str(batch.item())).touch()
    assert len(list(tmp_path.iterdir())) == 4


def test_doubles_become_floats_on_mps_only():
    class Tracked(torch.Tensor):
        def to(self, target, **_):
            if isinstance(target, torch.dtype):
                return super().to(target)
            if target.type == "mps" and self.dtype == torch.float64:
                raise TypeError("the MPS framework doesn't support float64")
            return self

    batch = [torch.tensor([0.5], dtype=kind).as_subclass(Tracked) for kind in (float, int)]
    for device, kind in (("mps", torch.float32), ("cuda", torch.float64)):
        moved = devices.to_device(batch, torch.device(device))
        assert [part.dtype for part in moved] == [kind, torch.int64]


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
def test_on_mps_python_floats_arrive():
    (batch,) = loadtune.DataLoader([0.5, 1.5], 2, device="mps")
    assert batch.tolist() == [0.5, 1.5]


def test_pinning_happens_on_the_loaders_own_gpu(fake_gpu):
    batch = SimpleNamespace(pin_memory=lambda: str(fake_gpu.selected))
    loader = loadtune.DataLoader(
        Numbers(1), collate_fn=lambda _: batch, device=SECOND_GPU, config=Config(pin_memory=True)
    )
    assert list(loader) == ["cuda:1"]
    assert pinning_hazard(batch, SECOND_GPU).covers(Config(pin_memory=True))


@pytest.mark.filterwarnings("ignore:loadtune. this result comes from another machine")
def test_apply_delivers_what_was_measured_and_drops_nothing_in_silence(fake_gpu):
    best, plain = replace(PREFETCHED, threads=2), Config(threads=3)
    record = replace(
        record_of(loadtune.Result.load(FIXTURE)),
        best=Pick(config=best, speedup=2.0),
        without_device=Pick(config=plain, speedup=1.5),
    )
    result, loader = loadtune.Result(record), torch.utils.data.DataLoader(Numbers(64), 32)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "loadtune: device prefetch")
        twin = result.apply(loader, device="cuda")
        assert result.apply(twin).device == CUDA
    assert twin._runtime.options.pinned == best and len(list(twin)) == len(fake_gpu.copies) == 2
    with pytest.warns(UserWarning, match=r"runs 3 threads, 1\.50 times as fast.*device="):
        twin = result.apply(loader)
    assert twin._runtime.options.pinned == plain and len(list(twin)) == len(fake_gpu.copies) == 2
    with pytest.warns(UserWarning, match="needs a CUDA device"):
        loadtune.DataLoader(Numbers(), config=best)
    with pytest.raises(loadtune.LoadtuneError, match=r"model\.to"):
        result.apply(nn.Linear(1, 1), device="cuda")


@needs_fork
def test_a_whole_run_with_real_workers():
    with FakeGpu(copy=0.004, copy_pinned=0.0005).installed() as fake:
        result = tune(
            Numbers(4000, wait=0.02), device="cuda", train_step=lambda *_: fake.step(0.03, 0.002)
        )
    record = record_of(result)
    assert record.costs.copy >= 0.004 and record.costs.copy_pinned >= 0.0005
    assert result.config.num_workers > 0
    assert record.costs.step_busy == pytest.approx(0.002, rel=0.5)
    assert all(trial.gpu_idle > 0.5 and trial.gpu_launch_wait > 0 for trial in record.trials)
    assert "waiting for the host's launches" in flat(result)


def test_a_step_that_never_fits_is_one_clear_error(fake_gpu):
    def step(model, batch):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(loadtune.LoadtuneError, match="Lower the batch size"):
        tune(tensors(), train_step=step, device="cuda")


@pytest.mark.gpu
def test_on_hardware_the_figures_are_measured_and_state_is_kept():
    model = small_model().cuda()
    optimizer = torch.optim.Adam(model.parameters())
    before, streams = state_of(model, optimizer), torch.cuda.get_rng_state()
    result = tune(tensors(4096), model=model, step=loss_of, optimizer=optimizer)
    assert_same(state_of(model, optimizer), before)
    assert torch.equal(torch.cuda.get_rng_state(), streams)
    record = record_of(result)
    assert record.machine.gpu.name and record.costs.copy_pinned > 0
    assert all(0.5 < trial.gpu_idle <= 1 for trial in record.trials if not trial.error)
    assert "limit-launch" in codes(result)


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("size", [64, 4096])
def test_on_hardware_busy_time_agrees_with_the_profiler(size, waits):
    matrix = torch.rand(size, size, device="cuda")

    def step():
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
    ours = gpu_timing.busy_seconds(step, seconds, CUDA)
    assert ours == pytest.approx(gpu_timing._profiled(step, CUDA, 3), abs=0.15 * seconds)
    with torch.profiler.profile():
        assert gpu_timing.busy_seconds(step, seconds, CUDA) is None


@pytest.mark.gpu
def test_on_hardware_running_out_of_memory_loses_one_trial():
    failed = []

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


@pytest.mark.gpu
@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("readers", [{}, {"num_workers": 2}, {"threads": 2}])
def test_on_hardware_prefetched_batches_are_not_overwritten(readers, sealed):
    dataset = [torch.full((2**18,), float(index)) for index in range(64)]
    loader = loadtune.DataLoader(dataset, config=replace(PREFETCHED, **readers), device="cuda")
    if sealed:
        pinned = (Sealed(sample.pin_memory()) for sample in dataset)
        loader = (batch.get() for batch in OnDevice(pinned, CopyStream(CUDA), lambda: True))
    busy, sums = torch.rand(4096, 4096, device="cuda"), []
    for batch in loader:
        busy @ busy
        sums.append(batch.mean())
    assert torch.stack(sums).tolist() == list(range(64))
