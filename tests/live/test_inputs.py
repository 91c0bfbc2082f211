"""Added workers give what torch's loader gives with none, wherever the loop keeps its state."""

import ctypes
import hashlib
import multiprocessing
import os
import sqlite3
from contextlib import closing, nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Subset, get_worker_info

from loadtune.state.files import seccomp
from tests.helpers import assert_same, codes, found, twin
from tests.samples import Reads

pytestmark = pytest.mark.fork
LIBC = ctypes.CDLL(None)


def batches_of(loader, change):
    """The loop calls `change` after its second batch."""
    batches = []
    for batch in loader:
        batches.append(batch)
        if len(batches) == 2:
            change()
    return batches


def assert_followed(make):
    """`make` gives a function that reads a sample, and one that changes what it reads."""
    read, change = make()
    theirs = batches_of(DataLoader(Reads(read, length=24), 4), change)
    read, change = make()

    def change_beside_workers():
        assert multiprocessing.active_children(), loader.result
        change()

    loader = twin(Reads(read, length=24))
    assert_same(batches_of(loader, change_beside_workers), theirs)
    return loader


def read_in_c(path):
    descriptor = LIBC.open(os.fsencode(path), os.O_RDONLY)
    try:
        return os.read(descriptor, 1)[0]
    finally:
        os.close(descriptor)


def execute(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchone()


def rewritten(folder):
    (folder / "a").write_text("1")
    return lambda _: int((folder / "a").read_text()), lambda: (folder / "a").write_text("22")


def rewritten_for_c(folder):
    if not seccomp.is_available():
        pytest.skip("needs Linux's seccomp")
    (folder / "a").write_text("1")
    return lambda _: read_in_c(folder / "a"), lambda: (folder / "a").write_text("22")


def rewritten_for_rust(folder):
    if not seccomp.is_available():
        pytest.skip("needs Linux's seccomp")
    files = pytest.importorskip("safetensors.numpy")
    files.save_file({"label": np.ones(1)}, folder / "a")
    return (
        lambda _: files.load_file(folder / "a")["label"],
        lambda: files.save_file({"label": np.zeros(1)}, folder / "a"),
    )


def one_for_each_sample(folder):
    for index in range(24):
        np.save(folder / f"{index}.npy", index)
    return lambda index: np.load(folder / f"{index}.npy"), lambda: np.save(folder / "13.npy", -1)


def made(folder):
    return lambda _: (folder / "flag").exists(), (folder / "flag").touch


def listed(folder):
    return lambda _: len(os.listdir(folder)), (folder / "new").touch


def updated_row(folder):
    execute(folder / "db", "create table t as select 1 as label")
    return (
        lambda _: execute(folder / "db", "select label from t")[0],
        lambda: execute(folder / "db", "update t set label = 2"),
    )


def mapped(folder):
    labels = np.memmap(folder / "a", np.int64, "w+", shape=(10**6,))
    return lambda index: int(labels[index]), lambda: labels.__setitem__(13, 7)


FILES = [rewritten, rewritten_for_c, rewritten_for_rust, one_for_each_sample, made, listed]


@pytest.mark.parametrize("make", [*FILES, updated_row, mapped])
def test_a_file_that_the_loop_changes(make, tmp_path_factory):
    loader = assert_followed(lambda: make(Path(tmp_path_factory.mktemp("store"))))
    assert "The loop changes" in found(loader.result, "shared-state").message


@pytest.mark.parametrize("was_set", [False, True])
def test_an_environment_variable(was_set, monkeypatch):
    def make():
        monkeypatch.setenv("LEVEL", "1") if was_set else monkeypatch.delenv("LEVEL", False)
        return lambda _: os.getenv("LEVEL", "0"), lambda: monkeypatch.setenv("LEVEL", "2")

    assert "variable LEVEL" in found(assert_followed(make).result, "shared-state").message


def test_files_and_variables_that_reading_does_not_use_keep_the_workers(tmp_path, monkeypatch):
    def change():
        (tmp_path / "checkpoint").write_text("weights")
        monkeypatch.setenv("STEP", "2")

    read, _ = rewritten(tmp_path)
    loader = twin(Reads(lambda index: (read(index), get_worker_info() is not None), length=24))
    assert all(batch[1].all() for batch in batches_of(loader, change))
    assert codes(loader.result) == []


@pytest.mark.parametrize(
    "mode", [lambda: torch.autocast("cpu"), torch.no_grad, torch.inference_mode]
)
def test_a_mode_that_holds_for_some_batches(mode):
    weight = torch.ones(2, 2)

    def read(index):
        return torch.ones(1, 2) @ weight, torch.is_grad_enabled()

    def run(loader):
        batches, taken = iter(loader), []
        for step in range(6):
            with mode() if step in (2, 3) else nullcontext():
                taken.append(next(batches))
        return taken

    assert_same(run(twin(Reads(read, length=24))), run(DataLoader(Reads(read, length=24), 4)))


def wide_rows():
    rows = np.zeros((2000, 3000), np.uint8)
    return lambda index: rows[index], lambda: rows.__setitem__((13, 2999), 1)


def tensor_through_numpy():
    rows = torch.zeros(2000, 500)
    return lambda index: rows[index], lambda: rows.numpy().__setitem__((13, 7), 1)


def frame(change):
    def make():
        table = pd.DataFrame({"name": list(map(str, range(50_000))), "label": 0})
        return lambda index: tuple(table.iloc[index]), lambda: change(table)

    return make


def nested_records():
    records = [{"boxes": [[0, 0, 1, 1]], "id": index} for index in range(5000)]
    return lambda i: records[i]["boxes"][0][3], lambda: records[13]["boxes"][0].__setitem__(3, 9)


def through_an_index():
    order, labels = np.arange(10**5)[::-1].copy(), np.zeros(10**5)
    return lambda index: labels[order[index]], lambda: labels.__setitem__(order[13], 1)


def far_from_its_row():
    labels = np.zeros(10**5)
    return lambda index: labels[index * 31 + 5], lambda: labels.__setitem__(13 * 31 + 5, 1)


LARGE = {
    "wide rows": wide_rows,
    "a tensor, through NumPy": tensor_through_numpy,
    "a frame's number": frame(lambda table: table.loc.__setitem__((13, "label"), 1)),
    "a frame's text": frame(lambda table: table.iat.__setitem__((13, 0), "other")),
    "a frame's column": frame(lambda table: table.__setitem__("label", 2)),
    "deep in a record": nested_records,
    "through an index": through_an_index,
    "far from its row": far_from_its_row,
}


@pytest.mark.parametrize("store", LARGE)
def test_one_value_of_a_large_store(store):
    assert "shared-state" in codes(assert_followed(LARGE[store]).result)


def test_one_row_behind_a_subset():
    def run(kind):
        labels = np.zeros(10**6)
        dataset = Subset(Reads(lambda index: labels[index], length=10**6), range(500, 524))
        return batches_of(kind(dataset), lambda: labels.__setitem__(513, 1))

    assert_same(run(twin), run(lambda dataset: DataLoader(dataset, 4)))


def test_state_that_only_a_c_library_holds():
    def make():
        digest = hashlib.sha1()
        return lambda _: digest.copy().digest()[0], lambda: digest.update(b"x")

    assert "made again" in found(assert_followed(make).result, "shared-state").message
