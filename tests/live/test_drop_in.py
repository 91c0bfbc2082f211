"""One suite for the stock loader and for ours: live, and fixed to each kind of reader."""

import copy
import functools
import inspect
import os
import pickle
import time

import pytest
import torch
from torch.utils import data

import loadtune
from tests import samples
from tests.conftest import children
from tests.helpers import assert_same, draw_all, never_screen, seed_all, tensors
from tests.samples import Numbers

LOADERS = {
    "stock": data.DataLoader,
    "stock, a worker": functools.partial(data.DataLoader, num_workers=1),
    "live": loadtune.DataLoader,
    "live, workers": functools.partial(loadtune.DataLoader, num_workers=2),
    "threads": functools.partial(loadtune.DataLoader, config=loadtune.Config(threads=3)),
    "persistent": functools.partial(
        loadtune.DataLoader, config=loadtune.Config(num_workers=2, persistent_workers=True)
    ),
}


@pytest.fixture(params=LOADERS)
def make(request):
    return LOADERS[request.param]


@pytest.fixture(params=[data.DataLoader, loadtune.DataLoader], ids=["stock", "ours"])
def kind(request):
    return request.param


def rows(batches):
    return [batch.tolist() for batch in batches]


def test_the_stock_arguments_come_in_the_stock_order():
    stock, ours = (inspect.signature(k).parameters for k in (data.DataLoader, loadtune.DataLoader))
    for theirs, mine in zip(stock.values(), ours.values(), strict=False):
        assert (theirs.name, theirs.default, theirs.kind) == (mine.name, mine.default, mine.kind)
    assert all(p.kind is p.KEYWORD_ONLY for name, p in ours.items() if name not in stock)
    assert issubclass(loadtune.DataLoader, data.DataLoader)


@pytest.mark.parametrize(("drop_last", "expected"), [(False, [[0, 1], [2]]), (True, [[0, 1]])])
def test_length_and_drop_last(make, drop_last, expected):
    loader = make(Numbers(3), 2, drop_last=drop_last)
    assert len(loader) == len(iter(loader)) == len(expected)
    assert rows(loader) == rows(loader) == expected


def test_an_empty_dataset_gives_nothing(make):
    assert list(make([], 2)) == []


def test_sampler_and_set_epoch(make):
    sampler = data.DistributedSampler(Numbers(12), num_replicas=2, rank=1)
    loader = make(Numbers(12), 6, sampler=sampler)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        assert rows(loader) == [list(sampler)]


def test_batch_sampler_collate_and_no_batching(make):
    assert list(make(Numbers(), batch_sampler=[[3, 1], [7]], collate_fn=sum)) == [4, 7]
    assert list(make(Numbers(3), batch_size=None)) == [0, 1, 2]


class Batched(Numbers):
    def __getitems__(self, indices):
        return [index + 100 * len(indices) for index in indices]


def test_getitems(make):
    assert rows(make(Batched(3), 2)) == [[200, 201], [102]]


@pytest.mark.parametrize("own_generator", [True, False])
def test_shuffling_and_the_loops_stream_match_the_stock_loader(make, own_generator):
    def run(build):
        seed_all(0)
        generator = torch.Generator().manual_seed(5) if own_generator else None
        loader = build(Numbers(12), 4, shuffle=True, generator=generator)
        return [(batch.tolist(), draw_all()) for _ in range(2) for batch in loader]

    assert run(make) == run(data.DataLoader)


def test_an_exception_keeps_its_type_and_the_epoch_goes_on(make):
    batches = iter(make(samples.FailsAt(2, FileNotFoundError("gone"), length=6), 2))
    assert next(batches)[0, 0] == 0
    with pytest.raises(FileNotFoundError, match="gone"):
        next(batches)
    assert [batch[0, 0] for batch in batches] == [4]


def test_break_then_a_fresh_iter(make):
    loader = make(Numbers(40), 2)
    assert next(iter(loader)).tolist() == [0, 1]
    for batch in loader:
        if batch[0] == 6:
            break
    assert torch.cat(list(loader)).tolist() == list(range(40))


def test_two_iterators_and_two_loaders_at_once(make):
    train = make(Numbers(6), 2)
    validation = make(Numbers(4), 4)
    for one, other in zip(train, train, strict=True):
        assert one.tolist() == other.tolist()
        assert rows(validation) == [[0, 1, 2, 3]]


