import io
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile
from torchvision import transforms

import loadtune
from loadtune import Config, kernels
from loadtune.cache.decode import decoding
from loadtune.levers.decode_cache import cache_in
from loadtune.records.config import IN_WORKERS, in_workers
from loadtune.result import record_of
from tests.helpers import (
    assert_same,
    codes,
    flat,
    found,
    never_screen,
    result_for,
    screened,
    sleep_step,
    tune,
)

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not decoding.default_size(), reason="needs Linux and a local disk"
)

ALL = Config(num_workers=2, reuse_buffers=True, decode_cache=2**28, fast_kernels=True)
EACH = [Config(num_workers=2, **{name: getattr(ALL, name)}) for name in IN_WORKERS]
FORMATS = [("RGB", "JPEG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "PNG")]
FORMATS += [("RGB", "PNG"), ("1", "PNG"), ("I;16", "PNG"), ("RGB", "BMP")]


def encoded(seed, size=(320, 240), mode="RGB", kind="JPEG", kept=1.0):
    noise = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), "u1")
    image, file = Image.fromarray(noise), io.BytesIO()
    (image.convert("L") if mode == "I;16" else image).convert(mode).save(file, kind)
    return file.getvalue()[: int(kept * file.tell())]


class Photos(torch.utils.data.Dataset):
    """With each sample, it tells how many calls the kernels of its process have served."""

    def __init__(self, contents):
        self.contents = contents
        steps = [transforms.RandomResizedCrop(96), transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)]
        steps += [transforms.ToTensor(), transforms.Normalize(0.4, 0.2)]
        self.transform = transforms.Compose(steps)

    def __len__(self):
        return len(self.contents)

    def __getitem__(self, index):
        try:
            image = Image.open(io.BytesIO(self.contents[index])).convert("RGB")
        except OSError as error:
            return torch.zeros(3, 96, 96), str(error).partition("<")[0]
        return self.transform(image), ""


def photos(count=8):
    return Photos([encoded(seed) for seed in range(count)])


def use_kernels(worker):
    kernels.prepare(kernels.NAMES)


def with_kernel_calls(samples):
    return torch.utils.data.default_collate(samples), sum(kernels.usage().values())


def run(dataset, config, epochs=2, **arguments):
    """The batches, the most calls that a worker's kernels served, and the cache's hits."""
    torch.manual_seed(0)
    arguments |= {"collate_fn": with_kernel_calls, "worker_init_fn": use_kernels}
    loader = loadtune.DataLoader(dataset, 2, shuffle=True, config=config, **arguments)
    batches, calls = zip(*(item for _ in range(epochs) for item in loader), strict=True)
    cache = cache_in(loader._loadtune.resources)
    return list(batches), max(calls), cache.usage().hits if cache else 0


def assert_same_bits(dataset, config, **arguments):
    plain, _, _ = run(dataset, Config())
    batches, calls, hits = run(dataset, replace(config, persistent_workers=True), **arguments)
    assert_same(batches, plain)
    assert [images.stride() for images, _ in batches] == [images.stride() for images, _ in plain]
    assert (calls > 0, hits > 0) == (config.fast_kernels, config.decode_cache > 0)


files = st.tuples(
    st.tuples(st.integers(1, 300), st.integers(1, 300)),
    st.sampled_from(FORMATS),
    st.sampled_from([1.0, 1.0, 0.999, 0.6, 0.01]),
)


@pytest.mark.fork
@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(files, max_size=6), st.sampled_from([*EACH, ALL]))
def test_the_bits_are_the_same_for_any_files(described, config):
    contents = [encoded(9, size, *form, kept) for size, form, kept in described]
    assert_same_bits(Photos([encoded(0), encoded(1), *contents]), config)


def every_kind_of_file():
    forms = [(*form, kept) for form in FORMATS for kept in (1.0, 0.6)]
    return Photos([encoded(n, (200 + n, 150), *form) for n, form in enumerate(forms)])


def test_the_bits_are_the_same_with_all_levers_on():
    assert_same_bits(every_kind_of_file(), ALL)


@pytest.mark.slow
@pytest.mark.parametrize("config", [*EACH, ALL], ids=[*IN_WORKERS, "all"])
def test_the_bits_are_the_same_in_spawned_workers(config):
    assert_same_bits(every_kind_of_file(), config, multiprocessing_context="spawn")


def test_the_levers_need_workers():
    assert replace(ALL, num_workers=0) == Config()


def epochs_of(loader, count):
    return [list(loader) for _ in range(count)]


@pytest.fixture
def no_screen(monkeypatch):
    """These levers wait for no verdict."""
    never_screen(monkeypatch)


