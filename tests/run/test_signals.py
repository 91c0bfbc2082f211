"""However a script ends under `loadtune run`, it ends as it would alone, and the report is kept."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from loadtune.cli.main import main
from tests.cli import child
from tests.conftest import environment, python
from tests.helpers import flat

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

WAITS = """
import ctypes, os, signal, sys, time
{setup}
print("ready", flush=True)
{wait}
"""
SLEEP = "while not globals().get('stop'): time.sleep(0.01)"
# A lock that is taken twice: C code that no signal ends, as in a collective.
STUCK = (
    "lock = ctypes.create_string_buffer(256)\nwhile 1: ctypes.CDLL(None).pthread_mutex_lock(lock)"
)
HANDLER = "def handle(*_):\n    print('handled', flush=True)\n    {}\nsignal.signal(15, handle)"


@pytest.fixture
def started(tmp_path):
    jobs = []

    def start(path, *options):
        command = [sys.executable, "-m", "loadtune", "run", "--json", "r.json", *options, str(path)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        job = subprocess.Popen(
            command, cwd=tmp_path, env=environment(), start_new_session=True, **pipes
        )
        jobs.append(job)
        assert job.stdout.readline() == "ready\n"
        return job

    yield start
    for job in jobs:
        # Under a fork server, torch's own workers outlive a script that is killed.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(job.pid, signal.SIGKILL)
        job.communicate()


def saved(folder):
    return json.loads((folder / "r.json").read_text())


@pytest.mark.parametrize(
    ("setup", "wait", "code", "printed", "words"),
    [
        ("", SLEEP, -15, "", "was ended by SIGTERM"),
        ("", STUCK, -15, "", "was ended by SIGTERM"),
        ("signal.set_wakeup_fd(-1)", SLEEP, -15, "", "was ended by SIGTERM"),
        (HANDLER.format("sys.exit(7)"), SLEEP, 7, "handled\n", "exited with code 7"),
        (HANDLER.format("os._exit(9)"), SLEEP, 9, "handled\n", "exited with code 9"),
        (
            HANDLER.format("signal.signal(15, signal.SIG_DFL); os.kill(os.getpid(), 15)"),
            *(SLEEP, -15, "handled\n", "was ended by SIGTERM"),
        ),
        # The first signal asks nicely, and only a second would kill.
        (
            HANDLER.format("signal.signal(15, signal.SIG_DFL); globals().update(stop=1)"),
            *(f"{SLEEP}\ntime.sleep(1)", 0, "handled\n", "exited with code 0 after SIGTERM"),
        ),
    ],
    ids=["default", "stuck in C", "own wake-up", "exit", "_exit", "kills itself", "carries on"],
)
def test_sigterm(script, started, tmp_path, setup, wait, code, printed, words):
    job = started(script(WAITS.format(setup=setup, wait=wait)))
    job.terminate()
    output, errors = job.communicate(timeout=60)
    assert (job.returncode, output) == (code, printed)
    assert flat(errors).count(words) == 1 and saved(tmp_path)["run"]["ending"] != "running"


def test_the_script_and_its_children_see_their_signals_as_they_would_alone(script):
    path = script("""
        import multiprocessing, signal, threading, time
        print(signal.getsignal(15), signal.signal(15, print), signal.signal(15, signal.SIG_DFL))
        print(threading.active_count(), signal.pthread_sigmask(signal.SIG_BLOCK, []))
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(200,))
            child.start(), child.terminate(), child.join()
            print(child.exitcode)
    """)
    watched = python("-m", "loadtune", "run", path)
    assert (watched.returncode, watched.stdout) == (0, python(path).stdout)
    assert flat(watched.stderr).count("took no batch") == 1


TRAINS = """
    import time, torch
    if __name__ == "__main__":
        for number, _ in enumerate(torch.utils.data.DataLoader(range(10**6), num_workers=2)):
            time.sleep(0.01)
            if number == 20: print("ready", flush=True)
