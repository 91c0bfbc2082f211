"""The sample cache on Hugging Face datasets and MONAI pipelines."""

import random
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import Subset
from torchvision import transforms

from loadtune import Config
from loadtune.cache.samples.codec import pack, strict_digest, unpack
from loadtune.cache.samples.transforms.chains import Chain
from loadtune.cache.samples.trials import trial
from loadtune.state.draws import DrawDetector
from tests.cache.sample_loaders import assert_same_once_screened, live_loader
from tests.pipelines import (
    CACHE,
    assert_same_batches,
    described,
    epochs_of,
    loader_for,
    picture,
    savings_of,
    store_of,
)

pytestmark = [pytest.mark.examples, pytest.mark.filterwarnings("error:loadtune")]
STEPS = transforms.Compose([transforms.Resize(8), transforms.ToTensor()])
KEYS = ["image", "label"]


@pytest.fixture
def images():
    datasets = pytest.importorskip("datasets")
    rows = {"image": [{"bytes": picture(n), "path": None} for n in range(48)], "label": range(48)}
    return datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())


def to_tensors(rows):
    return {"x": list(map(STEPS, rows["image"])), "label": rows["label"]}


def hits_of(loader):
    return store_of(loader).header[:8].cast("Q")[0]


def assert_hits(loader):
    """In one more epoch, the dataset's own code is run for two batches at most."""
    before = hits_of(loader)
    assert len(list(loader)) - 2 <= hits_of(loader) - before


@pytest.mark.parametrize(
    ("shape", "config"),
    [
        (lambda data: data.with_transform(to_tensors), replace(CACHE, num_workers=2)),
        (lambda data: Subset(data.with_transform(to_tensors), range(1, 48)), CACHE),
        (lambda data: data.with_format("torch").shuffle(0), CACHE),
        (lambda data: data.with_format("numpy"), CACHE),
    ],
    ids=["set_transform", "subset", "torch", "numpy"],
)
def test_hugging_face_samples_are_kept_whole(images, shape, config):
    loader = assert_same_batches(lambda: shape(images), config)
    assert store_of(loader).entries == len(loader.dataset)
    assert_hits(loader)


def test_a_random_transform_is_passed_over_with_its_line(images):
    def flip(rows):
        return {"x": [STEPS(image) * random.random() for image in rows["image"]]}

    with pytest.warns(UserWarning, match=r"uses random numbers.*libraries.py:\d+: return"):
        assert_same_batches(lambda: images.with_transform(flip), CACHE)


def test_a_tokenizer_that_pads_to_the_longest_is_passed_over():
    datasets, tokenizers = map(pytest.importorskip, ("datasets", "tokenizers"))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "a": 1}, "[PAD]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_padding()

    def encode(rows):
        return {"ids": [torch.tensor(each.ids) for each in tokenizer.encode_batch(rows["text"])]}

    texts = datasets.Dataset.from_dict({"text": ["a " * (1 + n) for n in range(32)]})
    with pytest.warns(UserWarning, match="others in its batch.*def encode"):
        assert_same_batches(lambda: texts.with_transform(encode), CACHE)


def test_a_new_transform_from_the_loop_ends_the_cache(images):
    def run(config):
        data = images.with_transform(to_tensors)

        def between(epoch):
            if epoch == 2:
                data.set_transform(lambda rows: {"label": rows["label"]})

        return epochs_of(loader_for(data, config), 3, between)

    with pytest.warns(UserWarning, match="The loop has changed"):
        assert run(CACHE) == run(Config())


def slowly_to_tensors(rows):
    time.sleep(0.005 * len(rows["label"]))
    return to_tensors(rows)


@pytest.mark.fork
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_live_loader_turns_it_on_for_hugging_face(images):
    data = images.with_transform(slowly_to_tensors)
    loader = live_loader(data)
    plain = loader_for(images.with_transform(to_tensors), Config())
    assert_same_once_screened(loader, plain)
    assert epochs_of(loader, 1) == epochs_of(plain, 1)
    assert hits_of(loader) > 12


@pytest.fixture(scope="module")
def monai():
    return pytest.importorskip("monai")


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    nibabel = pytest.importorskip("nibabel")
    folder = tmp_path_factory.mktemp("scans")
    for number in range(4):
        volume = np.random.default_rng(number).normal(0, 100, (20, 18, 12)).astype(np.int16)
        affine = np.diag([1.2, 1.2, 2.5 + number / 8, 1])
        for key, values in zip(KEYS, (volume, (volume > 100).astype(np.uint8)), strict=True):
            nibabel.save(nibabel.Nifti1Image(values, affine), folder / f"{key}{number}.nii.gz")
    return [{key: str(folder / f"{key}{number}.nii.gz") for key in KEYS} for number in range(4)]


