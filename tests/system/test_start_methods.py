"""Windows and macOS start workers afresh. So can Linux, which is how these run here."""

import ast
import multiprocessing
import os
import signal
import sys
import time
import types

import numpy as np
import psutil
import pytest
import torch

import loadtune
from loadtune.system.process import start_methods
from tests import samples
from tests.cli import child
from tests.conftest import python
from tests.helpers import WRITES, codes, counts_tried, flat, found, hazards, screen, tune
from tests.probe.helpers import trials_given, tune_trying

METHODS = [name for name in multiprocessing.get_all_start_methods() if name != "fork"]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_guarded_script_gets_workers_and_leaves_nothing(script, method):
    path = script(f"""
        import multiprocessing, time, psutil, torch, loadtune

        class Slow(torch.utils.data.Dataset):
            def __init__(self): self.data = torch.zeros(10)
            def __len__(self): return 50_000
            def __getitem__(self, index):
                time.sleep(0.002)
                return self.data + index

        if __name__ == "__main__":
            print("work")
            dataset = Slow()
            step = lambda model, batch: time.sleep(0.008)
            result = loadtune.autotune(
                dataset, batch_size=4, train_step=step, budget=200,
                multiprocessing_context={method!r},
            )
            assert result.config.num_workers > 0, result
            assert not dataset.data.is_shared()
            assert psutil.Process().children() == [], psutil.Process().children()
            assert multiprocessing.get_start_method(allow_none=True) is None
    """)
    done = python(path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "work\n", "")


def test_a_script_with_no_guard_is_not_run_again(script, tmp_path):
    path = script("""
        import loadtune
        open("runs", "a").write("x")
        print(loadtune.autotune(list(range(64)), multiprocessing_context="spawn"))
        from loadtune.live.monitors import screen_cost
        from tests.samples import Numbers
        # Workers are worth a screen, whatever the clock says.
        screen_cost.weigh = lambda *_: (loadtune.Config(num_workers=2), True)
        loader = loadtune.DataLoader(Numbers(2000, wait=0.005), 4, multiprocessing_context="spawn")
        assert any("no-main-guard" in [f.code for f in loader.result.findings] for _ in loader)
    """)
    done = python(path, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert '__name__ == "__main__"' in " ".join(done.stdout.split())
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.parametrize(
    ("test", "guards"),
    [
        ("__name__ == '__main__'", True),
        ('"__main__" == __name__', True),
        ("__name__ in ('__main__',)", True),
        ("ready and __name__ == '__main__'", True),
        ("not __name__ != '__main__'", True),
        ("__name__ != '__main__'", False),
        ("ready or __name__ == '__main__'", False),
        ("__name__ in ('__main__', '__mp_main__')", False),
    ],
)
def test_what_counts_as_a_guard(test, guards):
    spans = start_methods._guarded_lines(ast.parse(f"if {test}:\n    work()"))
    assert spans == ([(2, 2)] if guards else [])


def test_a_class_from_a_notebook_is_named(monkeypatch):
    notebook = types.ModuleType("__main__")
    notebook.InCell = type("InCell", (samples.Numbers,), {"__module__": "__main__"})
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    result = tune(notebook.InCell(8), multiprocessing_context="spawn")
    assert "InCell is defined in a notebook" in flat(result)


def test_a_lambda_and_a_local_class_are_named():
    class Local(samples.Numbers):
        pass

    result = tune(samples.Numbers(8), collate_fn=lambda rows: rows, multiprocessing_context="spawn")
    assert "is a lambda" in found(result, "unpicklable-dataset").message
    assert counts_tried(result) == {0}
    assert "Local is defined inside" in screen(Local(), "spawn").hazards[0].finding.message


def test_a_global_set_under_the_guard(monkeypatch):
    monkeypatch.setattr(samples, "SCALE", 7)
    assert hazards(screen(samples.Scaled(), "spawn")) == {"samples-differ"}


def test_reading_in_this_process_changes_nothing(tmp_path):
    closed_over = np.zeros((64, 2))
    numbers = (index for index in range(9))

    class Local(samples.SharedFile):
        def read(self, index):
            closed_over[index] += 1
            self.data[index] += 1
            return super().read(index) + self.data[index]

    dataset = Local(tmp_path / "a")
    dataset.data = torch.zeros(64)
    result = tune(dataset, multiprocessing_context="spawn")
    assert "dataset-mutates" in codes(result)
    assert not closed_over.any() and not dataset.data.any() and dataset.file.tell() == 0

    class Once(torch.utils.data.IterableDataset):
        def __iter__(self):
            return numbers

    with pytest.raises(loadtune.LoadtuneError, match="uses up"):
        tune(Once(), multiprocessing_context="spawn")
    assert next(numbers) == 0


def tune_in_daemon():
    result = tune_trying(samples.Numbers(16, wait=0.005), loadtune.Config(num_workers=2))
    return result.config.num_workers, codes(result)


@pytest.mark.fork
def test_a_daemon_process_stays_at_0():
    with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, (1,)) as pool:
        workers, seen = pool.apply(tune_in_daemon)
    assert workers == 0 and "daemon-process" in seen


SLOW = """
    import time, torch
    class Slow(torch.utils.data.Dataset):
        def __len__(self): return 100_000
        def __getitem__(self, index):
            worker = torch.utils.data.get_worker_info()
            if worker and worker.num_workers > 2:
                open("stuck", "w").close()
                time.sleep(100)
            time.sleep(0.002)
            return index
"""


def children_once_stuck(process, folder):
    while not (folder / "stuck").exists():
        assert process.is_alive()
        time.sleep(0.02)
    return psutil.Process(process.pid).children(recursive=True)


def still_running(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(runs, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(runs, processes))


@pytest.mark.fork
def test_ctrl_c_prints_the_finished_trials(script, tmp_path, monkeypatch):
    monkeypatch.setattr("loadtune.probe.trials.loader._LEAST_TIMEOUT_SECONDS", 100)
    command = "tune", f"{script(SLOW, 'slow.py')}:Slow", "--budget", 200, "--ignore", "writes-files"
    with (
        trials_given(loadtune.Config(num_workers=3)),
        child.started(*command, folder=tmp_path, cwd=tmp_path) as process,
    ):
        started = children_once_stuck(process, tmp_path)
        os.kill(process.pid, signal.SIGINT)
        process.join(60)
    out, err = ((tmp_path / name).read_text("utf-8") for name in ("stdout", "stderr"))
    assert (process.exitcode, err) == (130, "")
    assert "0 workers *=" in out and "interrupted" in out
    assert still_running(started) == []


@pytest.mark.fork
def test_no_child_outlives_a_killed_parent(tmp_path):
    def read(index):
        (tmp_path / "stuck").touch()
        time.sleep(100)

    def tune_until_killed():
        torch.set_num_threads(1)
        tune(samples.Reads(read), ignore=WRITES, budget=200)

    parent = multiprocessing.get_context("fork").Process(target=tune_until_killed)
    parent.start()
    try:
        started = children_once_stuck(parent, tmp_path)
    finally:
        parent.kill()
        parent.join()
    assert started and still_running(started) == []
