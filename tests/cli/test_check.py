"""`loadtune check`: 0 safe, 1 not safe, 2 bad input, 3 could not tell."""

import itertools
import json
import queue
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import loadtune
from loadtune.cli.main import main
from loadtune.system.process.fork import can_isolate
from loadtune.system.process.start_methods import start_method
from tests.helpers import flat


class Sound(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.rand(2), index


class OwnGenerator(Sound):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.generator.random(2)


class InPlace(Sound):
    def __init__(self):
        self.rows = np.ones((64, 2))

    def __getitem__(self, index):
        self.rows[index] -= 1
        return self.rows[index]


class NotInWorkers(Sound):
    def __getitem__(self, index):
        assert get_worker_info() is None
        return index


class Broken(Sound):
    def __getitem__(self, index):
        raise KeyError(index)


class Hung(Sound):
    def __getitem__(self, index):
        time.sleep(100)


def share(samples):
    info = get_worker_info()
    return itertools.islice(samples, info.id if info else 0, None, info.num_workers if info else 1)


class Unsharded(IterableDataset):
    def __iter__(self):
        return iter(range(100))


class Sharded(IterableDataset):
    def __iter__(self):
        return share(range(100))


class Endless(IterableDataset):
    def __iter__(self):
        return share(itertools.count())


class ShuffledFirst(IterableDataset):
    def __iter__(self):
        return share(random.sample(range(100), 100))


class TwoShares(IterableDataset):
    def __iter__(self):
        return iter(range(100)[info.id % 2 :: 2] if (info := get_worker_info()) else range(100))


class Packed(IterableDataset):
    def __iter__(self):
        samples = share(range(100))
        return map(torch.tensor, zip(samples, samples, strict=True))


class BrokenIterable(IterableDataset):
    def __iter__(self):
        raise KeyError("gone")


class Queued(IterableDataset):
    def __init__(self):
        self.queue = queue.Queue()

    def __iter__(self):
        yield self.queue.get()


def generator_alone():
    return DataLoader(OwnGenerator(), 4)


def generator_in_workers():
    return DataLoader(OwnGenerator(), 4, num_workers=3)


def seed_by_id(worker):
    get_worker_info().dataset.generator = np.random.default_rng(worker)


def same_draws_each_epoch():
    return DataLoader(OwnGenerator(), 4, num_workers=2, worker_init_fn=seed_by_id)


def check(arguments):
    return main(["check", *f"{__name__}:{arguments}".split()])


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("Sound", 0, "no fault in Sound with 2 workers"),
        ("OwnGenerator", 1, "[private-generator]"),
        ("OwnGenerator --ignore private-generator", 0, "Ignored, as you asked"),
        ("generator_alone", 0, "with 0 workers"),
        ("generator_in_workers", 1, "Not safe: OwnGenerator with 3 workers"),
        ("same_draws_each_epoch", 1, "epochs repeat the same random"),
        ("InPlace", 0, "[dataset-mutates]"),
        ("InPlace --persistent-workers", 1, "[dataset-mutates]"),
        ("InPlace --num-workers 0", 1, "[dataset-mutates]"),
        ("NotInWorkers", 1, "[workers-fail]"),
        ("Unsharded", 1, "[duplicate-samples]"),
        ("Unsharded --num-workers 1", 0, "Safe"),
        ("Sharded --num-workers 3", 0, "Safe"),
        ("ShuffledFirst", 1, "some twice, some never"),
        ("TwoShares --num-workers 4", 1, "200 an epoch, against 100"),
        ("Queued", 3, "which reading uses up"),
        pytest.param("Endless --budget 10", 0, "Only the start", marks=pytest.mark.fork),
        pytest.param("Hung --budget 0.5", 3, "[too-slow]", marks=pytest.mark.fork),
        ("Broken", 2, "raised KeyError"),
        ("BrokenIterable", 2, "raised KeyError"),
        ("Missing", 2, "nothing named Missing"),
        ("Sound --num-workers -1", 2, "0 or more"),
        ("Sound --ignore privat-generator", 2, "Did you mean"),
        ("generator_alone --num-workers 2", 2, "at its own settings"),
    ],
)
def test_the_exit_code(arguments, code, words, capsys):
    assert check(arguments) == code
    printed = capsys.readouterr()
    assert words in flat(printed.err if code == 2 else printed.out)


def test_an_iterable_that_packs_its_samples_cannot_be_judged(capsys):
    assert check("Packed") == 3
    report = flat(capsys.readouterr().out)
    assert "Could not tell" in report
    if can_isolate(start_method(None)):
        assert "packs or batches its own" in report


def test_the_answer_is_saved_and_shown_again(tmp_path, capfd):
    assert check("Unsharded --json -") == 1
    (path := tmp_path / "c.json").write_text(capfd.readouterr().out)
    assert json.loads(path.read_text())["safe"] is False
    assert [(f.code, f.severity) for f in loadtune.Result.load(path).findings] == [
        ("duplicate-samples", "error")
    ]
    assert main(["show", str(path), "--html", str(tmp_path / "c.html")]) == 0
    assert capfd.readouterr().out.startswith("Not safe: Unsharded with 2 workers.")
    assert "Not safe" in (tmp_path / "c.html").read_text(encoding="utf-8")


def test_a_fault_of_ours_blames_no_dataset(monkeypatch, capsys):
    monkeypatch.setattr("loadtune.probe.check.check", lambda *_: 1 / 0)
    assert check("Sound") == 3 and "fault in loadtune" in capsys.readouterr().err
