"""The disk cache's files: what they give back, how much they take, and what they survive."""

import errno
import fcntl
import multiprocessing
import os
import shutil
import stat
import tempfile
import time
from pathlib import Path

import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from loadtune import LoadtuneError
from loadtune.cache.disk import contents, direct, packing
from loadtune.cache.disk.choosing import usable_disk
from loadtune.cache.disk.folder import CacheFolder
from loadtune.cache.disk.store import DiskCache, DiskState
from loadtune.records.units import size_in_bytes
from loadtune.system import local_disks
from tests.cache.worker import needs_disk, noise, settle

pytestmark = needs_disk

KIB = 2**10
MIB = 2**20


def job(folder, max_disk=None):
    """The cache of a job that begins now."""
    settle()
    cache = DiskCache(str(folder), max_disk)
    cache.before_workers()
    settle()
    return cache


def name_of(number):
    return xxhash.xxh3_128_digest(str(number).encode())


def fill(store, numbers, size=10 * KIB):
    return [n for n in numbers if store.put(name_of(n), b"%d" % n, [noise(n, size)], size)]


def hits(store, numbers, size=10 * KIB):
    """Those of `numbers` that the store has. Each must be right."""
    entries = {number: store.get(name_of(number)) for number in numbers}
    found = {number: entry for number, entry in entries.items() if entry is not None}
    for number, entry in found.items():
        assert (entry.header, entry.read()) == (b"%d" % number, noise(number, size))
    return list(found)


def files_in(folder, pattern="loadtune-v*"):
    return sorted(Path(folder).rglob(pattern))


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def test_entries_outlive_their_job_and_only_their_owner_can_read_them(tmp_path):
    folder = tmp_path / "new" / "cache"
    assert fill(job(folder).decoded, range(3000), size=10) == list(range(3000))
    later = job(folder)
    assert hits(later.decoded, range(3100), size=10) == list(range(3000))
    assert hits(later.copies, range(10)) == fill(later.decoded, range(10), size=10) == []
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))]
    assert not any(mode & 0o177 and mode != 0o700 for mode in modes)


def test_a_running_job_sees_what_another_adds(tmp_path):
    one, other = job(tmp_path), job(tmp_path)
    assert hits(one.decoded, range(4)) == []
    fill(other.decoded, [0, 1])
    fill(one.decoded, [2, 3])
    assert hits(one.decoded, range(4)) == hits(other.decoded, range(4)) == [0, 1, 2, 3]


def test_later_writers_fill_up_the_segments_of_those_that_have_ended(tmp_path):
    for number in range(5):
        fill(job(tmp_path).decoded, [number])
    assert len(files_in(tmp_path, "*.segment")) == 1
    assert hits(job(tmp_path).decoded, range(5)) == list(range(5))


@given(
    kind=st.sampled_from(["flip", "cut", "zeros", "noise", "delete", "swap"]),
    pattern=st.sampled_from(["*.index", "*.segment"]),
    share=st.floats(0, 0.999),
)
def test_damage_costs_misses_which_the_next_job_makes_good(kind, pattern, share):
    with tempfile.TemporaryDirectory(dir=local_disks.local_folder()) as folder:
        first = DiskCache(folder, None)
        first.before_workers()
        fill(first.decoded, range(20), size=100)
        (path,) = files_in(folder, pattern)
        data = path.read_bytes()
        at = int(share * len(data))
        changed = {
            "flip": data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :],
            "cut": data[:at],
            "zeros": data[:at] + bytes(len(data) - at),
            "noise": data[:at] + noise(at, len(data)),
            "swap": data[at:] + data[:at],
        }
        path.unlink() if kind == "delete" else path.write_bytes(changed[kind])
        hits(first.decoded, range(20), size=100)
        second = DiskCache(folder, None).decoded
        fill(second, range(20), size=100)
        assert hits(second, range(20), size=100) == list(range(20))


def test_a_flipped_bit_anywhere_in_an_entry_is_a_miss():
    whole = b"".join(map(bytes, packing.pack(name_of(0), b"head", [b"bo", b"dy"])))
    assert packing.unpack(name_of(0), whole).read() == b"body"
    assert packing.unpack(name_of(1), whole) is None
    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]
        assert packing.unpack(name_of(0), flipped) is packing.unpack(name_of(0), whole[:at]) is None


