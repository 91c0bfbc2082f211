"""What the cache keeps, and what it must not. Its memory is in test_cache_memory.py."""

import multiprocessing
import random
import time
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import loadtune
from loadtune import Config
from loadtune.cache.samples.status import SharedStatus
from loadtune.screen.keys import spread_keys
from tests.cache.sample_loaders import (
    assert_same_once_screened,
    live_loader,
    short_trials,  # noqa: F401
)
from tests.helpers import WRITES, codes, draw_all, found, result_for, seed_all, sleep_step, tune
from tests.pipelines import (
    CACHE,
    Pictures,
    Record,
    assert_same_batches,
    epochs_of,
    loader_for,
    picture,
    reads_in,
    savings_of,
    shaped,
    store_of,
    usual,
)

pytestmark = pytest.mark.filterwarnings("error:loadtune")
TO_TENSOR = transforms.ToTensor()
# In a dataset of this length, an early index that the cache trial does not read.
LENGTH = 20
UNTRIED = min(spread_keys(torch.utils.data.DataLoader(range(LENGTH)))[8:])


def cuts_of(loader):
    return list(savings_of(loader).lessons.cuts.values())


def assert_passed_over(make, why):
    with pytest.warns(UserWarning, match=f"sample_cache is passed over.*{why}") as caught:
        assert store_of(assert_same_batches(make, CACHE, 2)) is None
    assert len([each for each in caught if "loadtune" in str(each.message)]) == 1


@pytest.fixture(scope="module")
def plain_epochs():
    """Four epochs of 32 pictures with no cache. They are the same for any number of workers."""
    return epochs_of(loader_for(Pictures(usual(), 32), Config()), 4)


@pytest.mark.parametrize(
    ("workers", "persists", "method"),
    [(0, False, None), (2, True, None), (2, False, None), (1, True, "spawn")],
)
def test_a_later_epoch_reads_only_the_few_samples_that_are_checked(
    tmp_path, plain_epochs, workers, persists, method
):
    log = tmp_path / "reads"
    config = replace(CACHE, num_workers=workers, persistent_workers=persists)
    loader = loader_for(Pictures(usual(), 32, log=log), config, multiprocessing_context=method)
    counts = []
    seen = epochs_of(loader, 4, lambda epoch: counts.append(reads_in(log)))
    assert counts[1] >= 32 and counts[2] <= 10 and reads_in(log) <= 4
    assert store_of(loader).entries == 32
    assert seen == plain_epochs


def test_an_image_folder_through_subset_and_concat_is_left_as_it_was(tmp_path):
    for index in range(8):
        (tmp_path / f"{index % 2}").mkdir(exist_ok=True)
        (tmp_path / f"{index % 2}" / f"{index}.png").write_bytes(picture(index))
    train = ImageFolder(tmp_path, usual(), target_transform=lambda label: label + random.random())
    other = ImageFolder(
        tmp_path, v2.Compose([v2.RandomCrop(12), v2.ToImage(), v2.ToDtype(torch.float32)])
    )
    before = dict(vars(train)), list(train.transform.transforms)
    dataset = ConcatDataset([Subset(train, [5, 0, 2, 2]), other])
    assert store_of(assert_same_batches(lambda: dataset, CACHE)).entries == 12
    assert (vars(train), train.transform.transforms) == before


class Clips(torch.utils.data.Dataset):
    def __init__(self):
        self.transform = torch.nn.Sequential(torch.nn.AvgPool1d(2), torch.nn.Dropout(0.5))

    def __len__(self):
        return 8

    def __getitem__(self, index):
        wave = torch.sin(torch.arange(400.0) * (index + 1))[None]
        return {"audio": self.transform(wave), "rate": 16_000, "marks": np.arange(6)[::-2].copy()}


def test_audio_and_arrays_in_a_dict():
    loader = assert_same_batches(Clips, CACHE)
    assert cuts_of(loader) == [1] and store_of(loader).entries == 8


def test_a_dataset_that_draws_nothing_keeps_whole_samples_also_for_threads(tmp_path):
    def sample(self, image, index):
        return Record(self.transform(image) * 2, index)

    def make():
        return shaped(sample, TO_TENSOR, length=32, log=tmp_path / "reads")

    loader = assert_same_batches(make, replace(CACHE, threads=3), collate_fn=list)
    reads_in(tmp_path / "reads")
    assert len(list(loader)) == 8 and reads_in(tmp_path / "reads") <= 3


def test_threads_get_no_cache_of_parts():
    loader = loader_for(Pictures(usual()), replace(CACHE, threads=2))
    with pytest.warns(UserWarning, match="threads share the random generators"):
        assert len(list(loader)) == 3
    assert store_of(loader) is None


class OwnGenerator:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, image):
        return image.rotate(self.generator.integers(360))


