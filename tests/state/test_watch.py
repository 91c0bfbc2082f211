"""The watch sees each kind of change, and none where there is none."""

import array
import collections
import copy
import dataclasses
import functools
import io
import itertools
import multiprocessing
import sqlite3
import threading
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import loadtune
from loadtune.pipeline.source import Source
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import blind_spot, learn_row_rules
from loadtune.state.values.digest import checksum, digest_of
from loadtune.state.watch import StateWatch
from loadtune.state.writes import StateMemo
from tests import stateful
from tests.samples import Numbers, Reads


@dataclasses.dataclass
class Record:
    label: int
    boxes: object = None


def frame(rows=8):
    return pd.DataFrame(
        {
            "path": [f"{row}.jpg" for row in range(rows)],
            "label": np.zeros(rows, int),
            "weight": pd.array([1] * rows, "Int64"),
            "kind": pd.Categorical(["a", "b"] * (rows // 2)),
            "boxes": [[0] for _ in range(rows)],
        }
    )


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    return tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "?": 1}, "?"))


def set_cell(column, value):
    def change(table):
        table.at[3, column] = value

    return change


CHANGES = {
    "frame's number": (frame, set_cell("label", 1)),
    "frame's text": (frame, set_cell("path", "other")),
    "frame's nullable": (frame, set_cell("weight", None)),
    "frame's category": (frame, set_cell("kind", "a")),
    "frame's list": (frame, lambda table: table.at[3, "boxes"].append(1)),
    "frame's column": (frame, lambda table: table.insert(0, "new", 0)),
    "frame's order": (frame, lambda table: table.sort_values("kind", inplace=True)),
    "series": (lambda: pd.Series(np.zeros(8)), lambda series: series.__setitem__(3, 1)),
    "tokens": (tokenizer, lambda each: each.add_tokens(["new"])),
    "truncation": (tokenizer, lambda each: each.enable_truncation(3)),
    "one value of 20 MB": (lambda: np.zeros(2_500_000), lambda values: values.put(1_234_567, 1)),
    "tensor through numpy": (lambda: torch.zeros(500_000), lambda t: t.numpy().put(4321, 1)),
    "base of a read-only view": (
        lambda: np.broadcast_to(np.zeros(3), (2, 3)),
        lambda view: view.base.fill(1),
    ),
    "one record of many": (
        lambda: [Record(0, np.zeros(2)) for _ in range(500)],
        lambda records: records[321].boxes.fill(1),
    ),
    "one entry of many": (lambda: dict.fromkeys(range(50_000), 0), lambda d: d.update({777: 1})),
    "set": (lambda: {1}, lambda members: members.add(2)),
    "bytes": (lambda: bytearray(8), lambda values: values.__setitem__(3, 1)),
    "array module": (lambda: array.array("i", [0]), lambda values: values.append(1)),
    "shared value": (lambda: multiprocessing.Value("i"), lambda v: setattr(v, "value", 1)),
    "image": (lambda: Image.new("L", (4, 4)), lambda image: image.putpixel((1, 1), 9)),
    "text in memory": (io.StringIO, lambda text: text.write("a")),
    "private to a library": (threading.Event, threading.Event.set),
    "thread-local": (threading.local, lambda own: setattr(own, "size", 1)),
    "ordered dict": (collections.OrderedDict, lambda table: table.update(a=1)),
    "counter": (itertools.count, next),
    "new hook": (torch.nn.ReLU, lambda module: module.register_forward_hook(print)),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_is_seen(what):
    make, change = CHANGES[what]
    item = make()
    watch = StateWatch(Graph({"item": item}))
    assert watch.changes() == [] and blind_spot(watch) is None and watch.graph.opaque == []
    change(item)
    assert watch.changes() and all(cell.path.startswith("item") for cell in watch.changes())


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (frame, lambda table: (table.iloc[3], table["label"].sum(), table.loc[2, "path"], table.T)),
        (lambda: [Path("a", str(n)) for n in range(500)], lambda paths: set(map(str, paths))),
        (lambda: [{"path": Path("a", "b")}], lambda records: records[0]["path"].parts),
        (tokenizer, lambda each: each.encode("a")),
        (lambda: bytearray(8), lambda values: (values.append(0), values.pop())),
    ],
    ids=["frame", "paths", "path in a record", "tokenizer", "a buffer can still be resized"],
)
def test_using_it_is_no_change(make, use):
    item = make()
    watch = StateWatch(Graph({"item": item}))
    use(item)
    assert watch.changes() == []


def test_a_transformers_vocabulary_is_compared_by_its_length():
    transformers = pytest.importorskip("transformers")
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer())
    wrapper.words = dict.fromkeys(range(10**5), 0)
    watch = StateWatch(Graph({"item": wrapper}))
    assert watch.large == {} and watch.changes() == []
    wrapper.words[-1] = 0
    assert [cell.path for cell in watch.changes()] == ["item.words"]


def test_what_a_handle_keeps_in_memory():
    event = multiprocessing.Event()
    database = sqlite3.connect(":memory:")
    watch = StateWatch(Graph({"event": event, "database": database}))
    event.set()
    database.executescript("create table t (a); insert into t values (1)")
    assert {cell.path for cell in watch.changes()} == {"event", "database"}
    database.close()


def test_an_hdf5_file_that_is_open_for_writing_cannot_be_compared(tmp_path):
    h5py = pytest.importorskip("h5py")
    for mode, unseen in (("w", {"file": "is open for writing"}), ("r", {})):
        with h5py.File(tmp_path / "a", mode) as file:
            assert Graph({"file": file}).unseen == unseen


