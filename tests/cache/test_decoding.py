"""The cache as a whole: who shares its store, its bound, its failures, and what it leaves."""

import io
import multiprocessing
import os
import signal
import threading

import pytest
from PIL import Image, ImageFile

from loadtune.cache.decode import decoding
from loadtune.cache.decode.decoding import DecodeCache
from loadtune.cache.decode.lookup import content
from loadtune.cache.decode.lookup.admission import StopReason
from loadtune.cache.store.temp_file import TempFileStore
from loadtune.state.files.guard import FileGuard, enter_guard
from loadtune.system import limits, local_disks
from loadtune.system.process import descriptors
from tests.cache.worker import Worker, eager, needs_disk, noise
from tests.conftest import TORCHRUN, python

pytestmark = needs_disk

SIDE = 64
ENTRY_BYTES = SIDE * SIDE


def files(count, first=0):
    made = []
    for seed in range(first, first + count):
        file = io.BytesIO()
        Image.frombytes("L", (SIDE, SIDE), noise(seed, ENTRY_BYTES)).save(file, "PNG")
        made.append(file.getvalue())
    return made


def decode(batch):
    return [Image.open(io.BytesIO(data)).tobytes() for data in batch]


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.slow) for m in ("spawn", "forkserver"))]
)
def test_a_later_worker_gets_what_an_earlier_one_stored(method):
    cache = eager(DecodeCache.open(2**24, 5, 5))
    batch = files(5)
    for _ in range(2):
        with Worker(cache, method) as worker:
            assert worker.call(decode, batch) == decode(batch)
    usage = cache.usage()
    assert (usage.hits, usage.misses, usage.stopped) == (5, 5, None)
    assert usage.admitted_bytes == cache.used > 5 * ENTRY_BYTES
    assert usage.avoided_seconds == pytest.approx(usage.miss_seconds)
    assert usage.hit_seconds > 0
    assert not hasattr(ImageFile.ImageFile.load, "__wrapped__")


def test_loaders_share_a_store_and_keep_their_own_counts():
    first, second = (eager(DecodeCache.open(2**24, None, 1)) for _ in range(2))
    apart = eager(DecodeCache.private(2**24))
    for cache in (first, second, apart):
        with Worker(cache) as worker:
            worker.call(decode, files(3))
    assert [cache.usage()[:2] for cache in (first, second, apart)] == [(0, 3), (3, 0), (0, 3)]


def test_the_bound_holds_with_several_writers():
    cache = eager(DecodeCache.private(50 * ENTRY_BYTES))
    batches = [files(40, first) for first in (0, 20, 40)]
    with Worker(cache) as one, Worker(cache) as two, Worker(cache) as three:
        for _ in range(2):
            started = [w.start(decode, b) for w, b in zip((one, two, three), batches, strict=True)]
            assert [each.result() for each in started] == [decode(batch) for batch in batches]
    assert 48 * ENTRY_BYTES < cache.used <= 50 * ENTRY_BYTES
    assert cache.usage().stopped == StopReason.FULL


def test_running_workers_see_that_admission_is_closed(worker):
    worker.call(decode, files(2))
    used = worker.cache.used
    worker.cache.close_admission()
    worker.call(decode, files(4))
    assert worker.cache.used == used
    assert worker.cache.usage().hits == 2
    assert worker.cache.usage().stopped == StopReason.CLOSED


def test_lookups_back_off_and_come_back():
    with Worker(eager(DecodeCache.private(21 * ENTRY_BYTES))) as worker:
        worker.call(decode, files(100))
        worker.call(decode, files(20))
        assert worker.cache.usage()[:2] == (2, 118)
        worker.call(decode, files(20))
        assert worker.cache.usage()[:2] == (22, 118)


def fill_disk_at(size):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_disk_costs_only_misses(worker):
    batch = files(6)
    worker.call(fill_disk_at, int(2.5 * ENTRY_BYTES))
    assert worker.hits_in_repeat(decode, batch) == 2
    assert worker.cache.usage().stopped == StopReason.WRITE_FAILED