class DrawsEveryFiftieth:
    calls = 0

    def __call__(self, image):
        self.calls += 1
        return image.rotate(90) if self.calls % 50 == 0 and random.random() < 2 else image


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda image: image.rotate(random.randrange(360)),
        lambda: lambda image: image.rotate(90) if np.random.rand() < 0.02 else image,
        lambda: transforms.Compose([transforms.Compose([transforms.RandomInvert(0.01)])]),
        OwnGenerator,
        DrawsEveryFiftieth,
    ],
    ids=["lambda", "rare", "nested", "own generator", "by a count"],
)
def test_the_cut_comes_before_a_step_that_does_not_look_random(make):
    def pictures():
        return Pictures(transforms.Compose([transforms.Resize(8), make(), TO_TENSOR]))

    loader = assert_same_batches(pictures, CACHE, count=5)
    assert cuts_of(loader) == [1] and store_of(loader).entries == 12


def test_an_unseeded_generator_is_not_frozen():
    def jitter(image):
        return image + np.random.default_rng().random()

    loader = loader_for(Pictures(transforms.Compose([TO_TENSOR, jitter])), CACHE, shuffle=False)
    epochs, _ = epochs_of(loader, 6)
    assert cuts_of(loader) == [1] and any(epoch != epochs[1] for epoch in epochs[2:])


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.fork)])
def test_a_step_that_draws_for_one_sample_alone_is_found_on_its_miss(workers):
    odd = Pictures(TO_TENSOR, LENGTH)[UNTRIED][0]

    def noisy_if_odd(image):
        return image + torch.rand(()) if torch.equal(image, odd) else image

    def make():
        return Pictures(transforms.Compose([TO_TENSOR, noisy_if_odd, torch.tanh]), LENGTH)

    loader = assert_same_batches(make, replace(CACHE, num_workers=workers))
    _, status = SharedStatus(store_of(loader)).read()
    assert cuts_of(loader) == [] and list(status.cuts.values()) == [1]


def test_a_draw_inside_decoding_is_never_kept():
    def sample(self, image, index):
        return self.transform(image.rotate(random.randrange(360))), index

    assert_passed_over(lambda: shaped(sample, TO_TENSOR), "outside its transforms")


def test_a_rare_draw_inside_decoding_leaves_out_that_sample():
    def sample(self, image, index):
        return self.transform(image.rotate(random.randrange(360) if index == UNTRIED else 0)), index

    loader = assert_same_batches(lambda: shaped(sample, usual(), length=LENGTH), CACHE)
    assert store_of(loader).entries == LENGTH - 1


def test_a_source_that_cannot_be_watched_is_caught_by_a_remake(tmp_path):
    def sample(self, image, index):
        return self.transform(image), int((tmp_path / "label").read_text())

    loader = loader_for(shaped(sample, usual()), CACHE)
    (tmp_path / "label").write_text("1")
    list(loader)
    (tmp_path / "label").write_text("2")
    with pytest.warns(UserWarning, match="not the same when it was made again"):
        labels = [int(label) for _ in range(2) for _, labels in loader for label in labels]
    assert labels == [2] * 24 and store_of(loader) is None


def test_writes_in_place_do_not_reach_the_kept_copy():
    steps = [TO_TENSOR, transforms.RandomErasing(1.0, inplace=True), lambda image: image.add_(1)]

    def sample(self, image, index):
        return self.transform(image), np.array(image), torch.zeros(3)

    def spoiled(config):
        loader = loader_for(shaped(sample, transforms.Compose(steps)), config, batch_size=None)
        seed_all(0)
        return [[part.add_(1).sum() for part in each] for _ in range(4) for each in loader]

    assert spoiled(CACHE) == spoiled(Config())


def test_a_mosaic_buffer_is_not_cached():
    class Mosaic(Pictures):
        def __init__(self):
            super().__init__(TO_TENSOR)
            self.buffer = []

        def sample(self, image, index):
            self.buffer = [*self.buffer[-3:], self.transform(image)]
            return sum(self.buffer), index

    assert_passed_over(Mosaic, "")


def with_a_mask(self, image, index):
    image, mask = self.transform(tv_tensors.Image(image), tv_tensors.Mask(np.array(image)[..., 0]))
    return {"image": image, "mask": mask}


def by_keywords(self, image, index):
    return self.transform(image=np.array(image))["image"], index


@pytest.mark.parametrize(
    ("sample", "transform"),
    [
        (lambda self, image, index: (self.transform(image), self.transform(image)), usual()),
        (lambda self, image, index: self.transform(self.transform(image)), v2.RandomCrop(8, 2)),
        (with_a_mask, v2.Compose([v2.Resize((16, 16)), v2.RandomCrop(12)])),
        (by_keywords, lambda image: {"image": image + np.random.randint(9)}),
    ],
    ids=["two views", "twice over", "with a mask", "by keywords"],
)
def test_other_ways_of_calling_the_transform(sample, transform):
    loader = assert_same_batches(lambda: shaped(sample, transform), CACHE, collate_fn=list)
    assert store_of(loader).entries == 12