"""


def test_a_signal_to_the_whole_job_ends_the_workers_too(script, started, tmp_path):
    job = started(script(TRAINS), "--html", "r.html")
    os.killpg(job.pid, signal.SIGTERM)
    errors = job.communicate(timeout=60)[1]
    assert job.returncode == -15 and flat(errors).count("was ended by SIGTERM") == 1
    assert saved(tmp_path)["loaders"][0]["delivered_batches"] > 20
    assert "was ended by SIGTERM" in (tmp_path / "r.html").read_text(encoding="utf-8")


def wait_until(condition, job):
    while not condition():
        assert job.is_alive()
        time.sleep(0.01)


def test_a_killed_job_leaves_a_snapshot(script, tmp_path, capsys, monkeypatch):
    def has_begun():
        return output.exists() and "ready" in output.read_text()

    def has_saved_batches():
        # Each read must find a whole file of this job's.
        return sum(spent["batches"] for spent in saved(tmp_path)["run"]["loaders"]) >= 5

    monkeypatch.setattr("loadtune.run.snapshots._SHORTEST_INTERVAL", 0.1)
    monkeypatch.setattr("loadtune.run.snapshots._INTERVAL_PER_COST", 1)
    (tmp_path / "r.json").write_text("an earlier job's")
    output = tmp_path / "stdout"
    command = "run", "--json", tmp_path / "r.json", script(TRAINS)
    with child.started(*command, folder=tmp_path) as job:
        wait_until(has_begun, job)
        wait_until(has_saved_batches, job)
        child.kill(job)
    assert job.exitcode == -signal.SIGKILL
    assert main(["show", str(tmp_path / "r.json")]) == 0
    report = flat(capsys.readouterr().out)
    assert "at this snapshot, and had not ended" in report and "train.py:4" in report


@pytest.mark.parametrize(("own", "code"), [(0, 2), (5, 5)])
def test_a_report_that_cannot_be_saved_is_printed_and_hides_no_failure(script, tmp_path, own, code):
    (tmp_path / "out").mkdir()
    path = script(f"import shutil, sys; shutil.rmtree('out'); sys.stderr.close(); sys.exit({own})")
    done = python("-m", "loadtune", "run", "--json", "out/r.json", path, cwd=tmp_path)
    assert done.returncode == code and "ran for" in done.stderr and "Cannot write" in done.stderr


@pytest.mark.slow
def test_ranks_keep_their_own_files_and_the_slow_one_is_named(script, tmp_path):
    path = script("""
        import os, time, torch
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 40
            def __getitem__(self, index):
                time.sleep(0.1 * int(os.environ["RANK"]))
                return index
        torch.distributed.init_process_group("gloo")
        for batch in torch.utils.data.DataLoader(Data()):
            time.sleep(0.01)
            torch.distributed.all_reduce(batch)
        torch.distributed.destroy_process_group()
    """)
    launcher = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1"
    command = [*launcher.split(), "-m", "loadtune", "run", "--json", "r.json", path.name]
    done = python(*command, cwd=tmp_path)
    report = flat(done.stderr)
    assert done.returncode == 0 and report.count("Where the time went") == 1
    assert "Rank 1, on " in report and "holds the others back" in report
    other = json.loads((tmp_path / "r.rank1.json").read_text())["run"]
    assert (saved(tmp_path)["run"]["rank"], other["rank"]) == (0, 1)
    assert other["loaders"][0]["waiting_seconds"] > 3.9


def test_ranks_of_another_launcher_keep_their_own_files(script, tmp_path):
    reports = []
    for rank in "01":
        variables = {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": "2"}
        command = "-m", "loadtune", "run", "--json", "r.json", script("")
        reports.append(flat(python(*command, cwd=tmp_path, env=variables).stderr))
    assert sorted(path.name for path in tmp_path.glob("*.json")) == ["r.json", "r.rank1.json"]
    assert "The other 1 rank: not measured" in reports[0] and reports[1] == ""
