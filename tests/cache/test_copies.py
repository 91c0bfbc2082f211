"""Copies of files on slow storage. A folder on the same disk stands in for the mount."""

import builtins
import gzip
import io
import json
import mmap
import os
import pickle
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.io import decode_image, read_file

from loadtune.cache.copies import opening
from loadtune.cache.copies.blocks import BLOCK_BYTES, BlockCopies
from loadtune.cache.copies.mounts import MountTimes
from loadtune.cache.copies.stamps import ContentStamp, stamp_at
from loadtune.cache.decode.decoding import DecodeCache
from loadtune.cache.disk.store import DiskCache
from loadtune.system import local_disks
from tests.cache.worker import Worker, attempt, eager, needs_disk, noise, outcome, settle

pytestmark = [needs_disk, pytest.mark.fork]

NO_DEVICE = -1
_opened = []


def _start(folder, device, least_gain):
    disk = DiskCache(folder, None)
    disk.before_workers()
    opening.install(BlockCopies(disk.copies, device, least_gain))
    sys.addaudithook(lambda event, arguments: event == "open" and _opened.append(arguments[0]))


def _counting_opens(path, function, *arguments):
    _opened.clear()
    result = outcome(function, path, *arguments)
    opening.open_originals()
    return result, sum(str(each) == str(path) for each in _opened)


def copying_worker(folder, device=NO_DEVICE, least_gain=0):
    worker = Worker()
    worker.call(_start, str(folder), device, least_gain)
    return worker


@pytest.fixture(scope="module")
def worker():
    pytest.importorskip("cv2")
    pytest.importorskip("soundfile")
    with (
        tempfile.TemporaryDirectory(dir=local_disks.local_folder()) as folder,
        copying_worker(folder) as worker,
    ):
        yield worker


def opens_in_repeat(worker, path, function, *arguments):
    """Checks two calls against the unpatched one. Returns how often the second opened `path`."""
    settle()
    expected = outcome(function, path, *arguments)
    assert worker.call(_counting_opens, path, function, *arguments)[0] == expected
    result, opens = worker.call(_counting_opens, path, function, *arguments)
    assert result == expected
    return opens


PIXELS = np.frombuffer(noise(0, 400 * 300 * 3), "u1").reshape(300, 400, 3)


def write_image(path):
    Image.fromarray(PIXELS).save(path, compression="tiff_lzw")


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        member = tarfile.TarInfo("member")
        member.size = PIXELS.nbytes
        archive.addfile(member, io.BytesIO(PIXELS.tobytes()))


def write_sound(path):
    sys.modules["soundfile"].write(path, PIXELS.reshape(-1)[:20_000] / 256, 8000)


def read_text(path):
    with open(path, encoding="latin-1", newline="") as file:
        return type(file), file.mode, file.name, file.encoding, file.readlines()


def read_tar(path):
    with tarfile.open(path) as archive:
        return archive.extractfile("member").read()


def read_gzip(path):
    with gzip.open(path) as file:
        return file.read()


def read_image(path):
    with Image.open(path) as image:
        return image.filename, image.tobytes()


def read_array(path):
    array = np.load(path)
    array = array["pixels"] if path.suffix == ".npz" else array
    return array.shape, array.flags.writeable, array.tobytes()


def read_tensor(path):
    return torch.load(path).tolist()


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def read_with_opencv(path):
    return sys.modules["cv2"].imread(str(path)).tobytes()


def read_with_torchvision(path):
    return read_file(str(path)).numpy().tobytes()


def decode_with_torchvision(path):
    return decode_image(str(path)).numpy().tobytes()


def read_sound(path):
    return sys.modules["soundfile"].read(path, dtype="float32")[0].tobytes()


READERS = [
    ("a.txt", lambda path: path.write_bytes(b"caf\xe9\r\nline\n" * 30_000), read_text),
    ("a.json", lambda path: path.write_text('{"label": 3}'), read_json),
    ("a.tar", write_tar, read_tar),
    ("a.gz", lambda path: path.write_bytes(gzip.compress(PIXELS.tobytes())), read_gzip),
    ("a.jpg", write_image, read_image),
    ("a.png", write_image, read_image),
    ("a.tiff", write_image, read_image),
    ("a.bmp", write_image, read_image),
    ("a.npy", lambda path: np.save(path, PIXELS), read_array),
    ("a.npz", lambda path: np.savez_compressed(path, pixels=PIXELS), read_array),
    ("a.pt", lambda path: torch.save(torch.arange(9), path), read_tensor),
    ("b.png", write_image, read_with_opencv),
    ("c.png", write_image, read_with_torchvision),
    ("a.flac", write_sound, read_sound),
    ("a.wav", write_sound, read_sound),
]