def loading(m):
    spacing = m.Spacingd(KEYS, (1.5, 1.5, 2.0), mode=("bilinear", "nearest"))
    return [m.LoadImaged(KEYS), m.EnsureChannelFirstd(KEYS), spacing]


def crops(m):
    return m.RandCropByPosNegLabeld(KEYS, "label", (8, 8, 8), num_samples=2)


def flips(m):
    return [m.Flipd(KEYS, 0), m.Flipd(KEYS, 1), m.RandFlipd(KEYS, 0.5, 2)]


def with_meta(item):
    """Also all that a MetaTensor carries, but for the addresses of its transforms."""
    if isinstance(item, dict):
        return [(key, with_meta(part)) for key, part in item.items() if key != "id"]
    if isinstance(item, list | tuple):
        return type(item), list(map(with_meta, item))
    if isinstance(item, torch.Tensor) and vars(item):
        return type(item), described(item.as_subclass(torch.Tensor)), with_meta(vars(item))
    # NaN is not equal to itself.
    return repr(item) if type(item) is float else described(item)


@pytest.mark.parametrize(
    ("compose", "cut"),
    [
        (lambda m: m.Compose([*loading(m), crops(m), *flips(m)]), 3),
        (lambda m: m.Compose([m.Compose([*loading(m), crops(m)]), m.Compose(flips(m))]), 3),
        (lambda m: m.Compose([*loading(m), m.OneOf(flips(m)[:2]), crops(m)]), 3),
        (lambda m: m.Compose([*loading(m), m.RandomOrder(flips(m))]), 3),
        (lambda m: m.Compose([*loading(m), m.SomeOf(flips(m), 2)]), 3),
        (lambda m: m.Compose([*loading(m), lambda one: [one, dict(one)], *flips(m)]), 6),
        (lambda m: m.Compose([*loading(m), m.RandFlipd(KEYS, 0.001)]), 3),
        (lambda m: m.Compose([*loading(m), *flips(m)], lazy=True), 0),
    ],
    ids=["crops", "nested", "one of", "order", "some of", "a kept list", "rare", "lazy"],
)
@pytest.mark.parametrize("slow", [0.0, 60.0], ids=["brief", "thorough"])
def test_monai_is_cut_before_its_first_random_step(monai, scans, monkeypatch, compose, cut, slow):
    monkeypatch.setattr(trial, "_SLOW_SECONDS", slow)

    def make():
        return monai.data.Dataset(scans, compose(monai.transforms).set_random_state(1))

    loader = assert_same_batches(make, CACHE, 4, batch_size=2, collate_fn=with_meta, device=None)
    assert list(savings_of(loader).lessons.cuts.values()) == [cut]
    assert store_of(loader).entries == 4


@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.fork), "spawn"])
def test_monai_in_workers_that_seed_its_transforms(monai, scans, method):
    def make():
        m = monai.transforms
        return monai.data.Dataset(scans, m.Compose([*loading(m), crops(m), *flips(m)]))

    arguments = {"collate_fn": monai.data.list_data_collate, "multiprocessing_context": method}
    config = replace(CACHE, num_workers=2, persistent_workers=True)
    seeding = monai.data.utils.worker_init_fn
    loader = assert_same_batches(make, config, 4, batch_size=1, worker_init_fn=seeding, **arguments)
    assert_hits(loader)


def test_a_signature_names_each_step(monai):
    m = monai.transforms
    chain = Chain(m.Compose([m.Compose(loading(m)), m.OneOf(flips(m))]), DrawDetector([]))
    assert chain.signature == "LoadImaged, EnsureChannelFirstd, Spacingd, OneOf"


def test_a_meta_tensor_comes_back_whole_and_its_meta_is_compared(monai, scans):
    sample = monai.transforms.Compose(loading(monai.transforms))(scans[0])
    twin = unpack(iter(pack(sample)))
    assert with_meta(twin) == with_meta(sample)
    twin["image"].applied_operations[0]["id"] += 1
    assert strict_digest(twin) == strict_digest(sample)
    assert strict_digest(twin, has_addresses=True) != strict_digest(sample, has_addresses=True)
    twin["image"].affine[0, 3] += 1
    assert strict_digest(twin) != strict_digest(sample)
