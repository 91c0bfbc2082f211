"""The job cannot tell that loadtune has added workers."""

import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import get_worker_info

import loadtune
from loadtune.pipeline.channels import channel
from tests.conftest import environment
from tests.helpers import begin_screen, codes, tune, twin
from tests.samples import Mutating, Numbers, Reads, Stream, Yields

pytestmark = [pytest.mark.fork, pytest.mark.filterwarnings("error:loadtune")]


def signal_workers(number):
    workers = multiprocessing.active_children()
    for worker in workers:
        os.kill(worker.pid, number)
    return workers


def with_event(loader, event, at=2):
    seen = []
    for place, batch in enumerate(loader):
        seen += np.asarray(batch).reshape(len(batch), -1)[:, 0].tolist()
        if place == at:
            assert event()
    return seen


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGUSR1", "SIGTERM", "SIGALRM", "SIGKILL"])
@pytest.mark.parametrize("dataset", [Numbers(48), Stream(48, shards=2)], ids=["map", "stream"])
def test_a_signal_runs_no_handler_and_loses_nothing(name, dataset, tmp_path, capfd):
    number = getattr(signal, name)
    handled = signal.SIGHUP if name == "SIGKILL" else number
    before = signal.signal(handled, lambda *_: (tmp_path / "ran").touch())
    try:
        seen = with_event(twin(dataset), lambda: signal_workers(number))
    finally:
        signal.signal(handled, before)
    assert sorted(seen) == list(range(48))
    assert not (tmp_path / "ran").exists() and capfd.readouterr().err == ""


def test_a_worker_that_is_killed_in_mid_message_hangs_nothing():
    def kill_while_they_write():
        # By then each has a batch that does not fit in the pipe.
        time.sleep(0.3)
        return signal_workers(signal.SIGKILL)

    loader = twin(Reads(lambda index: np.full(50_000, index), length=40), collate_fn=np.stack)
    assert with_event(loader, kill_while_they_write) == list(range(40))
    assert "fell-back" in codes(loader.result)


def dies_asking_whether_to_stop(index):
    """torch's workers ask before each batch, and multiprocessing's Event answers under a lock."""
    steps = []

    def trace(frame, event, _):
        steps.append(frame.f_code.co_name)
        if steps.count("is_set") == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    if index == 21 and get_worker_info():
        sys.settrace(trace)
    return index


def test_a_worker_that_is_killed_between_batches_hangs_nothing():
    loader = twin(Reads(dies_asking_whether_to_stop, length=40))
    assert torch.cat(list(loader)).tolist() == list(range(40))
    assert "fell-back" in codes(loader.result)


def fails_in_workers(index):
    if index == 21 and get_worker_info():
        raise ConnectionError("too many readers")
    return index


def test_an_error_that_only_they_meet_never_surfaces_and_is_not_risked_for_ever():
    loader = twin(Reads(fails_in_workers, length=40))
    for has_workers in (True, True, False):
        seen = with_event(loader, lambda: bool(multiprocessing.active_children()) == has_workers)  # noqa: B023
        assert seen == list(range(40))


def test_a_stream_is_picked_up_without_workers_and_its_own_error_is_raised():
    loader = twin(Yields(lambda: map(fails_in_workers, Stream(40, shards=2))))
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(40))
    with pytest.raises(ZeroDivisionError):
        list(twin(Yields(lambda: (1 / (index - 21) for index in Stream(40, shards=2)))))


def test_an_augmented_stream_is_picked_up_by_workers_with_the_same_seeds():
    dataset = Yields(lambda: (index + torch.rand(1) for index in Stream(48, shards=2)))
    torch.manual_seed(0)
    ours = with_event(twin(dataset), lambda: signal_workers(signal.SIGKILL))
    torch.manual_seed(0)
    stock = torch.utils.data.DataLoader(dataset, 4, num_workers=2)
    assert sorted(ours) == sorted(torch.cat(list(stock)).flatten().tolist())


def test_a_stream_that_cannot_be_picked_up_raises_before_it_repeats_a_sample():
    dataset = Yields(lambda: (fails_in_workers(i) + torch.rand(1) for i in Stream(40, shards=2)))
    with pytest.raises(loadtune.LoadtuneError, match="cannot be recognised"):
        list(twin(dataset))


def test_a_count_is_not_carried_to_another_stream():
    result = twin(Stream(8, shards=2)).result
    with pytest.warns(UserWarning, match="did not check"):
        loader = result.apply(torch.utils.data.DataLoader(Yields(lambda: range(8)), 4))
    assert torch.cat(list(loader)).tolist() == list(range(8))