@pytest.mark.parametrize("refer", [weakref.ref, weakref.proxy])
def test_what_a_weak_reference_leads_to(refer):
    dataset = Numbers()
    watch = StateWatch(Graph({"item": refer(dataset)}))
    dataset.length += 1
    assert [cell.path for cell in watch.changes()] == ["item.length"]


def test_a_module_that_the_code_imports_as_it_runs(monkeypatch):
    def read(index):
        from tests import stateful as imported

        return imported.SCALE

    watch = StateWatch(Graph({"read": read}))
    monkeypatch.setattr(stateful, "SCALE", 9)
    assert [cell.path for cell in watch.changes()] == ["tests.stateful.SCALE"]


class Splits(Numbers):
    split = "train"
    train_size = 1

    def read(self, index):
        return getattr(self, f"{self.split}_size") + ImageFile.MAXBLOCK


def test_a_name_that_the_code_builds_and_a_librarys_setting_that_it_names(monkeypatch):
    watch = StateWatch(Graph({"dataset": (dataset := Splits())}))
    dataset.train_size = 2
    monkeypatch.setattr(ImageFile, "MAXBLOCK", 1)
    assert {cell.path for cell in watch.changes()} == {"dataset.train_size", "ImageFile.MAXBLOCK"}


def test_a_file_behind_a_map_or_a_handle(tmp_path):
    np.zeros(8).tofile(tmp_path / "a")
    writable = np.memmap(tmp_path / "a", mode="r+")
    writable[0] = 1
    with open(tmp_path / "a", "rb") as file:
        watch = StateWatch(Graph({"map": np.memmap(tmp_path / "a", mode="r"), "file": file}))
        writable[1] = 1
        assert "map" in {cell.path for cell in watch.changes()}
        (tmp_path / "a").write_bytes(bytes(128))
        assert "file" in {cell.path for cell in watch.changes()}


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: (n for n in range(9)), "iterator"),
        (lambda: np.zeros(2**28, np.uint8), "too large"),
        (lambda: multiprocessing.Queue(), "another process"),
    ],
)
def test_what_cannot_be_compared_is_named(make, why):
    assert why in blind_spot(StateWatch(Graph({"item": make()}))).message


def test_handles_and_our_own_state_are_passed_over():
    loader = loadtune.DataLoader(Numbers(), 4)
    next(batches := iter(loader))
    roots = {"lock": threading.Lock(), "database": sqlite3.connect(":memory:"), "loader": loader}
    watch = StateWatch(Graph(roots | {"cached": functools.cache(len)}))
    next(batches)
    assert watch.changes() == [] and blind_spot(watch) is None and watch.graph.opaque == []
    roots["database"].close()


ROWS = 40_000
BIG = np.zeros((ROWS, 4))
ORDER = np.arange(ROWS)[::-1].copy()
TABLE = frame(ROWS)
NAMES = [str(row) for row in range(ROWS)]
LABELS = dict.fromkeys(NAMES, 0)


def rules_for(dataset):
    source = Source.of(DataLoader(dataset, 4, collate_fn=list))
    return learn_row_rules([[0], [1], [7]], StateMemo(), source)


@pytest.mark.parametrize(
    ("read", "rules"),
    [
        (lambda i: BIG[i, :2], {"BIG": ""}),
        (lambda i: BIG[ORDER[i]], {"BIG": "ORDER", "ORDER": ""}),
        (lambda i: LABELS.get(NAMES[i]), {"LABELS": "NAMES", "NAMES": ""}),
        (lambda i: (TABLE.iloc[i], TABLE["label"][i], TABLE.label.values[i]), {"TABLE": ""}),
        (lambda i: BIG[i // 4], {}),
        (lambda i: BIG[i : i + 2], {}),
        (lambda i: BIG[i] - BIG.mean(), {}),
        (lambda i: (BIG * 2)[i], {}),
        (lambda i: BIG[i] if i < 0 else 0, {}),
    ],
)
def test_only_a_store_that_is_seen_to_be_read_by_row_is_compared_by_row(read, rules):
    assert rules_for(Reads(read, length=ROWS)) == rules


def test_keys_that_wrap_around_are_not_taken_for_rows():
    assert rules_for(Reads(lambda i: BIG[i % ROWS], length=2 * ROWS)) == {}


def test_rows_are_followed_through_torchs_wrappers():
    parts = [TensorDataset(torch.zeros(ROWS, 4)) for _ in range(2)]
    rules = rules_for(Subset(ConcatDataset(parts), range(5, ROWS)))
    assert rules == {f"dataset.dataset.datasets[{part}].tensors[0]": "" for part in (0, 1)}


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.lists(st.integers(0, 9)).map(np.array),
    lambda inner: st.lists(inner, max_size=3) | st.builds(Record, inner, inner),
    max_leaves=6,
)


@given(VALUES, VALUES)
def test_two_values_have_one_digest_only_if_they_are_equal(one, other):
    assert (digest_of(one) == digest_of(other)) == (repr(one) == repr(other))
    assert digest_of([one, one]) == digest_of([one, copy.deepcopy(one)])


def test_a_value_that_holds_itself_has_a_digest():
    record = Record(0)
    record.boxes = [record]
    before = digest_of(record)
    record.label = 1
    assert digest_of(record) != before


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ((3, "cat", b"a", 0.5, list(range(20))), 15850286696767476878),
        ({"x": torch.arange(6.0), "y": np.arange(3, dtype="i4")}, 2302812525166531348),
        (np.arange(2**21, dtype="i4"), 17685377418218311115),
        (np.array([1, "a", None], object), 792951416843761416),
    ],
    ids=["plain", "arrays", "large array", "objects"],
)
def test_checksums_stay_as_saved_loader_states_have_them(sample, expected):
    assert checksum(sample) == expected
