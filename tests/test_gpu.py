"""GPU logic against fakes shaped like the real APIs; then, where there is one, on hardware."""

import contextlib
import os
import time
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import torch

import loadtune
from loadtune import Config
from loadtune.loader.to_device import OnDevice
from loadtune.probe.device_notes import device_notes
from loadtune.probe.training import Training
from loadtune.records.record import Gpu
from loadtune.result import record_of
from loadtune.screen.narrowing import pinning_hazard
from loadtune.system import devices, gpu
from tests.conftest import FIXTURE
from tests.helpers import assert_same, loss_of, small_model, state_of, tensors, tune
from tests.samples import Numbers

SECOND_GPU, GIB = torch.device("cuda:1"), 2**30


class FakeCuda:
    """Events happen at `self.clock`, in milliseconds. Everything is written to `self.log`."""

    def __init__(self, monkeypatch):
        self.clock, self.log, self.active = 0.0, [], "main"
        cuda = self

        class Event:
            def __init__(self, enable_timing=False):
                self.at = None

            def record(self, stream):
                self.at = cuda.clock

            def synchronize(self):
                cuda.log.append("sync")

            def elapsed_time(self, other):
                return other.at - self.at

        class Stream:
            def __init__(self, device, name="side"):
                self.name = name

            def record_event(self):
                return f"event after {cuda.log[-1]}"

            def wait_event(self, event):
                cuda.log.append(f"{self.name} waits for {event}")

        properties = SimpleNamespace(uuid="ab-12", name="Fake GPU", total_memory=16 * GIB)
        for name, fake in {
            "Event": Event,
            "Stream": Stream,
            "current_stream": lambda device: Stream(device, "main"),
            "stream": lambda stream: self._with(stream.name),
            "device": lambda device: self._with(str(device)),
            "get_device_properties": lambda device: properties,
            "memory_allocated": lambda device: 3 * GIB,
        }.items():
            monkeypatch.setattr(torch.cuda, name, fake)

    @contextlib.contextmanager
    def _with(self, name):
        previous, self.active = self.active, name
        yield
        self.active = previous


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


def test_idle_time_is_read_afterwards_with_one_sync(cuda):
    meter = gpu.IdleMeter(SECOND_GPU)
    for idle in (500, 10, 10, 10):
        meter.mark()
        cuda.clock += idle
        meter.mark()
        cuda.clock += 30
    meter.mark()
    assert cuda.log == []
    assert meter.idle_share(1, 4) == 0.25 and cuda.log == ["sync"]
    assert meter.idle_share(4, 4) is None


def test_nvml_is_found_by_uuid_and_tells_who_holds_memory(cuda, monkeypatch):
    running = [SimpleNamespace(pid=pid, usedGpuMemory=4 * GIB) for pid in (os.getpid(), -1)]
    for name, fake in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: cuda.log.append("shutdown"),
        "nvmlDeviceGetHandleByUUID": {"GPU-ab-12": "handle"}.__getitem__,
        "nvmlDeviceGetUtilizationRates": lambda handle: pynvml.c_nvmlUtilization_t(gpu=40),
        "nvmlDeviceGetMemoryInfo": lambda handle: pynvml.c_nvmlMemory_t(used=8 * GIB),
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: running,
    }.items():
        monkeypatch.setattr(pynvml, name, fake)
    with gpu.open_nvml(SECOND_GPU) as nvml:
        assert (nvml.utilisation(), nvml.used_bytes()) == (0.4, 8 * GIB)
        seen = gpu.look_at_gpu(SECOND_GPU, nvml, own_bytes=GIB)
        del running[0]
        assert nvml.others_bytes() is None
    assert (seen.others_bytes, seen.leftover_bytes, cuda.log) == (4 * GIB, 2 * GIB, ["shutdown"])
    monkeypatch.setattr(devices, "accelerator", lambda: torch.device("cuda"))
    notes = device_notes(Training(small_model(), None, None, None, (), None), seen)
    assert [note.code for note in notes] == ["model-on-cpu", "gpu-shared", "gpu-leftovers"]


def test_a_missing_driver_is_quiet(cuda, monkeypatch, capfd):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    with gpu.open_nvml(SECOND_GPU) as nvml:
        assert gpu.look_at_gpu(SECOND_GPU, nvml, None).others_bytes is None
    assert capfd.readouterr() == ("", "")


