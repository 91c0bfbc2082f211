"""`cache_dir`, through the loader and `autotune`, with real workers."""

import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from PIL import Image

import loadtune
from benchmarks.real import slow_mount
from loadtune import Config
from loadtune.cache.decode.lookup import builds
from loadtune.cache.decode.lookup.admission import AdmissionPolicy
from loadtune.cache.disk.shelf import OpenShelf
from loadtune.report.wording import snippets
from loadtune.result import record_of
from loadtune.system import local_disks
from tests.cache.worker import needs_disk, settle
from tests.helpers import (
    assert_same,
    codes,
    flat,
    found,
    never_screen,
    result_for,
    screen,
    tune,
    twin,
)
from tests.levers.test_in_workers import Photos, encoded, photos

pytestmark = needs_disk

ONE = Config(num_workers=1)
TWO = Config(num_workers=2)
FIXTURES = Path(__file__).parents[1] / "fixtures"


class PhotoFiles(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(map(str, Path(folder).glob("*.jpg")))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return np.array(image.reduce(8))


def write_photos(folder, count=8):
    folder.mkdir()
    for number in range(count):
        (folder / f"{number:03}.jpg").write_bytes(encoded(number))
    settle()
    return folder


@pytest.fixture
def trusting(monkeypatch):
    """Forked workers store and look up all that they decode, however the timings fall."""
    monkeypatch.setattr(AdmissionPolicy.__init__, "__defaults__", (0,))


def job(dataset, epochs_run=1, config=TWO, **arguments):
    """A job's batches, and its finding on the disk cache."""
    torch.manual_seed(0)
    loader = loadtune.DataLoader(dataset, 2, shuffle=True, config=config, **arguments)
    batches = [batch for _ in range(epochs_run) for batch in loader]
    loader.close()
    has_finding = "disk-cache" in codes(loader.result)
    return batches, found(loader.result, "disk-cache") if has_finding else None


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.fork), "spawn"])
def test_a_second_job_decodes_nothing_and_gets_the_same_batches(tmp_path, trusting, method):
    expected, nothing = job(photos())
    first, filled = job(photos(), cache_dir=tmp_path)
    second, used = job(photos(), config=ONE, cache_dir=tmp_path, multiprocessing_context=method)
    assert_same([first, second], [expected, expected])
    assert nothing is None and (filled.numbers["hits"], used.numbers["hits"]) == (0, 8)
    assert "served 8 of 8 decoder calls (100%)" in used.message


@pytest.mark.parametrize("arguments", [{"epochs": 1}, {"max_cache": 0}])
def test_a_live_loader_fills_it_where_it_would_have_no_decode_cache(
    tmp_path, monkeypatch, trusting, no_moves, arguments
):
    never_screen(monkeypatch)
    monkeypatch.setenv("LOADTUNE_CACHE_DIR", str(tmp_path))
    hits = [job(photos(), config=None, num_workers=2, **arguments)[1].numbers["hits"] for _ in "12"]
    assert hits == [0, 8]


def test_what_does_not_fit_goes_to_the_jobs_own_cache(tmp_path, trusting):
    config = Config(num_workers=1, decode_cache=2**28)
    loader = loadtune.DataLoader(photos(), 2, config=config, cache_dir=tmp_path, max_disk="1.2MB")
    for _ in range(3):
        list(loader)
    note = found(loader.result, "disk-cache")
    assert note.numbers["bytes"] <= 1.2e6 and 0 < note.numbers["hits"] <= 6
    assert loader._loadtune.resources.get("decode_cache").usage().hits >= 14


