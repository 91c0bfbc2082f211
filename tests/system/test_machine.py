"""Limits of the machine, and each private name that loadtune leans on."""

import os
import re
import signal

import numpy as np
import pytest
import torch

from loadtune.system import limits, machine, torch_internals
from loadtune.system.interrupts import ctrl_c_deferred
from loadtune.system.process.workers import NOTHING, OutOfTime, WorkerPool
from loadtune.system.rng import BorrowedRngs, seed_rngs
from tests.conftest import ROOT
from tests.helpers import draw_all, seed_all
from tests.samples import Numbers

GIB = 2**30
CGROUPS = {
    "v2, set on a parent": {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/step/cpu.max": "max 100000",
        "sys/fs/cgroup/job/cpu.max": "150000 100000",
        "sys/fs/cgroup/job/memory.max": str(GIB),
        "sys/fs/cgroup/job/memory.current": str(GIB),
        "sys/fs/cgroup/job/memory.stat": f"anon 5\ninactive_file {GIB // 4}",
    },
    "v1, in a container": {
        "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "150000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": str(GIB),
        "sys/fs/cgroup/memory/memory.usage_in_bytes": str(3 * GIB // 4),
    },
}


@pytest.mark.parametrize("layout", CGROUPS)
def test_cgroup_limits(tmp_path, layout):
    assert limits.cpu_quota(tmp_path) is None
    for name, text in CGROUPS[layout].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.cpu_quota(tmp_path) == 1.5
    assert limits.memory_free(tmp_path) == GIB // 4


@pytest.mark.parametrize(
    ("variables", "allowed", "quota", "cores"),
    [
        ({}, 64, None, 64),
        ({}, 64, 2.5, 2.5),
        ({"LOCAL_WORLD_SIZE": "4"}, 64, None, 16),
        ({"LOCAL_WORLD_SIZE": "4"}, 8, None, 2),
        ({"SLURM_CPUS_PER_TASK": "6"}, 64, None, 6),
        ({"SLURM_CPUS_PER_TASK": "12", "LOCAL_WORLD_SIZE": "4"}, 64, None, 3),
        ({"SLURM_CPUS_ON_NODE": "10", "SLURM_CPUS_PER_TASK": "?"}, 64, None, 10),
        ({"SLURM_CPUS_PER_TASK": "8", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 8, None, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "2"}, 64, None, 32),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 64, None, 16),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 16, None, 16),
        ({"MPI_LOCALNRANKS": "8"}, 64, None, 8),
    ],
)
def test_usable_cores(monkeypatch, variables, allowed, quota, cores):
    for name in ("LOCAL_WORLD_SIZE", "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", *variables):
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr(machine.os, "cpu_count", lambda: 64)
    monkeypatch.setattr(machine, "allowed_cores", lambda: frozenset(range(allowed)))
    monkeypatch.setattr(limits, "cpu_quota", lambda: quota)
    assert machine.look_at_machine("fork").cores == cores


def test_lending_the_generators_leaves_them_exactly_as_they_were():
    def run(side):
        seed_all(0)
        draws = []
        for _ in range(5):
            for _ in range(2 if side else 0):
                with side:
                    seed_rngs(2**40)
                    np.random.randn()
            draws.append(draw_all())
        return draws

    assert run(BorrowedRngs()) == run(None)


def test_a_deferred_ctrl_c_arrives_afterwards():
    reached = []
    with pytest.raises(KeyboardInterrupt), ctrl_c_deferred():
        signal.raise_signal(signal.SIGINT)
        reached.append(True)
    assert reached and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.fork
def test_a_wait_for_workers_can_be_given_up_and_resumed():
    workers = WorkerPool(Numbers(2, wait=0.5), method="fork", seed=0, num_workers=1)
    workers.start_epoch()
    assert workers.take(0.0) is NOTHING
    assert workers.take(60) == 0
    workers.close()


@pytest.mark.fork
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_start_that_is_cut_short_ends_quietly(monkeypatch):
    workers = WorkerPool(Numbers(), method="fork", seed=0, num_workers=3)
    monkeypatch.setattr("time.perf_counter", lambda: len(workers.pids))
    with pytest.raises(OutOfTime):
        workers.start_epoch(deadline=0.5)
    monkeypatch.undo()
    assert len(workers.pids) == 1
    workers.close()


@pytest.mark.fork
def test_worker_pids():
    batches = iter(torch.utils.data.DataLoader(Numbers(), num_workers=2))
    assert len(set(torch_internals.worker_pids(batches))) == 2


def test_compiled_modules_are_recognised_and_can_be_uncompiled():
    module = torch.nn.Linear(2, 2)
    assert not torch_internals.is_compiled(module)
    assert torch_internals.is_compiled(torch.compile(module))
    module.compile()
    assert torch_internals.is_compiled(module)
    torch_internals.set_compiled_call(module, lambda x: "replaced")
    assert (
        module(None) == "replaced" and torch_internals.call_eagerly(module, torch.ones(2)).ndim == 1
    )
    torch_internals.set_compiled_call(module, None)
    assert not torch_internals.is_compiled(module)
    module.forward = torch.compile(module.forward)
    assert torch_internals.is_compiled(module)


def test_pinning_follows_the_stock_rules():
    class Own:
        def pin_memory(self):
            return "pinned"

    assert torch_internals.pin_batch({"a": [Own(), "text"]}) == {"a": ["pinned", "text"]}


def test_torchs_private_modules_are_named_in_one_place():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    users = [
        path.name for path in (ROOT / "loadtune").rglob("*.py") if private.search(path.read_text())
    ]
    assert users == ["torch_internals.py"]


def test_a_save_is_announced_before_its_file_is_opened(tmp_path):
    heard = []
    with torch_internals.saves_announced(lambda path: heard.append(os.path.exists(path))):
        torch.save(1, tmp_path / "a")
    torch.save(1, tmp_path / "b")
    assert heard == [False] and torch.load(tmp_path / "a") == 1


def test_function_modes_are_counted():
    with torch.device("meta"):
        assert torch_internals.mode_depth() == 1
    assert torch_internals.mode_depth() == 0


def test_a_modules_tables_hold_its_parameters_layers_and_hooks():
    module = torch.nn.Sequential(layer := torch.nn.Identity())
    module.weight = torch.nn.Parameter(torch.ones(1))
    module.register_forward_hook(print)
    tables = (vars(module)[name] for name in torch_internals.module_table_names())
    held = {id(value) for table in tables if table for value in table.values()}
    assert held == {id(layer), id(module.weight), id(print)}


def test_the_compilers_modules_are_known():
    assert torch_internals.is_compiler_module(type(torch.compile(torch.nn.Identity())).__module__)
    assert not torch_internals.is_compiler_module(torch.nn.Identity.__module__)
