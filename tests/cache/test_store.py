import multiprocessing
import os
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtune.cache.samples.status import SharedStatus
from loadtune.cache.store.memory import MemoryStore


def kept(store, name):
    parts = store.get(name)
    return parts and list(map(bytes, parts))


@given(st.lists(st.tuples(st.binary(max_size=2), st.lists(st.binary(max_size=900), min_size=1))))
def test_it_gives_back_the_first_of_each_name_until_it_is_full(entries):
    store = MemoryStore.create(20_000, 8)
    expected = {}
    for name, parts in entries:
        store.put(name, parts)
        if not store.is_full:
            expected.setdefault(name, parts)
    assert {name: kept(store, name) for name, _ in entries} == {
        name: expected.get(name) for name, _ in entries
    }
    assert store.used <= store.size


class KillsWhenCopied:
    """`put` asks for its length twice, and again once the entry has its room."""

    asked = 0

    def __len__(self):
        self.asked += 1
        if self.asked == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return 8


def die_holding_the_lock(store):
    with store.locked():
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.fork
@pytest.mark.parametrize(
    "die", [lambda store: store.put(b"a", [b"half", KillsWhenCopied()]), die_holding_the_lock]
)
def test_a_killed_writer_leaves_no_entry_and_no_lock(die):
    store = MemoryStore.create(20_000, 8)
    child = multiprocessing.Process(target=die, args=(store,))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and store.get(b"a") is None
    store.put(b"a", [b"whole"])
    assert kept(store, b"a") == [b"whole"]


@pytest.mark.fork
def test_writers_side_by_side_spoil_nothing():
    store = MemoryStore.create(2**22, 2000)
    names = [str(n).encode() for n in range(500)]

    def write():
        for name in names:
            store.put(name, [name * 100])

    children = [multiprocessing.Process(target=write) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [kept(store, name) for name in names] == [[name * 100] for name in names]


def test_a_cut_only_moves_earlier_and_a_stop_stays():
    board = SharedStatus(MemoryStore.create(0, 1))
    for cuts in ({"a": 3}, {"a": 4}, {"a": 1, "b": 2}):
        board.post(cuts=cuts)
    board.post(stop="first")
    board.post(stop="second")
    assert board.read() == (3, ("first", {"a": 1, "b": 2}, None))


def test_more_cuts_than_the_header_holds_stop_the_cache():
    board = SharedStatus(MemoryStore.create(0, 1))
    board.post(cuts={f"transform {number}": 0 for number in range(1000)})
    assert board.read() == (1, ("Too many transforms are random.", {}, "misfit"))


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs /proc")
def test_its_memory_goes_with_its_last_holder():
    store = MemoryStore.create(0, 1)
    address = store.address
    other = MemoryStore.attach(address)
    other.put(b"a", [b"b"])
    assert kept(store, b"a") == [b"b"]
    del store
    assert MemoryStore.attach(address) is None


class RunsWhenCopied(bytes):
    """A part that lets another writer in after its room is taken, and before its commit."""

    def __new__(cls, store, meanwhile):
        part = super().__new__(cls, b"late")
        part.store = store
        part.used = store.used
        part.meanwhile = [meanwhile]
        return part

    def __len__(self):
        if self.store.used > self.used and self.meanwhile:
            self.meanwhile.pop()()
        return super().__len__()


def test_a_name_that_two_writers_put_at_once_counts_once():
    store = MemoryStore.create(2**20, 4)
    store.put(b"a", [RunsWhenCopied(store, lambda: store.put(b"a", [b"first"]))])
    assert store.entries == 1 and kept(store, b"a") == [b"first"]


def test_a_writer_that_is_overtaken_does_not_crowd_the_index():
    def fill(store):
        for number in range(1000):
            store.put(b"%d" % number, [b"x"])

    alone = MemoryStore.create(2**20, 4)
    overtaken = MemoryStore.create(2**20, 4)
    fill(alone)
    overtaken.put(b"a", [RunsWhenCopied(overtaken, lambda: fill(overtaken))])
    assert overtaken.is_full and overtaken.entries == alone.entries