def test_pickling_and_copying(make):
    loader = make(Numbers(4), 2)
    assert rows(loader) == [[0, 1], [2, 3]]
    for clone in (copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert rows(clone) == [[0, 1], [2, 3]]


def test_iterable_datasets(make):
    loader = make(samples.Stream(12, shards=2), 3)
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(12))


def test_workers_end_with_the_epoch_the_iterator_or_the_loader(kind, monkeypatch):
    never_screen(monkeypatch)
    build = functools.partial(kind, Numbers(8), 2, num_workers=2)
    before = children()
    loader = build()
    assert children() == before
    list(loader)
    assert children() == before
    loader = build()
    batches = iter(loader)
    for _ in range(3):
        next(batches)
    assert len(children()) >= len(before) + 2
    del batches
    assert children() == before
    loader = build(persistent_workers=True)
    list(loader)
    assert len(children()) == len(before) + 2
    del loader
    assert children() == before


def first_waits_for(path, length):
    """Makes a dataset whose first sample cannot be read until `path` exists."""

    def read(index):
        while index == 0 and not path.exists():
            time.sleep(0.005)
        return index

    return samples.Reads(read, length=length)


def test_timeout(kind, tmp_path):
    loader = kind(first_waits_for(tmp_path / "go", 1), num_workers=1, timeout=0.1)
    batches = iter(loader)
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    (tmp_path / "go").touch()


def test_out_of_order(kind, tmp_path):
    batches = iter(kind(first_waits_for(tmp_path / "go", 8), None, num_workers=2, in_order=False))
    first = next(batches)
    (tmp_path / "go").touch()
    assert first == 1 and sorted([first, *batches]) == list(range(8))


def test_worker_init_fn_sees_the_users_dataset(kind):
    loader = kind(samples.NeedsInit(4), 2, num_workers=2, worker_init_fn=samples.set_offset)
    assert rows(loader) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    "arguments",
    [{"num_workers": -1}, {"prefetch_factor": 2}, {"persistent_workers": True}, {"timeout": -1}],
)
def test_bad_arguments(kind, arguments):
    with pytest.raises(ValueError):
        kind(Numbers(), **arguments)


def test_tensors(make):
    assert_same(list(make(tensors(), 10)), list(data.DataLoader(tensors(), 10)))


@pytest.mark.parametrize(
    "name", ["device", "config", "epochs", "steps", "allow", "ignore", "result"]
)
def test_a_subclass_keeps_its_own_attributes(kind, name):
    class Before(kind):
        def __init__(self, *arguments):
            setattr(self, name, "mine")
            super().__init__(*arguments)

    after = kind(Numbers(4), 2)
    declared = type("Declared", (kind,), {name: property(lambda _: "mine")})
    setattr(after, name, "mine")
    for loader in (Before(Numbers(4), 2), after, declared(Numbers(4), 2)):
        assert next(iter(loader)).tolist() == [0, 1] and getattr(loader, name) == "mine"


@pytest.mark.parametrize("dataset", [Numbers(4), samples.Stream(4)], ids=["map", "iterable"])
def test_a_subclass_may_wrap_the_iterator(kind, dataset):
    class Scaled(kind):
        def _get_iterator(self):
            return (batch * 10 for batch in super()._get_iterator())

    assert rows(Scaled(dataset, 2)) == [[0, 10], [20, 30]]


@pytest.mark.fork
def test_a_subclass_may_make_torchs_persistent_iterator_itself(kind):
    class Own(kind):
        _get_iterator = data.DataLoader._get_iterator

    loader = Own(
        samples.Reads(lambda _: os.getpid(), length=2), 2, num_workers=1, persistent_workers=True
    )
    assert rows(loader) == rows(loader)


@pytest.mark.fork
@pytest.mark.parametrize("iterable", [False, True])
def test_persistent_workers_stay_until_a_framework_resets_them(kind, iterable, monkeypatch):
    never_screen(monkeypatch)
    dataset = (
        samples.Yields(lambda: [os.getpid()])
        if iterable
        else samples.Reads(lambda _: os.getpid(), length=1)
    )
    loader = kind(dataset, num_workers=1, persistent_workers=True)
    first = rows(loader)
    assert rows(loader) == first
    loader._iterator._shutdown_workers()
    loader._iterator = None
    assert not children() and rows(loader) != first
