"""What measuring on a GPU does to the user's process."""

import gc
import mmap
import multiprocessing
import os
import threading
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import loadtune
from loadtune.cli.main import main
from loadtune.measure.gpu_steps import GpuStepTimer
from loadtune.system.accelerator import devices
from tests.conftest import python
from tests.gpu.test_batches import LONG_KERNEL
from tests.helpers import BRIEF, flat, screen, tensors, tune
from tests.probe.helpers import tune_quickly
from tests.samples import Numbers


def test_a_step_may_end_on_another_stream_than_it_began_on(any_gpu):
    gpu_timer = GpuStepTimer()
    other = torch.cuda.Stream()
    gpu_timer.device = torch.device("cuda", 0)
    torch.cuda._sleep(4 * LONG_KERNEL)
    gpu_timer.step_begins()
    with torch.cuda.stream(other):
        gpu_timer.step_ended(0.001)
        other.record_event().synchronize()
        gpu_timer.step_begins()
        gpu_timer.step_ended(0.001)
    torch.cuda.synchronize()
    gpu_timer.epoch_ended()
    assert 0 <= gpu_timer.all_seconds < 0.1


def test_an_allocator_that_keeps_no_statistics_ends_nothing(any_gpu, monkeypatch):
    def refuse(device=None):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    model = nn.Linear(8, 3).to("cuda")
    monkeypatch.setattr(torch.cuda, "memory_allocated", refuse)
    monkeypatch.setattr(torch.cuda, "memory_reserved", refuse)
    assert devices.gpu_in_use() == torch.device("cuda", 0)
    loader = loadtune.DataLoader(tensors(), 8)
    assert len([model(inputs.to("cuda")) for inputs, _ in loader]) == 8
    assert "own inspection" not in flat(loader.result)
    result = tune_quickly(tensors(), model=model, allow="sample_cache")
    assert result.to_dict()["machine"]["gpu"]["leftover_bytes"] is None


ON_THE_CPU = """
list(loadtune.DataLoader(range(8), 2, device="cpu"))
model = torch.nn.Identity()
result = loadtune.autotune(range(8), model=model, train_step=max_of, device="cpu", max_workers=0)
assert "model-on-cpu" in [finding.code for finding in result.findings]
"""


def test_asking_for_the_cpu_leaves_the_driver_alone(fake_gpu):
    exec(ON_THE_CPU, {"loadtune": loadtune, "torch": torch, "max_of": lambda _, batch: batch.max()})
    assert not fake_gpu.has_driver


@pytest.mark.gpu
@pytest.mark.fork
def test_on_hardware_a_fork_can_use_cuda_after_work_on_the_cpu(script):
    text = "import os, loadtune, torch\nmax_of = lambda _, batch: batch.max()" + ON_THE_CPU
    text += "if not os.fork():\n    print(torch.ones(1, device='cuda').item(), flush=True)\n"
    text += "    os._exit(0)\nos.wait()\n"
    done = python(script(text))
    assert done.stdout.split() == ["1.0"], done.stderr


@pytest.mark.gpu
def test_on_hardware_another_gpu_is_the_only_one_with_a_context(script):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    path = script("""
        import time, loadtune, torch
        config = loadtune.Config(threads=1, pin_memory=True, device_prefetch=True)
        for batch in loadtune.DataLoader(range(8), 2, config=config, device="cuda:1"):
            time.sleep(0.05)
        print(torch._C._cuda_hasPrimaryContext(0))
    """)
    done = python(path)
    assert done.stdout.split() == ["False"], done.stderr


KEPT_UNTIL_EXIT = """
import atexit, contextlib, sys, loadtune, torch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as Iterator
from simulation.fake_gpu import FakeGpu

def start_as_torch_2_11_does(iterator, loader, start=Iterator.__init__):
    start(iterator, loader)
    for worker in iterator._workers:
        atexit.register(lambda worker: print("waits" if worker.is_alive() else "ends"), worker)

Iterator.__init__ = start_as_torch_2_11_does
config = loadtune.Config(num_workers=2, pin_memory=True, persistent_workers=True)
with FakeGpu().installed() if sys.argv[1] == "True" else contextlib.nullcontext():
    loaders = [loadtune.DataLoader(range(8), 2, config=config) for _ in range(2)]
    assert all(len(list(loader)) == 4 for loader in loaders)
"""


@pytest.mark.fork
def test_a_script_does_not_wait_for_pinned_persistent_workers_at_exit(any_gpu, script):
    done = python(script(KEPT_UNTIL_EXIT), any_gpu is not None)
    assert done.stdout.split() == ["ends"] * 4 and not done.returncode, done.stderr


@pytest.mark.fork
def test_workers_that_torch_keeps_for_the_exit_keep_no_descriptor(any_gpu):
    def run_and_close():
        config = loadtune.Config(num_workers=2, pin_memory=True, persistent_workers=True)
        threads = set(threading.enumerate())
        loader = loadtune.DataLoader(range(8), 2, config=config)
        list(loader)
        kept.extend(multiprocessing.active_children())
        loader.close()
        # Each queue's thread closes its pipe as it ends.
        for thread in set(threading.enumerate()) - threads:
            if thread.name == "QueueFeederThread":
                thread.join(10)

    def pipes():
        gc.collect()
        links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
        return sum(Path(link).is_fifo() for link in links)

    kept = []
    run_and_close()
    before = pipes()
    run_and_close()
    assert len(kept) == 4 and pipes() <= before


@pytest.mark.slow
@pytest.mark.fork
@pytest.mark.parametrize("has_descriptor", [True, False])
def test_shared_memory_of_over_two_gib_gets_workers(has_descriptor):
    if psutil.virtual_memory().available < 12 * 2**30:
        pytest.skip("needs 12 GiB of memory")
    memory = mmap.mmap(-1, 2**31 + 2**27)
    rows = torch.frombuffer(memory, dtype=torch.uint8).view(-1, 2**10)
    verdict = screen(
        torch.utils.data.TensorDataset(rows.share_memory_() if has_descriptor else rows)
    )
    assert verdict.stop is None and not verdict.hazards


class Blocks(Numbers):
    def read(self, index):
        return torch.zeros(2**17 + 1)


def test_tuning_leaves_no_memory_pinned(any_gpu):
    def pinned_bytes():
        stats = torch.cuda.host_memory_stats()
        return stats.get("reserved_bytes.current", stats["allocated_bytes.current"])

    torch.ones(1).pin_memory()
    gc.collect()
    before = pinned_bytes()
    result = tune(Blocks(32), device="cuda", max_workers=1, budget=BRIEF)
    assert result.to_dict()["costs"]["copy_pinned"] and pinned_bytes() <= before


def test_an_accelerator_that_cannot_allocate_is_passed_over(monkeypatch, script, capsys):
    def stop(data, **arguments):
        raise loadtune.LoadtuneError(f"on {next(arguments['model'].parameters()).device}")

    # Some macOS machines report MPS, and then fail as one that has none does.
    monkeypatch.setattr(devices, "accelerator", lambda: torch.device("ipu"))
    monkeypatch.setattr("loadtune.cli.demo.write_crops", lambda *_: None)
    monkeypatch.setattr("loadtune.cli.demo.ImageFiles", lambda *_: Classes(8))
    monkeypatch.setattr("loadtune.cli.demo.autotune", stop)
    assert main(["demo"]) == 2
    assert "on cpu" in capsys.readouterr().err


class Classes(Numbers):
    classes = ("one", "other")
