"""The live loader with real workers. Its decisions are tested in test_regret.py."""

import dataclasses
import os
import sys
import threading
import warnings

import numpy as np
import pytest
import torch

import loadtune
from loadtune import Config
from loadtune.result import record_of
from tests import samples
from tests.conftest import FIXTURE, children
from tests.helpers import (
    always_propose,
    assert_same,
    codes,
    finish_screen,
    flat,
    force_move,
    screened,
    tensors,
)
from tests.samples import Numbers


def counts_used(loader):
    return {choice["config"]["num_workers"] for choice in loader.result.to_dict()["choices"]}


def samples_of(batches):
    return torch.cat(list(batches)).tolist()


def moved_in_mid_epoch(loader, config):
    """Runs an epoch with a move after its third batch, and returns the batches."""
    batches = iter(loader)
    first = [next(batches) for _ in range(3)]
    force_move(loader, config)
    return [*first, *batches]


@pytest.mark.fork
def test_every_sample_comes_once_when_workers_are_added(no_moves):
    loader = loadtune.DataLoader(Numbers(), 4, shuffle=True)
    assert loader.result.speedup is None
    for epoch in (moved_in_mid_epoch(loader, Config(num_workers=3)), loader):
        assert sorted(samples_of(epoch)) == list(range(64))
    assert loader.result.config.num_workers == 3
    assert loader.result.baseline == Config() and "Now at" in flat(loader.result)


def test_the_batches_are_the_same_when_workers_are_dropped_for_gathering(no_moves):
    expected = list(torch.utils.data.DataLoader(tensors(), 4))
    loader = loadtune.DataLoader(tensors(), 4, num_workers=2)
    assert_same(moved_in_mid_epoch(loader, Config(gather=True)), expected)
    assert_same(list(loader), expected)
    assert loader.result.config == Config(gather=True)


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
def test_changes_in_place_stop_piling_up(no_moves):
    data = np.zeros((40, 2))
    loader = loadtune.DataLoader(samples.Mutating(data), 2)
    with pytest.warns(UserWarning, match="changes the stored data"):
        list(loader)
        finish_screen(loader)
    after_one = data.copy()
    list(loader)
    assert (data == after_one).all() and loader.result.config.num_workers >= 1


@pytest.mark.fork
def test_a_handle_that_the_loop_has_opened_rules_out_workers(tmp_path, monkeypatch):
    always_propose(monkeypatch, Config(num_workers=2))
    loader = loadtune.DataLoader(samples.SharedFile(tmp_path / "a", lazy=True), 4)
    assert samples_of(loader) == list(range(64))
    finish_screen(loader)
    assert samples_of(loader) == samples_of(loader) == list(range(64))
    assert "shared-file" in codes(loader.result) and counts_used(loader) == {0}


@pytest.mark.fork
def test_the_dataset_is_screened_again_when_it_has_gained_a_handle(tmp_path, monkeypatch):
    class OpensLater(samples.SharedFile):
        def read(self, index):
            return super().read(index) if self.file else index

    always_propose(monkeypatch, Config(num_workers=2))
    dataset = OpensLater(tmp_path / "a", lazy=True)
    loader = loadtune.DataLoader(dataset, 4)
    list(loader)
    finish_screen(loader)
    list(loader)
    assert loader.result.config.num_workers == 2
    with open(dataset.path, "rb") as dataset.file:
        for _ in range(2):
            assert samples_of(loader) == list(range(64))
            assert loader.result.config.num_workers == 0
            finish_screen(loader)
    assert "shared-file" in codes(loader.result)


def test_a_dataset_that_needs_its_init_keeps_workers(monkeypatch):
    always_propose(monkeypatch, Config())
    loader = loadtune.DataLoader(
        samples.NeedsInit(16), 4, num_workers=2, worker_init_fn=samples.set_offset
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "loadtune")
        assert samples_of(loader) == list(range(16))
        finish_screen(loader)
        assert samples_of(loader) == list(range(16))
    assert 0 not in counts_used(loader) and "needs-workers" in codes(loader.result)


@pytest.mark.fork
def test_it_backs_off_from_storage_that_refuses_readers(no_moves):
    loader = loadtune.DataLoader(samples.BreaksInCrowds("raise"), 4)
    # The first epoch may be over before the worker that fails has had a batch.
    for epoch in (moved_in_mid_epoch(loader, Config(num_workers=3)), loader):
        assert samples_of(epoch) == list(range(64))
    assert "fell-back" in codes(loader.result) and "too many readers" in flat(loader.result)
    assert loader.result.config == Config()


def test_an_iterable_keeps_its_count_unless_workers_repeat_samples():
    sharded = loadtune.DataLoader(samples.Stream(48, shards=4), 4, num_workers=2)
    assert len(list(sharded)) == len(list(sharded)) == 12 and sharded.num_workers == 2
    unsharded = loadtune.DataLoader(samples.Stream(48), 4, num_workers=2, persistent_workers=True)
    with pytest.warns(UserWarning, match="every sample comes N times"):
        assert len(screened(unsharded)) == 24
    assert len(list(unsharded)) == 12


@pytest.fixture
def few_descriptors():
    """Leaves this process 200 more descriptors."""
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 200, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.skipif(sys.platform != "linux", reason="tensors are shared by descriptor there")
@pytest.mark.fork
@pytest.mark.parametrize("has_buffers", [True, False])
def test_a_loop_that_keeps_its_batches_does_not_run_out_of_descriptors(
    monkeypatch, no_moves, few_descriptors, has_buffers
):
    if not has_buffers:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    loader = loadtune.DataLoader(Numbers(400), num_workers=2)
    assert samples_of(loader) == list(range(400))
    keeps_workers = hasattr(os, "memfd_create")
    assert loader.result.config.num_workers == (2 if keeps_workers else 0)
    assert ("descriptor-limit" in codes(loader.result)) != keeps_workers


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
    always_propose(monkeypatch, Config(num_workers=2))
    loader = loadtune.DataLoader(Numbers(), 4)
    assert samples_of(loader) == list(range(64))
    finish_screen(loader)
    assert samples_of(loader) == list(range(64))
    assert "not-screened" in codes(loader.result) and loader.result.config == Config()


def test_a_background_thread_never_rewinds_the_loops_stream():
    batches = iter(loadtune.DataLoader(samples.Augmented(), 4, config=Config()))
    before = torch.get_rng_state()
    thread = threading.Thread(target=next, args=(batches,))
    thread.start()
    thread.join()
    assert not torch.equal(torch.get_rng_state(), before)