def test_they_never_repeat_the_draws_of_a_generator_that_they_were_given_a_copy_of():
    copied, reseeded = np.random.default_rng(0), random.Random()
    dataset = Reads(lambda index: (copied.random(), reseeded.random()), length=16)
    loader = twin(dataset, worker_init_fn=lambda _: reseeded.seed(get_worker_info().seed))
    draws = [draw for _ in range(2) for batch in loader for draw in torch.cat(batch).tolist()]
    assert len(set(draws)) == 64
    loader = twin(dataset, worker_init_fn=lambda _: reseeded.seed(5))
    assert next(iter(loader))[1][0] == random.Random(5).random(), "the user's own seed stands"


def test_kept_batches_hold_no_descriptors_or_shared_memory(monkeypatch):
    monkeypatch.setattr(channel, "_still_shared", [])
    dataset = Reads(lambda index: (torch.full((50_000,), index), index), length=48)
    kept = list(twin(dataset))
    assert [labels.is_shared() for _, labels in kept] == [False] * 12
    assert [images.is_shared() for images, _ in kept] == [True] * 3 + [False] * 9
    assert [images[:, 0].tolist() for images, _ in kept] == [labels.tolist() for _, labels in kept]
    del kept
    assert all(images.is_shared() for images, _ in twin(dataset)), "a plain loop pays for no copy"


def test_they_give_way_when_the_script_needs_their_descriptors(monkeypatch):
    def run_low():
        monkeypatch.setattr("loadtune.system.limits.descriptors_free", lambda: 10)
        return multiprocessing.active_children()

    monkeypatch.setattr("loadtune.live.guards.descriptors._COUNTING_SHARE", 1e9)
    batches = iter(loader := twin(Numbers()))
    assert with_event(islice(batches, 12), run_low) == list(range(48))
    assert not multiprocessing.active_children() and "descriptor-limit" in codes(loader.result)


def test_only_a_views_own_bytes_travel():
    big = torch.arange(1_000_000)
    for view in twin(Reads(lambda index: big[index : index + 2], length=2), batch_size=None):
        assert view.untyped_storage().nbytes() == 16 and view[1] == view[0] + 1


def test_they_keep_no_pipe_port_or_lock_of_the_scripts_open(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    server, lock = socket.create_server(("127.0.0.1", 0)), (tmp_path / "lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    address, batches = server.getsockname(), iter(twin(Numbers()))
    next(batches), next(batches)
    for resource in (reader.stdin, server, lock):
        resource.close()
    assert reader.wait(20) == 0
    socket.create_server(address).close()
    with (tmp_path / "lock").open("w") as again:
        fcntl.flock(again, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert len(multiprocessing.active_children()) == 2 and len(list(batches)) == 14


def test_a_read_that_fails_beside_the_screen_is_made_again(tmp_path, no_moves):
    parent = os.getpid()

    def read(index):
        if os.getpid() != parent:
            # The screen is still reading, however late the loop comes.
            time.sleep(20)
        elif multiprocessing.active_children():
            (tmp_path / "refused").touch()
            raise ConnectionError("too many readers")
        return index

    loader = loadtune.DataLoader(Reads(read, length=16), 4)
    batches = iter(loader)
    first = next(batches)
    begin_screen(loader)
    assert torch.cat([first, *batches]).tolist() == list(range(16))
    assert (tmp_path / "refused").exists()


ENDS = """
import multiprocessing, os, sys, time, warnings, numpy, torch, loadtune
from tests.helpers import twin
from tests.samples import Numbers, Reads, Stream

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
# The job runs twice, so that the imports are paid for once: first in a child, which is killed.
if child := os.fork():
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)

heavy = Reads(lambda index: numpy.zeros(50_000), length=400, wait=0.002)
loaders = [
    twin(heavy, collate_fn=numpy.stack),
    twin(Stream(400, shards=2)),
    twin(heavy, loadtune.Config(threads=2)),
    loadtune.DataLoader(heavy, 4, num_workers=2, collate_fn=numpy.stack),
]
persistent = loadtune.DataLoader(Numbers(8), 4, num_workers=1, persistent_workers=True)
list(persistent)
epochs = list(map(iter, loaders))
for _ in range(3):
    list(map(next, epochs))
print(os.getpid(), flush=True)
sys.stdin.readline()
"""


def test_the_jobs_end_is_silent_and_leaves_no_process_if_killed_or_in_mid_epoch():
    def running_job():
        process = psutil.Process(int(job.stdout.readline()))
        assert len(process.children(recursive=True)) >= 7
        return process

    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", ENDS], env=environment(), **pipes) as job:
        running_job().kill()
        assert int(job.stdout.readline()) == -signal.SIGKILL
        running_job()
        # Each worker of either run holds the output open until it ends.
        _, errors = job.communicate(timeout=60)
    assert errors == b"" and job.returncode == 0


def test_a_result_whose_baseline_was_unsafe_never_goes_back_to_it():
    data = np.zeros((16, 3))
    loader = torch.utils.data.DataLoader(Mutating(data), 4)
    tuned = tune(loader).apply(loader)
    assert with_event(tuned, lambda: signal_workers(signal.SIGKILL), at=0) == [-1] * 16
    assert not data.any()
