"""No child dies of what it inherited, and one that dies of anything else is named truly."""

import faulthandler
import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
import weakref

import pytest
import torch
from torch.utils.data import get_worker_info

import loadtune
from loadtune import Config
from loadtune.system.process.inheritance import inherited_objects_kept
from tests.helpers import codes, counts_tried, found, screen, sleep_step, tune, twin
from tests.outside import Journal
from tests.probe.helpers import tune_trying
from tests.samples import FailsAt, Numbers, Stream


class AbortsElsewhere:
    """Like a CUDA tensor, it ends any other process that frees it."""

    def __init__(self, marker):
        self.marker = marker
        self.pid = os.getpid()

    def __del__(self):
        if os.getpid() != self.pid:
            self.marker.touch()
            faulthandler.disable()
            os.abort()


def leave_garbage(thing):
    cycle = [thing]
    cycle.append(cycle)


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def aborted(request, tmp_path, no_collector):
    """Leaves garbage that no child may free. The file appears if a stand-in is freed."""
    if request.param == "cuda":
        event = torch.cuda.Event()
        tensor = torch.ones(8, device="cuda")
        event.record()
        tensor.record_stream(torch.cuda.Stream())
        leave_garbage([event, tensor, torch.ones(8).pin_memory()])
    else:
        leave_garbage(AbortsElsewhere(tmp_path / "aborted"))
    return tmp_path / "aborted"


class CollectsInChildren:
    """As a collate_fn. Collecting once is enough, and a parent that did would leave no garbage."""

    def __init__(self):
        self.pid = os.getpid()

    def __call__(self, samples):
        if os.getpid() != self.pid and not gc.get_stats()[2]["collections"] > self.before:
            gc.collect()
        return torch.tensor(samples)

    def armed(self):
        self.before = gc.get_stats()[2]["collections"]
        return self


@pytest.mark.fork
def test_no_child_of_autotune_frees_inherited_garbage(aborted):
    result = tune_trying(Numbers(16), collate_fn=CollectsInChildren().armed(), num_workers=1)
    assert not aborted.exists() and max(counts_tried(result)) > 0
    assert not any(trial["error"] for trial in result.to_dict()["trials"])


@pytest.mark.fork
@pytest.mark.parametrize("dataset", [Numbers(16), Stream(16, shards=2)], ids=["map", "iterable"])
@pytest.mark.parametrize(
    "settings", [{"num_workers": 2}, {"config": Config(num_workers=2)}], ids=["live", "fixed"]
)
def test_no_child_of_a_loader_frees_inherited_garbage(aborted, dataset, settings):
    loader = loadtune.DataLoader(dataset, 4, collate_fn=CollectsInChildren().armed(), **settings)
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(16))
    assert not aborted.exists() and "workers-fail" not in codes(loader.result)


def collector_state(address):
    """Whether the collector is on, and whether the object at `address` is frozen."""
    return gc.isenabled(), address not in map(id, gc.get_objects())


@pytest.mark.fork
def test_only_our_children_are_frozen_and_they_still_collect_their_own():
    inherited = []
    state = functools.partial(collector_state, id(inherited))
    fork = multiprocessing.get_context("fork")
    with inherited_objects_kept():
        ours = fork.Pool(1)
    with ours, fork.Pool(1) as theirs:
        assert ours.apply(state) == (True, True)
        assert theirs.apply(state) == state() == (True, False)


@pytest.mark.parametrize("how", ["whole", "break", "error"])
@pytest.mark.parametrize(
    "config",
    [None, Config(num_workers=1), Config(threads=2, pin_memory=True, device_prefetch=True)],
    ids=["live", "workers", "prefetched"],
)
def test_a_loader_keeps_no_batch_in_a_cycle(fake_gpu, no_collector, config, how):
    dataset = FailsAt(14 if how == "error" else -1, KeyError("label"), length=16)
    batches = []
    try:
        for batch in loadtune.DataLoader(dataset, 4, config=config, device="cuda"):
            batches.append(weakref.ref(batch))
            threading.Event().wait(0.02)
            if how == "break" and len(batches) == 2:
                break
    except KeyError:
        assert how == "error"
    del batch
    assert len(batches) >= 2 and [ref() for ref in batches] == [None] * len(batches)


def test_autotune_keeps_no_batch_in_a_cycle(no_collector):
    batches = Journal()

    def step(model, batch):
        batches.append(weakref.ref(batch))

    result = tune_trying(Numbers(16), Config(), train_step=step, num_workers=1)
    assert 1 in counts_tried(result)
    assert batches and not any(ref() is not None for ref in batches)


@pytest.mark.fork
def test_autotune_leaves_no_gpu_garbage_for_the_users_own_workers(fake_gpu, no_collector, tmp_path):
    def step(model, batch):
        leave_garbage(AbortsElsewhere(tmp_path / "aborted"))
        fake_gpu.step(0.001, 0.002)

    tune_trying(Numbers(16), train_step=step, device="cuda")
    collate = CollectsInChildren().armed()
    assert (
        len(list(torch.utils.data.DataLoader(Numbers(4), num_workers=1, collate_fn=collate))) == 4
    )