def test_the_live_loader_has_them_on_and_says_so(no_moves):
    own = ImageFile.ImageFile.load, Image.Image.resize, torch.UntypedStorage._new_shared
    loader = loadtune.DataLoader(photos(), 4, num_workers=2)
    epochs_of(loader, 2)
    loader.close()
    assert {"decode_cache", "reuse_buffers"} <= in_workers(loader.result.config).keys()
    assert found(loader.result, "decode-cache").numbers["hits"] == 8
    assert loader.result.speedup is None and "made faster by" in flat(loader.result)
    assert loader.result.loader_kwargs["num_workers"] == 2
    assert own == (ImageFile.ImageFile.load, Image.Image.resize, torch.UntypedStorage._new_shared)


@pytest.mark.parametrize("arguments", [{"epochs": 1}, {"max_cache": 0}, {"steps": 2}])
def test_nothing_is_cached_for_one_epoch_or_with_no_room(no_screen, arguments):
    loader = loadtune.DataLoader(photos(), 4, num_workers=2, **arguments)
    epochs_of(loader, 1)
    assert "decode-cache" not in codes(loader.result)
    assert loader.result.config.reuse_buffers and not loader.result.config.decode_cache


def test_a_small_dev_shm_costs_no_worker(no_moves, monkeypatch):
    monkeypatch.setattr("loadtune.system.limits.shm_free", lambda: 2**18)
    loader = loadtune.DataLoader(photos(), 4, num_workers=2)
    screened(loader)
    assert loader.result.config.num_workers == 2 and "shm-limit" not in codes(loader.result)


def test_max_cache_bounds_it(no_screen):
    loader = loadtune.DataLoader(photos(), 4, num_workers=2, max_cache=2**20)
    epochs_of(loader, 2)
    assert 0 < found(loader.result, "decode-cache").numbers["bytes"] <= 2**20


def test_a_loader_that_is_made_for_each_epoch_finds_the_cache_full(no_screen):
    dataset = photos()
    list(loadtune.DataLoader(dataset, 4, num_workers=2))
    list(loader := loadtune.DataLoader(dataset, 4, num_workers=2))
    assert found(loader.result, "decode-cache").numbers["hits"] == 8


def test_closing_the_loader_frees_the_cache(no_screen, no_collector):
    def files():
        links = (os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
        return {link for link in links if link.endswith("(deleted)") and "/dev/shm" not in link}

    before = files()
    loader = loadtune.DataLoader(photos(), 4, num_workers=2)
    epochs_of(loader, 1)
    assert files() > before
    loader.close()
    assert files() == before


@pytest.mark.slow
def test_idle_loaders_hold_no_descriptors_of_their_own():
    def used():
        loader = loadtune.DataLoader(photos(1), config=ALL)
        list(loader)
        return loader

    loaders = [used()]
    before = len(os.listdir("/proc/self/fd"))
    loaders += [used() for _ in range(30)]
    # multiprocessing's heap takes two each time that it doubles.
    assert len(os.listdir("/proc/self/fd")) < before + 16


class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.photos = photos()

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        return map(self.photos.__getitem__, range(info.id, 8, info.num_workers))


def test_a_stream_is_served_and_gives_torchs_batches():
    runs, dataset = [], Stream()
    for kind in (torch.utils.data.DataLoader, loadtune.DataLoader):
        torch.manual_seed(0)
        runs.append(epochs_of(loader := kind(dataset, 2, num_workers=2), 2))
    assert_same(*runs)
    assert found(loader.result, "decode-cache").numbers["hits"] == 8
    assert not runs[1][0][0][0].is_shared() and runs[0][0][0][0].is_shared()


class Batchwise(Photos):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_a_dataset_that_reads_whole_batches_is_served():
    config = replace(ALL, fast_kernels=False, persistent_workers=True)
    assert run(Batchwise(photos().contents), config)[2] == 8


def test_added_workers_are_served_under_their_guards():
    dataset = photos()
    loader = result_for(dataset, ALL).apply(torch.utils.data.DataLoader(dataset, 4))
    epochs_of(loader, 2)
    assert cache_in(loader._loadtune.resources).usage().hits == 8
    assert loader._loadtune.supervisor.settings().config == ALL


@pytest.mark.slow
def test_autotune_times_them_together():
    result = tune(photos(64), batch_size=8, num_workers=2, epochs=10, train_step=sleep_step(0.001))
    trials = [trial for trial in record_of(result).trials if in_workers(trial.config)]
    assert trials and all(trial.job_seconds and not trial.error for trial in trials)
    assert all({"decode_cache", "reuse_buffers"} <= in_workers(t.config).keys() for t in trials)
