"""What NVML tells of a GPU, with a stand-in for the driver."""

import os
from types import SimpleNamespace

import pynvml
import torch

from loadtune.probe.step.device_notes import device_notes
from loadtune.probe.step.training import Training
from loadtune.system.accelerator import gpu
from simulation.fake_gpu import GIB
from tests.helpers import (
    small_model,
)

CUDA = torch.device("cuda")
SECOND_GPU = torch.device("cuda:1")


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