class Dies(Numbers):
    def __init__(self, number, crowd, **arguments):
        super().__init__(**arguments)
        self.number = number
        self.crowd = crowd

    def read(self, index):
        worker = get_worker_info()
        if worker is not None and worker.num_workers >= self.crowd:
            faulthandler.disable()
            if self.number != signal.SIGKILL:
                signal.signal(self.number, signal.SIG_DFL)
            os.kill(os.getpid(), self.number)
        return index


ADVICE_WORDS = {
    "SIGKILL": "--memory",
    "SIGBUS": "--shm-size",
    "SIGABRT": "spawn",
    "SIGTERM": "sent",
}


def advice_fits_only(name, advice):
    given = {other for other, words in ADVICE_WORDS.items() if words in advice}
    return given == {name} and "storage" not in advice


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize("name", ADVICE_WORDS)
def test_the_screen_gives_a_dead_workers_signal_and_the_advice_for_it(name):
    cause = screen(Dies(signal.Signals[name], crowd=1)).hazards[0].finding
    assert name in cause.message and advice_fits_only(name, cause.advice)


@pytest.mark.fork
def test_a_trial_gives_a_dead_workers_signal_and_the_advice_for_it():
    # The screen uses two workers, so only the trial of the user's own three meets the death.
    dataset = Dies(signal.SIGABRT, crowd=3, length=24)
    result = tune_trying(dataset, num_workers=3)
    cause = found(result, "worker-failure")
    assert "SIGABRT" in cause.message and advice_fits_only("SIGABRT", cause.advice)


class KillsThePinningThread:
    def __init__(self, message, samples):
        self.message = message
        self.samples = samples

    def __setstate__(self, state):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(state["message"])
        vars(self).update(state)


@pytest.mark.fork
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("error", "said", "advised"),
    [
        ("received 0 items of ancdata", "out of file descriptors", "ulimit -n"),
        ("only for the main thread", "only for the main thread", "pin_memory=False"),
    ],
    ids=["descriptors", "other"],
)
def test_a_dead_pinning_thread_is_an_error_and_rules_out_only_pinning(
    any_gpu, monkeypatch, error, said, advised
):
    arguments = {"batch_size": 4, "collate_fn": functools.partial(KillsThePinningThread, error)}
    config = Config(num_workers=2, pin_memory=True)
    with pytest.raises(RuntimeError, match=f"thread that pins batches.*{error}"):
        list(loadtune.DataLoader(Numbers(), config=config, **arguments))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="pins batches died"):
        patch.setattr("loadtune.pipeline.channels.channel.Parcel.open", sys.exit)
        list(loadtune.DataLoader(Numbers(), config=config, **arguments))
    result = tune_trying(
        Numbers(8),
        Config(num_workers=2, persistent_workers=True),
        epochs=1000,
        num_workers=2,
        persistent_workers=True,
        pin_memory=True,
        device="cuda",
        train_step=sleep_step(0.001),
        **arguments,
    )
    whole = [trial["config"] for trial in result.to_dict()["trials"] if not trial["error"]]
    assert any(config["num_workers"] for config in whole) and not result.config.pin_memory
    cause = found(result, "worker-failure")
    assert said in cause.message and advised in cause.advice


@pytest.mark.parametrize("broken", ["_use_one_core", "ThreadReader._finish"])
def test_a_thread_that_fails_outside_the_dataset_loses_no_batch(monkeypatch, broken):
    def fail(*_):
        raise MemoryError("none left")

    monkeypatch.setattr(f"loadtune.pipeline.readers.threads.{broken}", fail)
    loader = twin(Numbers(12), Config(threads=2))
    assert torch.cat(list(loader)).tolist() == list(range(12))
    assert "no batch came" not in found(loader.result, "fell-back").message
    with pytest.raises(RuntimeError, match=r"(?i)thread.* failed"):
        list(loadtune.DataLoader(Numbers(12), 4, config=Config(threads=2), timeout=20))


def tuned_device():
    return tune_trying(Numbers(8), pin_memory=True).to_dict()["work"]["device"]


def test_a_process_that_cannot_use_cuda_still_answers(fake_gpu, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    def empty(*sizes, device=None, **rest):
        return refuse() if str(device) == "cuda" else real_empty(*sizes, device=device, **rest)

    real_empty = torch.empty
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in ("get_rng_state_all", "get_device_properties"):
        monkeypatch.setattr(torch.cuda, name, refuse)
    assert tune_trying(Numbers(8)).to_dict()["work"]["device"] == "cpu"
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", refuse)
    assert tuned_device() == "cpu"
    with pytest.raises(loadtune.LoadtuneError, match="forked"):
        tune(Numbers(8), device="cuda")


@pytest.mark.fork
@pytest.mark.gpu
def test_on_hardware_a_forked_process_still_answers():
    torch.ones(1, device="cuda")
    with inherited_objects_kept():
        pool = multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, (1,))
    with pool:
        assert pool.apply(tuned_device) == "cpu"
