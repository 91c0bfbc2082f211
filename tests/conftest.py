import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

# Before torch loads OpenMP. On a busy machine, threads that spin stall a step for a time slice.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import psutil
import pytest
import torch
from hypothesis import HealthCheck, settings

from loadtune.cache.decode import decoding
from loadtune.live import dataset_memo
from loadtune.search.online import Controller
from loadtune.system.process.fork import can_isolate
from loadtune.system.process.start_methods import start_method
from simulation.fake_gpu import FakeGpu
from simulation.simulator import MEASURED_JOBS, Host

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent
FIXTURE = ROOT / "tests" / "fixtures" / "format_1.json"
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--nproc-per-node",
    "2",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
)


def pytest_addoption(parser):
    parser.addoption("--start-method", help="run as on a system whose default this is")


def pytest_configure(config):
    # A shell starts its background jobs deaf to Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if method := config.getoption("--start-method"):
        multiprocessing.set_start_method(method, force=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the libraries makes no garbage, and the collector would search them many times."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        uses_one = {"fake_gpu", "timeline", "any_gpu"} & set(item.fixturenames)
        if uses_one and not item.get_closest_marker("gpu"):
            item.add_marker("stand_in")


def pytest_runtest_setup(item):
    if item.get_closest_marker("fork") and not can_isolate(start_method(None)):
        pytest.skip("needs fork as the start method, on Linux")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", autouse=True)
def older_objects_frozen():
    """Spares each full collection the libraries' half a million objects, which take it 0.3 s."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()
    # A later test's children must not inherit this one's garbage, some of which aborts them.
    gc.collect()


@pytest.fixture
def one_thread():
    """On a busy machine, torch's threads wait for each other, and a short step becomes long."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def no_moves(monkeypatch):
    """A live loader keeps its settings, which on a busy machine it may leave at any batch."""
    monkeypatch.setattr(Controller, "decide", lambda *_: None)


@pytest.fixture
def fake_gpu():
    with FakeGpu().installed() as gpu:
        yield gpu


@pytest.fixture
def timeline(monkeypatch):
    """A GPU whose clock only its own work advances."""
    host = Host(MEASURED_JOBS["tiles"])
    monkeypatch.setattr(time, "perf_counter", host.now)
    with host.gpu.installed():
        yield host.gpu


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_gpu(request):
    """Runs a test on the stand-in, which this gives; and again on hardware, with None."""
    return request.getfixturevalue("fake_gpu") if request.param == "stand-in" else None


def children():
    """multiprocessing's own helpers stay once any stock loader has spawned."""
    found = []
    for child in psutil.Process().children(recursive=True):
        try:
            command = " ".join(child.cmdline())
            # A fork server's children have its command line.
            is_server = "forkserver import main" in command and child.ppid() == os.getpid()
        except psutil.Error:
            command, is_server = "zombie", False
        if "resource_tracker" not in command and not is_server:
            found.append(child)
    return found


@pytest.fixture(autouse=True)
def no_earlier_loader():
    dataset_memo.forget_all()
    decoding._common.clear()


@pytest.fixture(autouse=True)
def no_process_left_behind():
    before = set(children())
    yield
    if set(children()) - before:
        gc.collect()
        assert set(children()) - before == set()


def environment(**extra):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path} | extra


def python(*arguments, cwd=None, env=None, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=environment(**(env or {})),
        timeout=280,
        **options,
    )


@pytest.fixture
def script(tmp_path):
    def write(text, name="train.py"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    return write