def bytes_from_copies(path, read):
    copies = opening._active
    copies.report()
    before = copies.usage().hit_bytes
    read(path)
    copies.report()
    return copies.usage().hit_bytes - before


@pytest.mark.parametrize(("name", "write", "read"), READERS, ids=[each[0] for each in READERS])
def test_libraries_read_the_same_from_a_copy(worker, tmp_path, name, write, read):
    path = tmp_path / name
    write(path)
    assert opens_in_repeat(worker, path, read) == 0
    # C code opens files past the audit hook.
    assert worker.call(bytes_from_copies, path, read) >= path.stat().st_size


DECODERS = [each for each in READERS if each[0].endswith((".jpg", ".tiff", ".npz", ".flac"))]
DECODERS += [("b.png", write_image, read_with_opencv), ("a.webp", write_image, read_image)]
DECODERS += [("c.png", write_image, decode_with_torchvision)]


@pytest.mark.parametrize(("name", "write", "read"), DECODERS, ids=[each[0] for each in DECODERS])
def test_a_later_job_gets_both_the_copy_and_its_decoding(worker, tmp_path, name, write, read):
    path = tmp_path / name
    write(path)
    settle()
    expected = outcome(read, path)
    for is_later in (False, True):
        disk = DiskCache(str(tmp_path), None)
        disk.before_workers()
        with Worker(eager(DecodeCache.open(0, None, 1, disk))) as job:
            job.call(_start, str(tmp_path), NO_DEVICE, 0)
            result, opens = job.call(_counting_opens, path, read)
        assert result == expected
        assert (job.cache.usage().disk_hits, opens) == ((1, 0) if is_later else (0, 1))


def operate(path, operations):
    with open(path, "rb") as file:
        return [attempt(step, file, *values) for step, *values in operations]


def read_into(file, size):
    buffer = bytearray(size)
    return file.readinto(buffer), buffer


def read_by_descriptor(file, size):
    return os.pread(file.fileno(), size, 3), os.fstat(file.fileno()).st_ino


SIZES = st.integers(0, 3 * BLOCK_BYTES) | st.sampled_from([1, BLOCK_BYTES, BLOCK_BYTES - 1])
OPERATIONS = st.one_of(
    st.tuples(st.just(io.BufferedReader.read), SIZES | st.just(-1)),
    st.tuples(st.just(io.BufferedReader.seek), SIZES | SIZES.map(int.__neg__), st.integers(0, 2)),
    st.tuples(st.sampled_from([io.BufferedReader.tell, io.BufferedReader.readline])),
    st.tuples(st.sampled_from([read_into, read_by_descriptor]), SIZES),
)


@given(
    size=st.sampled_from([1, 9000, BLOCK_BYTES, 2 * BLOCK_BYTES + 5, 17 * BLOCK_BYTES]),
    operations=st.lists(OPERATIONS, max_size=8),
)
def test_a_copied_file_acts_as_the_original_does(worker, size, operations):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        path.write_bytes(noise(size, size))
        assert opens_in_repeat(worker, path, operate, operations) <= 1