@pytest.mark.parametrize("variables", [{"LOADTUNE_OFF": "1"}, {}])
def test_it_can_be_turned_off(tmp_path, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    limit = None if variables else 0
    assert job(photos(), cache_dir=tmp_path / "cache", max_disk=limit)[1] is None
    assert not list(tmp_path.iterdir())


def test_a_loader_with_no_workers_says_that_it_has_not_used_it(tmp_path):
    _, note = job(photos(2), config=Config(), cache_dir=tmp_path)
    assert "no worker has run" in note.message and "num_workers=1" in note.advice


def test_added_workers_may_write_to_it_though_they_are_guarded(tmp_path, trusting):
    dataset = PhotoFiles(write_photos(tmp_path / "photos"))
    for hits in (8, 16):
        result = result_for(dataset, TWO)
        loader = loadtune.DataLoader(dataset, 4, config=result, cache_dir=tmp_path / "cache")
        assert_same([list(loader), list(loader)], [list(twin(dataset, Config()))] * 2)
        assert codes(loader.result) == ["disk-cache"]
        assert found(loader.result, "disk-cache").numbers["hits"] == hits


def test_a_changed_file_argument_or_library_is_decoded_again(tmp_path, monkeypatch, trusting):
    folder = write_photos(tmp_path / "photos")
    cached = {"cache_dir": tmp_path / "cache"}
    job(PhotoFiles(folder), **cached)
    (folder / "000.jpg").write_bytes(encoded(99))
    batches, note = job(PhotoFiles(folder), **cached)
    assert_same(batches, job(PhotoFiles(folder))[0])
    assert note.numbers["hits"] == 7
    changes = [
        ("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True),
        ("PIL.__version__", "99.0"),
        (f"{builds.__name__}._size_and_time", lambda path: (1, 2)),
    ]
    for target, value in changes:
        with monkeypatch.context() as patched:
            patched.setattr(target, value)
            assert job(PhotoFiles(folder), **cached)[1].numbers["hits"] == 0
    monkeypatch.setenv("JSIMD_FORCENONE", "1")
    assert job(PhotoFiles(folder), **cached)[1].numbers["hits"] == 0


def test_each_installed_decoders_build_is_known_with_its_codecs():
    from loadtune.cache.decode import decoders

    for module, pattern in decoders.SHARED_OBJECTS.items():
        pytest.importorskip(module)
        assert builds.build_of.__wrapped__(pattern) is not None, module
    assert any("jpeg" in path for path in builds._files_of(decoders.SHARED_OBJECTS["PIL.Image"]))
    assert builds.build_of.__wrapped__("no-such-library") is None


@pytest.mark.fork
def test_a_disk_that_is_slower_than_decoding_is_left_alone(tmp_path, monkeypatch):
    dataset = Photos([encoded(0)] * 80)
    job(dataset, cache_dir=tmp_path)

    def slowly(shelf, *arguments, get=OpenShelf.get):
        time.sleep(0.03)
        return get(shelf, *arguments)

    monkeypatch.setattr(OpenShelf, "get", slowly)
    _, note = job(dataset, cache_dir=tmp_path)
    assert note.numbers["hits"] < 50 and "longer than decoding" in note.message


def digests_of(batches):
    return [xxhash.xxh3_64_hexdigest(images.numpy().tobytes()) for images, _ in batches]


def run_until_killed(folder, output):
    """Starts job after job, and writes each one's digests as its batches come."""
    os.setsid()
    dataset = photos(12)
    with open(output, "a", buffering=1) as file:
        while True:
            torch.manual_seed(0)
            loader = loadtune.DataLoader(
                dataset, 2, shuffle=True, config=TWO, cache_dir=folder, max_disk="3MB"
            )
            for number, batch in enumerate(loader):
                print(number, *digests_of([batch]), file=file)


@pytest.mark.fork
def test_four_jobs_that_are_killed_at_random_all_get_the_same_bits(tmp_path, trusting):
    expected = digests_of(job(photos(12))[0])
    folder = tmp_path / "cache"
    outputs = [tmp_path / f"{number}.txt" for number in range(4)]
    draws = random.Random(0)

    def start(output):
        output.touch()
        process = multiprocessing.Process(target=run_until_killed, args=(folder, output))
        process.start()
        return process

    def kill_after_a_batch(process, output):
        written = output.stat().st_size
        while output.stat().st_size == written and process.is_alive():
            time.sleep(0.005)
        time.sleep(draws.uniform(0, 0.1))
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode == -signal.SIGKILL

    jobs = list(map(start, outputs))
    try:
        for turn in range(12):
            at = draws.randrange(4)
            kill_after_a_batch(jobs[at], outputs[at])
            jobs[at] = start(outputs[at])
            if turn == 5:
                shutil.rmtree(folder, ignore_errors=True)
    finally:
        for process, output in zip(jobs, outputs, strict=True):
            with contextlib.suppress(ProcessLookupError):
                kill_after_a_batch(process, output)
    lines = [line.split() for output in outputs for line in output.read_text().splitlines()]
    assert len(lines) >= 16 and all(expected[int(number)] == digest for number, digest in lines)
    assert sum(path.stat().st_size for path in folder.rglob("loadtune-v*")) <= 3e6
    job(photos(12), cache_dir=folder)
    batches, note = job(photos(12), cache_dir=folder)
    assert digests_of(batches) == expected and note.numbers["hits"] >= 11


class Tiles(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        with np.load(FIXTURES / "disk_cache_tiles.npz") as tiles:
            return tiles[str(index)]


def test_a_cache_of_format_1_is_still_read(tmp_path, trusting):
    with zipfile.ZipFile(FIXTURES / "disk_cache_1.zip") as archive:
        archive.extractall(tmp_path)
    batches, note = job(Tiles(), cache_dir=tmp_path)
    assert_same(batches, job(Tiles())[0])
    assert note.numbers["hits"] == 2


def test_a_results_loaders_use_its_cache_dir_and_tuning_leaves_it_empty(tmp_path, trusting):
    dataset = photos()
    tuned = tune(dataset, batch_size=2, cache_dir=tmp_path, max_disk="1GB", epochs=3)
    assert not list(tmp_path.rglob("*.segment")) and "disk-cache-would-help" not in codes(tuned)
    assert "finds the disk cache empty" in found(tuned, "disk-cache").message
    tuned.save(tmp_path / "result.json")
    loader = loadtune.DataLoader(dataset, 2, config=tmp_path / "result.json")
    applied = tuned.apply(torch.utils.data.DataLoader(dataset, 2))
    disks = {each._loadtune.options.disk for each in (loader, applied)}
    assert disks == {(str(tmp_path), 10**9)}


def test_the_code_to_paste_names_the_cache_dir():
    record = record_of(result_for(photos(2), TWO))
    record = replace(record, work=replace(record.work, cache_dir="/it's", max_disk=5))
    assert """config=config, cache_dir="/it's", max_disk=5)""" in flat(snippets(record)[0][1])


def test_a_result_whose_cache_dir_will_not_do_here_only_warns(tmp_path, monkeypatch):
    result_for(photos(2), TWO).save(tmp_path / "result.json")
    text = (tmp_path / "result.json").read_text()
    (tmp_path / "result.json").write_text(text.replace('"cache_dir": null', '"cache_dir": "/nfs"'))
    monkeypatch.setattr(local_disks, "file_system_of", lambda *_: "nfs")
    with pytest.warns(UserWarning, match="no disk cache. /nfs cannot be the cache_dir"):
        loader = loadtune.DataLoader(photos(2), 4, config=tmp_path / "result.json")
    assert len(list(loader)) == 1


@pytest.fixture
def on_slow_mount(tmp_path):
    """A folder of photographs, and the same through a real mount."""
    if why := slow_mount.why_unavailable():
        pytest.skip(why)
    folder = write_photos(tmp_path / "photos")
    with contextlib.ExitStack() as stack:
        try:
            point = stack.enter_context(slow_mount.mounted(folder))
        except OSError as error:
            pytest.skip(str(error))
        yield folder, point


@pytest.mark.fork
def test_the_screen_tells_the_size_of_a_samples_files_on_a_mount(on_slow_mount):
    folder, point = on_slow_mount
    sizes = [screen(PhotoFiles(path)).costs.file_bytes for path in (folder, point)]
    assert sizes == [0, pytest.approx(len(encoded(0)), rel=0.05)]


def test_a_slow_mount_is_read_once_and_a_change_behind_it_is_seen_at_once(on_slow_mount, tmp_path):
    folder, point = on_slow_mount
    job(PhotoFiles(point), cache_dir=tmp_path / "cache")
    _, note = job(PhotoFiles(point), cache_dir=tmp_path / "cache")
    assert note.numbers["file_hit_bytes"] == note.numbers["file_bytes"] > 0
    # The mount's cached answer to `stat` does not show this for a minute.
    data = (folder / "000.jpg").read_bytes()
    changed = data[:-500] + bytes(8) + data[-492:]
    (folder / "000.jpg").write_bytes(changed)
    batches, _ = job(PhotoFiles(point), cache_dir=tmp_path / "cache")
    assert_same(batches, job(PhotoFiles(folder))[0])
