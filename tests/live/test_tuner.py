"""The live loader with real workers. Its decisions are tested in test_regret.py."""

import dataclasses
import os
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch

import loadtune
from loadtune import Config
from loadtune.result import record_of
from tests import samples
from tests.conftest import FIXTURE, children, python
from tests.helpers import codes, epochs_until, flat, screened, tensors
from tests.samples import Numbers


def counts_used(loader):
    return {choice["config"]["num_workers"] for choice in loader.result.to_dict()["choices"]}


@pytest.mark.fork
def test_it_adds_workers_for_slow_storage_and_delivers_every_sample_once():
    loader = loadtune.DataLoader(Numbers(400, wait=0.008), 4, shuffle=True)
    assert loader.result.speedup is None
    for epoch in epochs_until(loader, lambda result: result.config.num_workers > 2):
        assert sorted(torch.cat(epoch).tolist()) == list(range(400))
    assert loader.result.baseline == Config() and "Now at" in flat(loader.result)


def test_it_drops_workers_for_tensors():
    loader = loadtune.DataLoader(tensors(512), 64, num_workers=4, epochs=1000)
    deadline = time.monotonic() + 90
    while not loader.result.config.gather:
        assert len(list(loader)) == 8 and time.monotonic() < deadline
    assert loader.result.config.num_workers == 0


def test_the_first_batch_waits_for_no_screen():
    class Counting(Numbers):
        reads = 0

        def read(self, index):
            self.reads += 1
            return index

    dataset, before = Counting(), children()
    loader = loadtune.DataLoader(dataset, 4)
    assert dataset.reads == 0
    batches = iter(loader)
    next(batches)
    assert dataset.reads == 4 and children() == before


@pytest.mark.fork
def test_unsafe_settings_of_the_users_own_are_left_with_a_warning(tmp_path):
    loader = loadtune.DataLoader(samples.SharedFile(tmp_path / "a"), 4, num_workers=2)
    with pytest.warns(UserWarning, match="may have been wrong"):
        screened(loader)
    assert torch.cat(list(loader)).tolist() == list(range(64))
    assert loader.result.config.num_workers == 0 and loader.result.findings[0].severity == "error"


@pytest.mark.fork
def test_changes_in_place_stop_piling_up():
    data = np.zeros((40, 2))
    loader = loadtune.DataLoader(samples.Mutating(data, wait=0.01), 2, epochs=100)
    with pytest.warns(UserWarning, match="changes the stored data"):
        screened(loader)
    after_one = data.copy()
    list(loader)
    assert (data == after_one).all() and loader.result.config.num_workers >= 1


@pytest.mark.fork
def test_a_handle_that_the_loop_has_opened_rules_out_workers(tmp_path):
    loader = loadtune.DataLoader(samples.SharedFile(tmp_path / "a", lazy=True, wait=0.01), 4)
    epochs = epochs_until(loader, lambda result: "shared-file" in codes(result))
    for epoch in (*epochs, list(loader), list(loader)):
        assert torch.cat(epoch).tolist() == list(range(64))
    assert counts_used(loader) == {0}


@pytest.mark.fork
@pytest.mark.slow
def test_the_dataset_is_screened_again_when_it_has_gained_a_handle(tmp_path):
    class OpensLater(samples.SharedFile):
        def read(self, index):
            return super().read(index) if self.file else index

    dataset = OpensLater(tmp_path / "a", lazy=True, wait=0.04)
    loader = loadtune.DataLoader(dataset, 4)
    epochs_until(loader, lambda result: result.config.num_workers)
    with open(dataset.path, "rb") as dataset.file:
        for epoch in epochs_until(loader, lambda result: "shared-file" in codes(result)):
            assert torch.cat(epoch).tolist() == list(range(64))
    assert loader.result.config.num_workers == 0


def test_a_dataset_that_needs_its_init_keeps_workers():
    loader = loadtune.DataLoader(
        samples.NeedsInit(16), 4, num_workers=2, worker_init_fn=samples.set_offset, epochs=1000
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "loadtune")
        for _ in range(12):
            assert torch.cat(screened(loader)).tolist() == list(range(16))
    assert 0 not in counts_used(loader) and "needs-workers" in codes(loader.result)