def test_prefetch_copies_one_batch_ahead_and_guards_its_memory(cuda):
    class Tracked(torch.Tensor):
        device = SECOND_GPU

        def to(self, device, non_blocking):
            cuda.log.append(f"copy {self.item():.0f} on {cuda.active}")
            return self

        def record_stream(self, stream):
            cuda.log.append(f"keep {self.item():.0f} for {stream.name}")

    def batches():
        yield from ({"x": [torch.tensor(number).as_subclass(Tracked)]} for number in range(2))
        raise KeyError("third")

    arriving = OnDevice(batches(), SECOND_GPU, lambda: True)
    assert next(arriving)["x"][0].item() == 0
    assert cuda.log == [
        "copy 0 on side",
        "main waits for event after copy 0 on side",
        "keep 0 for main",
        "copy 1 on side",
    ]
    assert next(arriving)["x"][0].item() == 1
    with pytest.raises(KeyError):
        next(arriving)


def test_pinning_happens_on_the_loaders_own_gpu(cuda, monkeypatch):
    monkeypatch.setattr(devices, "accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    batch = SimpleNamespace(pin_memory=lambda: cuda.active)
    loader = loadtune.DataLoader(
        Numbers(1), collate_fn=lambda _: batch, device=SECOND_GPU, config=Config(pin_memory=True)
    )
    assert list(loader) == ["cuda:1"]
    assert pinning_hazard(batch, SECOND_GPU).covers(Config(pin_memory=True))


def test_a_whole_run_on_a_pretend_gpu(cuda, monkeypatch):
    """The meta device stands in for the GPU's memory."""
    monkeypatch.setattr(devices, "can_pin", lambda device: device is not None)
    monkeypatch.setattr(devices, "has_streams", lambda device: device is not None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self, *device: self)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: None)
    monkeypatch.setattr(type(cuda), "clock", property(lambda _: 1000 * time.perf_counter()), False)
    cuda.log.append("start")
    result = tune(Numbers(16, wait=0.005), device="meta", train_step=lambda *_: time.sleep(0.002))
    record = record_of(result)
    assert record.costs.copy > 0 and record.costs.copy_pinned > 0
    assert record.trials[0].gpu_idle > 0.3
    assert "idle" in str(result) and "pinned," in str(result)


def test_gpu_figures_fit_80_columns():
    record = record_of(loadtune.Result.load(FIXTURE))
    figures = {"gpu_idle": 0.5, "gpu_utilisation": 0.4, "gpu_memory_bytes": 70 * GIB}
    record = replace(
        record,
        machine=replace(record.machine, gpu=Gpu(name="Fake GPU", memory_bytes=80 * GIB)),
        trials=tuple(replace(trial, **figures) for trial in record.trials),
    )
    text = str(loadtune.Result(record))
    assert "70 GiB" in text and max(map(len, text.splitlines())) <= 80


@pytest.mark.gpu
def test_on_hardware_the_figures_are_measured_and_state_is_kept():
    model = small_model().cuda()
    optimizer = torch.optim.Adam(model.parameters())
    before, streams = state_of(model, optimizer), torch.cuda.get_rng_state()
    record = record_of(tune(tensors(512), model=model, step=loss_of, optimizer=optimizer))
    assert_same(state_of(model, optimizer), before)
    assert torch.equal(torch.cuda.get_rng_state(), streams)
    assert record.machine.gpu.name and record.costs.copy_pinned > 0
    assert all(0 <= trial.gpu_idle <= 1 and trial.gpu_memory_bytes for trial in record.trials)


@pytest.mark.gpu
@pytest.mark.parametrize("readers", [{}, {"num_workers": 2}, {"threads": 2}])
def test_on_hardware_prefetched_batches_are_not_overwritten(readers):
    dataset = [torch.full((2**18,), float(index)) for index in range(64)]
    config = Config(pin_memory=True, device_prefetch=True, **readers)
    busy, sums = torch.rand(4096, 4096, device="cuda"), []
    for batch in loadtune.DataLoader(dataset, config=config, device="cuda"):
        busy @ busy
        sums.append(batch.mean())
    assert torch.stack(sums).tolist() == list(range(64))