def overwrite(path):
    """Keeps the size, and the time of modification."""
    status = path.stat()
    with path.open("r+b") as file:
        file.write(b"new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace(path):
    other = path.with_name("other")
    other.write_bytes(b"new")
    os.utime(other, ns=(0, path.stat().st_mtime_ns))
    other.replace(path)


@pytest.mark.parametrize("change", [overwrite, replace, Path.unlink])
def test_a_changed_file_is_never_served_stale(worker, tmp_path, change):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    assert opens_in_repeat(worker, path, Path.read_bytes) == 0
    change(path)
    assert worker.call(outcome, Path.read_bytes, path) == outcome(Path.read_bytes, path)
    opens_in_repeat(worker, path, Path.read_bytes)


def read_with_stale_stamps(path, stamp):
    """As on a mount that remembers `stamp`, with the first block's copy gone."""
    copies = opening._active

    def recall(file, number, real=copies.recall, **options):
        return real(file, number, **options) if number else None

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(copies, "stamp_if_elsewhere", lambda _: stamp)
        patched.setattr(ContentStamp, "of", lambda _: stamp)
        patched.setattr(copies, "recall", recall)
        return path.read_bytes()


def test_no_block_is_served_before_the_server_has_been_asked(worker, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(noise(0, 2 * BLOCK_BYTES))
    opens_in_repeat(worker, path, Path.read_bytes)
    stamp = ContentStamp.of(path.stat())
    path.write_bytes(noise(1, 2 * BLOCK_BYTES))
    assert worker.call(read_with_stale_stamps, path, stamp) == noise(1, 2 * BLOCK_BYTES)


_kept = {}


def read_kept(path):
    if path not in _kept:
        _kept[path] = path.open("rb")
    _kept[path].seek(0)
    return _kept[path].read()


@pytest.mark.parametrize(("change", "then"), [(overwrite, b"new"), (replace, b"old")])
def test_a_file_that_is_kept_open_follows_its_original(worker, tmp_path, change, then):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    opens_in_repeat(worker, path, Path.read_bytes)
    assert worker.call(_counting_opens, path, read_kept)[0][0] == b"old"
    change(path)
    assert worker.call(read_kept, path) == then


def read_across_a_write(path):
    with open(path, "rb") as file:
        overwrite(path)
        return file.read()


def map_across_a_write(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        overwrite(path)
        return mapped[:]


@pytest.mark.parametrize("read", [read_across_a_write, map_across_a_write])
def test_a_worker_sees_its_own_write(worker, tmp_path, read):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    opens_in_repeat(worker, path, Path.read_bytes)
    assert worker.call(read, path) == b"new"


def read_scattered(path):
    with open(path, "rb") as file:
        return [file.read(10) for block in range(20) if file.seek(block * BLOCK_BYTES + 9)]


def test_scattered_reads_of_a_large_file_copy_no_blocks(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(noise(0, 20 * BLOCK_BYTES))
    with copying_worker(tmp_path) as worker:
        assert opens_in_repeat(worker, path, read_scattered) == 1
    assert not list(tmp_path.rglob("*.segment"))


def test_on_a_fast_mount_nothing_is_copied_and_a_jump_goes_to_the_original(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(noise(0, 3 * BLOCK_BYTES))
    steps = [(io.BufferedReader.read, 5), (io.BufferedReader.seek, BLOCK_BYTES), (read_into, 9)]
    with copying_worker(tmp_path, least_gain=1e6) as worker:
        assert opens_in_repeat(worker, path, operate, steps) == 1
    assert not list(tmp_path.rglob("*.segment"))


def test_a_file_on_the_caches_own_disk_is_left_alone(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"local")
    with copying_worker(tmp_path, path.stat().st_dev) as worker:
        assert opens_in_repeat(worker, path, Path.read_bytes) == 1


def call_open(path, arguments, keywords):
    with open(path, *arguments, **keywords) as file:
        return type(file), file.read()


@pytest.mark.parametrize(
    ("arguments", "keywords"),
    [
        (["rb", 0], {}),
        (["rb"], {"encoding": "utf-8"}),
        (["r"], {"mode": "r"}),
        (["r"], {"encoding": "no-such"}),
        ([], {"colour": None}),
        ([7], {}),
        (["r", -1, "ascii", "replace", None, True], {}),
    ],
)
def test_other_calls_of_open_are_as_ever(worker, tmp_path, arguments, keywords):
    path = tmp_path / "file"
    path.write_bytes(b"caf\xc3\xa9\r\n")
    assert opens_in_repeat(worker, path, call_open, arguments, keywords) <= 1


def use_open_as_a_value(path):
    class Holder:
        opener = open

    with Holder().opener(path, "rb") as file:
        return file.read(), pickle.loads(pickle.dumps(open)) is builtins.open


def test_open_can_still_be_kept_in_a_class_and_pickled(worker, tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    assert opens_in_repeat(worker, tmp_path / "file", use_open_as_a_value) == 0


def test_the_servers_stamp_is_that_of_stat(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"data")
    os.utime(path, ns=(1, 1_234_567_890_123))
    assert stamp_at(str(path), asks_server=True) == ContentStamp.of(path.stat())
    assert stamp_at(str(tmp_path), asks_server=True) is None


@pytest.mark.parametrize(
    ("original", "hit", "is_used"), [(5e-3, 1e-4, True), (1e-4, 5e-5, False), (5e-3, 9e-3, False)]
)
def test_copies_are_used_while_they_are_measured_to_be_faster(original, hit, is_used):
    times = MountTimes()
    for _ in range(20):
        times.add_hit(hit, original, size=100_000)
    taken = sum(times.takes_file() for _ in range(320))
    assert taken == (320 if is_used else 35)


def test_copying_pauses_while_the_disk_is_slower_than_the_mount():
    times = MountTimes()
    stored = 0
    for _ in range(1000):
        times.add_miss(5e-3, size=100_000)
        if times.is_worth_storing:
            times.add_write(50e-3)
            stored += 1
    assert 40 < stored < 120