@pytest.mark.fork
def test_it_backs_off_from_storage_that_refuses_readers():
    loader = loadtune.DataLoader(samples.BreaksInCrowds("raise", length=400, wait=0.012), 4)
    for epoch in epochs_until(loader, lambda result: "fell-back" in codes(result)):
        assert torch.cat(epoch).tolist() == list(range(400))
    assert "too many readers" in flat(loader.result)


def test_an_iterable_keeps_its_count_unless_workers_repeat_samples():
    sharded = loadtune.DataLoader(samples.Stream(48, shards=4), 4, num_workers=2)
    assert len(list(sharded)) == len(list(sharded)) == 12 and sharded.num_workers == 2
    unsharded = loadtune.DataLoader(samples.Stream(48), 4, num_workers=2, persistent_workers=True)
    with pytest.warns(UserWarning, match="every sample comes N times"):
        assert len(screened(unsharded)) == 24
    assert len(list(unsharded)) == 12


@pytest.mark.skipif(sys.platform != "linux", reason="tensors are shared by descriptor there")
@pytest.mark.parametrize("has_buffers", [True, False])
def test_a_loop_that_keeps_its_batches_does_not_run_out_of_descriptors(has_buffers):
    done = python(
        "-c",
        "import os, resource, torch, loadtune\n"
        f"{has_buffers} or vars(os).pop('memfd_create', None)\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))\n"
        "from tests.samples import Numbers\n"
        "loader = loadtune.DataLoader(Numbers(400, wait=0.005), num_workers=2)\n"
        "kept = list(loader)\n"
        "has_workers = loader.result.config.num_workers > 0\n"
        "print(len(kept), has_workers, *[finding.code for finding in loader.result.findings])",
    )
    keeps_workers = has_buffers and hasattr(os, "memfd_create")
    expected = "400 True" if keeps_workers else "400 False descriptor-limit"
    assert done.stdout.startswith(expected), done.stdout + done.stderr


def test_config_overrides_the_worker_arguments():
    arguments = {"num_workers": 4, "prefetch_factor": 8, "persistent_workers": True, "timeout": 5}
    loader = loadtune.DataLoader(
        Numbers(4), 2, multiprocessing_context="spawn", config=Config(), **arguments
    )
    assert (loader.num_workers, loader.prefetch_factor, loader.timeout) == (0, None, 0)
    assert len(list(loader)) == 2 and loader.result.config == Config()
    with pytest.raises(loadtune.LoadtuneError, match="config takes"):
        loadtune.DataLoader(Numbers(), config={"num_workers": 2})


def test_a_result_from_another_machine_or_batch_size_warns():
    with pytest.warns(UserWarning, match="batch size was 32, is 5"):
        loader = loadtune.DataLoader(Numbers(), 5, config=FIXTURE)
    record = record_of(loader.result)
    assert loader.num_workers == record.best.config.num_workers
    elsewhere = dataclasses.replace(record, machine=dataclasses.replace(record.machine, cores=977))
    with pytest.warns(UserWarning, match="usable cores was 977"):
        loadtune.DataLoader(Numbers(), 32, config=loadtune.Result(elsewhere))


@pytest.mark.fork
def test_training_goes_on_if_the_screen_itself_fails(monkeypatch):
    monkeypatch.setattr("loadtune.screen.checks.common.judge", None)
    loader = loadtune.DataLoader(Numbers(wait=0.005), 4, epochs=100)
    assert torch.cat(screened(loader)).tolist() == list(range(64))
    assert "not-screened" in codes(loader.result) and loader.result.config == Config()


def test_a_background_thread_never_rewinds_the_loops_stream():
    batches = iter(loadtune.DataLoader(samples.Augmented(), 4, config=Config()))
    before = torch.get_rng_state()
    thread = threading.Thread(target=next, args=(batches,))
    thread.start()
    thread.join()
    assert not torch.equal(torch.get_rng_state(), before)
