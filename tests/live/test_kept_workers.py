import threading

import psutil
import pytest
import torch
from PIL import ImageFile

import loadtune
from loadtune.live.guards import kept
from tests.conftest import children
from tests.helpers import assert_same, screened

pytestmark = [pytest.mark.fork, pytest.mark.usefixtures("no_moves")]
SETTINGS = {"offset": 0}


class Numbers(torch.utils.data.Dataset):
    scale = 1

    def __len__(self):
        return 80

    def __getitem__(self, index):
        noise = torch.rand(()).item()
        return self.scale * index + SETTINGS["offset"] + noise


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, neither an epoch nor the pause after it is short."""
    monkeypatch.setattr(kept, "_SPARE_SECONDS", 120)
    monkeypatch.setattr(kept, "_UNFELT", 1e6)


def workers_of(loader):
    """Runs an epoch. Returns its samples, and the processes that were there for it."""
    batches = iter(loader)
    first = next(batches)
    pids = {child.pid for child in children()}
    return torch.cat([first, *batches]).long().tolist(), pids


def keeping(dataset, **arguments):
    loader = loadtune.DataLoader(dataset, 8, num_workers=2, **arguments)
    screened(loader)
    return loader, workers_of(loader)[1]


def test_workers_are_kept_from_the_second_epoch_with_the_same_batches(monkeypatch):
    torch.manual_seed(0)
    loader = loadtune.DataLoader(Numbers(), 8, shuffle=True, num_workers=2)
    ours = [screened(loader)]
    assert not children()
    ours.append(list(loader))
    workers = children()
    ours.append(list(loader))
    assert len(workers) == 2 and children() == workers
    monkeypatch.setenv("LOADTUNE_OFF", "1")
    torch.manual_seed(0)
    plain = loadtune.DataLoader(Numbers(), 8, shuffle=True, num_workers=2)
    assert_same(ours, [list(plain) for _ in range(3)])


def test_the_report_knows_whether_the_last_epoch_had_new_workers():
    loader, workers = keeping(Numbers())
    space = loader._loadtune.monitor.job.space
    assert not space.facts.keeps_workers
    assert workers_of(loader)[1] == workers and space.facts.keeps_workers
    loader.dataset.scale = 3
    assert workers_of(loader)[1] != workers and not space.facts.keeps_workers


def test_each_kind_of_change_between_epochs_brings_new_workers(monkeypatch):
    loader, before = keeping(Numbers())
    for change, arguments, second_sample in [
        (monkeypatch.setattr, (Numbers, "scale", 4), 4),
        (monkeypatch.setattr, (loader.dataset, "scale", 3), 3),
        (monkeypatch.setitem, (SETTINGS, "offset", 6), 9),
        (monkeypatch.setenv, ("LOADTUNE_TEST_SPLIT", "val"), 9),
        (monkeypatch.setattr, (ImageFile, "LOAD_TRUNCATED_IMAGES", True), 9),
    ]:
        assert all(map(psutil.pid_exists, before)), arguments
        change(*arguments)
        samples, after = workers_of(loader)
        assert samples[1] == second_sample and len(after) == 2 and not after & before, arguments
        before = after


class RareVisits(Numbers):
    """The screen's few samples do not show that one of them counts its visits."""

    def __init__(self):
        self.visits = 0

    def __len__(self):
        return 4000

    def __getitem__(self, index):
        if index != 1234:
            return 0
        self.visits += 1
        return self.visits


def test_what_reading_leaves_in_a_worker_is_gone_by_the_next_epoch():
    loader = loadtune.DataLoader(RareVisits(), 100, num_workers=2)
    screened(loader)
    samples, workers = workers_of(loader)
    assert all(map(psutil.pid_exists, workers))
    for _ in range(2):
        assert workers_of(loader)[0] == samples == [0] * 1234 + [1] + [0] * 2765
    assert not children()


class RareWorkerSeed(RareVisits):
    def __getitem__(self, index):
        return torch.utils.data.get_worker_info().seed % 1000 if index == 1234 else 0


@pytest.mark.parametrize(
    ("dataset", "arguments"),
    [
        (Numbers(), {"worker_init_fn": abs}),
        (Numbers(), {"epochs": 2}),
        (RareWorkerSeed(), {}),
    ],
)
def test_none_is_kept_where_the_program_could_tell_or_the_job_is_over(dataset, arguments):
    _loader, workers = keeping(dataset, **arguments)
    assert len(workers) == 2 and not children()


def test_none_is_kept_after_a_break():
    loader, _ = keeping(Numbers())
    next(iter(loader))
    assert not children()


def test_they_end_when_no_epoch_follows_and_the_loader_goes_on(monkeypatch):
    loader, workers = keeping(Numbers())
    monkeypatch.setattr(kept.RestartPolicy, "idle_seconds", 0.05)
    assert workers_of(loader)[1] == workers
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer) and thread.interval == 0.05:
            thread.join(60)
    assert not children()
    assert workers_of(loader)[0] == list(range(80))


def test_they_end_with_the_loader(no_collector):
    loader, workers = keeping(Numbers())
    assert all(map(psutil.pid_exists, workers))
    del loader
    assert not children()