def test_an_entry_of_another_format_is_a_miss_and_its_files_make_way(tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(packing, "FORMAT_VERSION", 2)
        fill(job(tmp_path).decoded, range(3))
    assert hits(job(tmp_path).decoded, range(3)) == []
    newer = files_in(tmp_path)[0].with_name("loadtune-v2-decoded-00000001.segment")
    newer.write_bytes(bytes(900 * KIB))
    assert len(fill(job(tmp_path, MIB).decoded, range(40))) == 40 and not newer.exists()


def test_data_that_does_not_fit_keeps_its_hits_from_job_to_job(tmp_path):
    store = job(tmp_path, MIB).decoded
    kept = fill(store, range(200))
    assert 70 < len(kept) < 102 and size_of(tmp_path) <= MIB and store.state is DiskState.FULL
    store = job(tmp_path, MIB).decoded
    assert [n for n in range(200) if hits(store, [n]) or fill(store, [n])] == kept


def test_new_data_takes_the_place_of_what_has_gone_unused_for_longest(tmp_path):
    older, newer, newest = range(30), range(30, 60), range(60, 110)
    fill(job(tmp_path, MIB).decoded, older)
    fill(job(tmp_path, MIB).decoded, newer)
    hits(job(tmp_path, MIB).decoded, older)
    assert fill(job(tmp_path, MIB).decoded, newest) == list(newest)
    store = job(tmp_path, MIB).decoded
    assert hits(store, older) == list(older) and len(hits(store, newer)) < 20
    assert size_of(tmp_path) <= MIB


def test_copies_of_files_come_before_decoded_data(tmp_path):
    cache = job(tmp_path, MIB)
    fill(cache.decoded, range(200))
    assert fill(cache.copies, range(60)) == list(range(60))
    later = job(tmp_path, MIB)
    hits(later.copies, [59])
    fill(later.decoded, range(200, 400))
    assert hits(later.copies, range(60)) == list(range(60)) and size_of(tmp_path) <= MIB


def test_a_lower_max_disk_shrinks_the_folder_before_any_worker_starts(tmp_path):
    fill(job(tmp_path, 4 * MIB).decoded, range(300))
    job(tmp_path, MIB)
    assert 0.7 * MIB < size_of(tmp_path) <= MIB


def test_an_entry_too_large_for_the_cache_stops_no_other(tmp_path):
    store = job(tmp_path, MIB).decoded
    assert fill(store, [0], size=MIB) == [] and fill(store, [1]) == [1]


@pytest.mark.parametrize("is_in_memory", [True, False])
def test_repeats_that_memory_has_not_kept_are_read_past_it(tmp_path, monkeypatch, is_in_memory):
    cache = job(tmp_path)
    size = 100_001
    fill(cache.decoded, range(3), size)
    reads = []

    def read_directly(*arguments, real=direct.read_directly):
        reads.append(real(*arguments))
        return reads[-1]

    monkeypatch.setattr(direct, "read_directly", read_directly)
    if not is_in_memory:
        monkeypatch.setattr(direct, "is_in_memory", lambda *_: False)
    assert hits(cache.decoded, range(3), size) == [0, 1, 2] and not reads
    cache.first_pass_ended()
    assert hits(cache.decoded, range(3), size) == [0, 1, 2]
    assert len(reads) == (0 if is_in_memory else 3)


def test_a_page_that_was_never_read_is_not_in_memory(tmp_path):
    with (tmp_path / "sparse").open("w+b", buffering=0) as file:
        file.write(b"written")
        file.truncate(64 * MIB)
        assert [direct.is_in_memory(file.fileno(), at) for at in (3, 32 * MIB)] == [True, False]


def fill_in_a_process(folder, first):
    fill(job(folder, 2 * MIB).decoded, range(first, first + 150))


@pytest.mark.fork
def test_jobs_that_write_at_once_stay_within_max_disk_together(tmp_path):
    writers = [
        multiprocessing.Process(target=fill_in_a_process, args=(tmp_path, first))
        for first in range(0, 600, 150)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 4 and size_of(tmp_path) <= 2 * MIB
    assert len(hits(job(tmp_path).decoded, range(600))) > 100


@pytest.mark.parametrize(("max_disk", "most"), [(None, 2 * MIB), (10**12, 3 * MIB)])
def test_it_leaves_room_on_the_disk(tmp_path, monkeypatch, max_disk, most):
    def small_disk(folder):
        """It has 10 MiB, of which other files take 6."""
        free = 4 * MIB - sum(file.written_bytes for file in folder.files())
        return os.statvfs_result((1, 1, 10 * MIB, free, free, 0, 0, 0, 0, 255))

    monkeypatch.setattr(CacheFolder, "disk_status", small_disk)
    fill(job(tmp_path, max_disk).decoded, range(500))
    assert 0.7 * most < size_of(tmp_path) <= most


@pytest.mark.parametrize("writes", range(5))
def test_a_disk_that_fills_in_the_middle_of_an_entry_costs_a_miss(tmp_path, monkeypatch, writes):
    cache = job(tmp_path)
    fill(cache.decoded, [0])
    left = iter(range(writes))

    def write(descriptor, data, real=os.write):
        if next(left, None) is None:
            real(descriptor, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(descriptor, data)

    with monkeypatch.context() as patched:
        patched.setattr(os, "write", write)
        stored = fill(cache.decoded, [1, 2])
    assert cache.decoded.state is DiskState.FAILED and 2 not in stored
    assert hits(cache.decoded, range(3)) == [0, *stored]
    cache.before_workers()
    fill(cache.decoded, range(3))
    assert hits(cache.decoded, range(3)) == [0, 1, 2]


def test_a_deleted_folder_costs_misses_and_is_made_again(tmp_path):
    cache = job(tmp_path / "cache")
    fill(cache.decoded, range(3))
    shutil.rmtree(tmp_path / "cache")
    assert hits(cache.decoded, range(3)) == fill(cache.decoded, [3]) == []
    cache.before_workers()
    assert fill(cache.decoded, [3]) == hits(job(tmp_path / "cache").decoded, range(4)) == [3]


def test_a_job_goes_on_after_its_cache_is_cleared(tmp_path):
    store = job(tmp_path).decoded
    fill(store, range(3))
    hits(store, range(3))
    assert contents.clear(CacheFolder(str(tmp_path))) > 30 * KIB and not files_in(tmp_path)
    assert hits(store, range(3)) == []
    assert fill(store, range(3)) == hits(job(tmp_path).decoded, range(3)) == [0, 1, 2]


def test_nothing_waits_for_a_job_that_has_stopped_with_its_locks(tmp_path):
    fill(job(tmp_path, MIB).decoded, range(200))
    held = [path.open("rb") for path in files_in(tmp_path)]
    for file in held:
        fcntl.flock(file, fcntl.LOCK_EX)
    store = job(tmp_path, MIB).decoded
    assert len(fill(store, range(200, 300))) < 5 and len(hits(store, range(200))) > 70
    for file in held:
        file.close()


def test_it_deletes_and_changes_no_file_that_it_did_not_make(tmp_path):
    fill(job(tmp_path, MIB).decoded, range(50))
    segment = files_in(tmp_path, "*.segment")[0]
    theirs = [tmp_path / "model.pt", segment.with_name("notes"), segment.with_suffix(".bak")]
    for path in theirs:
        path.write_bytes(b"mine")
        os.utime(path, (0, 0))
    link = segment.with_name("loadtune-v1-decoded-0000000f.segment")
    link.symlink_to(theirs[0])
    os.link(segment, tmp_path / "backup")
    backup = segment.read_bytes()
    fill(job(tmp_path, MIB).decoded, range(50, 300))
    contents.clear(CacheFolder(str(tmp_path)))
    assert [path.read_bytes() for path in (*theirs, link)] == [b"mine"] * 4
    assert (tmp_path / "backup").read_bytes() == backup and not segment.exists()


def test_files_from_before_the_clock_was_set_back_make_way(tmp_path):
    fill(job(tmp_path, MIB).decoded, range(200))
    for path in files_in(tmp_path):
        os.utime(path, (time.time() + 3600,) * 2)
    assert len(fill(job(tmp_path, MIB).decoded, range(200, 250))) == 50


@pytest.mark.parametrize(
    ("kind", "why"), [("nfs4", r"\(nfs4\) is not a local disk's"), ("tmpfs", "in memory")]
)
def test_a_folder_that_is_not_local_is_refused(tmp_path, monkeypatch, kind, why):
    monkeypatch.setattr(local_disks, "file_system_of", lambda *_: kind)
    with pytest.raises(LoadtuneError, match=f"cannot be the cache_dir, because .*{why}"):
        usable_disk(tmp_path / "cache", None)
    assert not list(tmp_path.iterdir())


def test_another_users_folder_is_refused_and_never_read(tmp_path, monkeypatch):
    fill(job(tmp_path).decoded, [0])
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(LoadtuneError, match=r"another user\. Give a folder of your own"):
        usable_disk(tmp_path, None)
    assert hits(job(tmp_path).decoded, [0]) == []


@pytest.mark.parametrize(
    ("given_dir", "why"),
    [("file", "not a folder"), ("file/below", "cannot be opened"), (7, "path"), ("", "path")],
)
def test_a_bad_cache_dir_is_named(tmp_path, monkeypatch, given_dir, why):
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("mine")
    with pytest.raises(LoadtuneError, match=f"cache_dir.*{why}"):
        usable_disk(given_dir, None)


@pytest.mark.parametrize(
    ("text", "size"),
    [("4GB", 4 * 10**9), ("1.5 gb", 15 * 10**8), ("512MiB", 2**29), ("2T", 2 * 10**12), ("7", 7)],
)
def test_sizes_may_be_text(text, size):
    assert size_in_bytes("max_disk", text) == size