@pytest.mark.parametrize(
    "work",
    [
        lambda image: image * 2,
        lambda image: image[0],
        lambda image: torch.stack([image]),
        lambda image: (image, bool(image.mean() > 0)),
        lambda image: image if isinstance(image, torch.Tensor) else None,
    ],
)
def test_output_that_is_worked_on_further_is_not_cut_into(work):
    def sample(self, image, index):
        return work(self.transform(image))

    assert_passed_over(lambda: shaped(sample, usual()), "works on their output")


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.fork)])
def test_a_loop_that_changes_the_dataset_after_all_ends_the_cache(workers):
    def run(config):
        dataset = Pictures(usual())

        def between(epoch):
            dataset.transform.transforms[0].size = (16, 16) if epoch < 2 else (20, 20)

        return epochs_of(loader_for(dataset, config), 4, between)

    with pytest.warns(UserWarning, match="The loop has changed dataset.transform"):
        assert run(replace(CACHE, num_workers=workers)) == run(Config())


def test_a_sample_that_fails_raises_its_own_error():
    def sample(self, image, index):
        return self.transform(image), 1 // (index - UNTRIED)

    with pytest.raises(ZeroDivisionError):
        list(loader_for(shaped(sample, usual(), length=LENGTH), CACHE))


def test_one_sample_whose_output_is_worked_on_does_not_end_the_cache():
    def sample(self, image, index):
        return self.transform(image) * 2 if index == UNTRIED else self.transform(image), index

    loader = assert_same_batches(
        lambda: shaped(sample, usual(), length=LENGTH), CACHE, shuffle=False
    )
    # The rest of its own batch is not cached either.
    assert store_of(loader).entries >= LENGTH - 4 > UNTRIED


def test_an_iterable_is_passed_over():
    class Counting(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(8))

    with pytest.warns(UserWarning, match="an iterable dataset has no index"):
        assert len(list(loader_for(Counting(), CACHE, shuffle=False))) == 2


class Slow(Pictures):
    def sample(self, image, index):
        time.sleep(0.02)
        return super().sample(image, index)


@pytest.mark.fork
@pytest.mark.slow
def test_autotune_chooses_it_only_where_allowed_and_for_the_tuned_dataset(tmp_path):
    dataset = Slow(usual(), 16)
    job = {"epochs": 500, "train_step": sleep_step(0.001), "budget": 8}
    seed_all(0)
    unasked = tune(dataset, **job)
    result = tune(dataset, allow="sample_cache", **job)
    after = draw_all()
    seed_all(0)
    assert after == draw_all()
    advice = found(unasked, "cache-would-help")
    assert advice.numbers["gain"] > 2 and 'allow=("sample_cache",)' in advice.advice
    assert not unasked.config.sample_cache and "cache-would-help" not in codes(result)
    assert result.config.sample_cache
    result.save(tmp_path / "result.json")
    assert loadtune.Result.load(tmp_path / "result.json").to_dict() == result.to_dict()

    loader = result.apply(torch.utils.data.DataLoader(dataset, 4))
    assert len(list(loader)) == 4 and store_of(loader).entries == 16
    with pytest.warns(UserWarning, match="tuned on another dataset"):
        other = result.apply(torch.utils.data.DataLoader(Slow(usual(), 16), 4))
    assert len(list(other)) == 4 and store_of(other) is None and not other.persistent_workers


@pytest.mark.fork
@pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader will create")
def test_the_live_loader_turns_it_on_and_gives_the_same_batches(tmp_path):
    log = tmp_path / "reads"
    loader = live_loader(Slow(usual(), log=log), ignore=WRITES)
    plain = loader_for(Pictures(usual()), Config())
    assert_same_once_screened(loader, plain)
    reads_in(log)
    assert epochs_of(loader, 1) == epochs_of(plain, 1)
    # Only hits that are checked: a new worker's first, and one whose number is a power of two.
    assert reads_in(log) <= 3 and loader.result.config.sample_cache


@pytest.mark.fork
@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("size", [2**22, 40_000], ids=["whole", "partial"])
def test_more_workers_than_cores_lose_nothing_on_a_warm_cache(across, size):
    config = Config(num_workers=3, persistent_workers=True, across_epochs=across, sample_cache=size)
    plain, loader = (
        loader_for(Pictures(usual(), 40), each, batch_size=2, shuffle=False)
        for each in (Config(), config)
    )
    assert epochs_of(loader) == epochs_of(plain)
    assert store_of(loader).is_full == (size < 2**22)


@pytest.mark.fork
@pytest.mark.parametrize("way", ["config", "result", "live"])
def test_a_dropped_loader_frees_its_cache_and_workers_at_once(no_collector, way):
    readers = {"num_workers": 2, "persistent_workers": True}
    config = replace(CACHE, finish_on_device=True, across_epochs=True, **readers)
    dataset = Pictures(usual())
    if way == "live":
        loader = live_loader(Slow(usual()), device="cpu", **readers)
        assert_same_once_screened(loader, loader_for(dataset, Config()))
    else:
        given = config if way == "config" else result_for(dataset, config)
        loader = loader_for(dataset, given, allow="sample_cache")
        epochs_of(loader)
    store = weakref.ref(store_of(loader))
    loader = None
    assert store() is None and not multiprocessing.active_children()