def test_an_entry_that_cannot_be_read_is_a_miss(worker):
    batch = files(2)
    worker.call(decode, batch)
    os.truncate(f"/proc/self/fd/{worker.cache.store._descriptor}", ENTRY_BYTES // 2)
    assert worker.hits_in_repeat(decode, batch) == 0


def test_a_killed_writer_leaves_no_entry():
    def body():
        yield b"half"
        os.kill(os.getpid(), signal.SIGKILL)

    store = TempFileStore.create(local_disks.local_folder(), 1000)
    if (pid := os.fork()) == 0:
        store.put(b"name", b"", body(), 8, limit=1000)
    os.waitpid(pid, 0)
    assert store.get(b"name") is None
    assert store.put(b"name", b"head", [b"all ", b"here"], 8, limit=1000)
    entry = store.get(b"name")
    assert (entry.header, entry.read()) == (b"head", b"all here")


def be_guarded(address):
    descriptors.own_files()
    enter_guard(address)


def test_a_worker_under_the_file_guard_may_write_to_the_store(worker):
    guard = FileGuard(is_on=True, deletes_made=False)
    try:
        worker.call(decode, files(1))
        worker.call(be_guarded, guard.address)
        assert worker.hits_in_repeat(decode, files(3)) == 3
        guard.raise_if_stopped()
    finally:
        guard.close()


def test_nothing_is_left_once_the_last_cache_is_dropped(no_collector, tmp_path, monkeypatch):
    monkeypatch.setattr(local_disks, "local_folder", lambda: str(tmp_path))
    # The counts lie in the heap of multiprocessing, which opens one file for good.
    multiprocessing.RawArray("B", 1)
    before = open_descriptors()
    first = DecodeCache.open(2**24, None, 1)
    assert open_descriptors() == before + 3
    second = DecodeCache.open(2**24, None, 1)
    assert not list(tmp_path.iterdir())
    del first
    assert open_descriptors() == before + 3
    del second
    assert open_descriptors() == before


def test_the_default_size_leaves_room_in_memory_and_on_the_disk(monkeypatch):
    monkeypatch.setattr(limits, "memory_free", lambda: 4000)
    for free, size in ((10**6, 1000), (5000, 500)):
        monkeypatch.setattr(local_disks, "free_bytes", lambda _, free=free: free)
        assert decoding.default_size() == size


def test_without_a_local_disk_there_is_no_cache(monkeypatch):
    monkeypatch.setattr(local_disks, "local_folder", lambda: None)
    assert decoding.default_size() == 0
    assert DecodeCache.private(2**24) is None


def test_a_temporary_folder_in_memory_is_passed_over(monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    assert local_disks.local_folder() not in ("/dev/shm", None)


def test_a_path_is_on_the_deepest_and_latest_mount():
    mounts = "a / ext4 rw\nb /tmp xfs rw\nc /tmp tmpfs rw\nd /my\\040data nfs4 rw"
    kinds = [local_disks.file_system_of(path, mounts) for path in ("/tmp", "/tmp2", "/my data/x")]
    assert kinds == ["tmpfs", "ext4", "nfs4"]


def test_nothing_is_taken_from_a_named_pipe(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    writer = threading.Thread(target=path.write_bytes, args=[b"words"])
    writer.start()
    assert content.read_path(path) is None
    assert content.settled_stamp(path) is None
    assert path.read_bytes() == b"words"
    writer.join()


@pytest.mark.slow
def test_the_ranks_of_a_node_share_a_store(script):
    program = script("""
        import torch.distributed as dist
        from loadtune.cache.decode.decoding import DecodeCache

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        store = DecodeCache.open(2**24, None, 1).store
        assert store.put(bytes([rank]), b"", [bytes([rank])], 1, limit=100)
        dist.barrier()
        assert store.get(bytes([1 - rank])).read() == bytes([1 - rank])
        dist.barrier()
        dist.destroy_process_group()
    """)
    done = python(*TORCHRUN, program)
    assert done.returncode == 0, done.stderr
