import os
from functools import partial

import numpy as np
import pytest
import torch

import loadtune
from loadtune import Config
from loadtune.pipeline.source import Source
from loadtune.records.config import is_stock
from loadtune.screen.reading.side_effects import generator_digests
from tests.helpers import BRIEF, checked, codes, found, screen, screened, sleep_step, tune, twin

pytestmark = [pytest.mark.examples, pytest.mark.fork]
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
IMAGE = np.arange(96 * 96 * 3, dtype="f4").reshape(96, 96, 3)


class Albumented(torch.utils.data.Dataset):
    def __init__(self, seed=None):
        import albumentations

        steps = [albumentations.RandomCrop(2, 2), albumentations.HorizontalFlip()]
        self.transform = albumentations.Compose(steps, seed=seed)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.transform(image=IMAGE)["image"]

    def reseed(self, seed):
        self.transform.set_random_seed(seed)


class Medical(Albumented):
    def __init__(self, seed=None):
        from monai import transforms

        self.transform = transforms.Compose([transforms.RandSpatialCrop((2, 2))])
        self.reseed(seed)

    def __getitem__(self, index):
        return self.transform(IMAGE.transpose(2, 0, 1)).as_tensor()

    def reseed(self, seed):
        self.transform.set_random_state(seed)


KINDS = pytest.mark.parametrize("kind", [Albumented, Medical])


def draws(loader, epochs=2):
    return [batch.numpy().tobytes() for _ in range(epochs) for batch in loader]


def at(workers, dataset, **arguments):
    return loadtune.DataLoader(dataset, 4, config=Config(num_workers=workers), **arguments)


@KINDS
def test_the_users_workers_stay_and_no_draw_repeats(kind, no_moves, recwarn):
    dataset = kind()
    assert len(set(draws(torch.utils.data.DataLoader(dataset, 4, num_workers=2)))) == 4
    loader = loadtune.DataLoader(dataset, 4, num_workers=2)
    screened(loader)
    assert len(set(draws(loader, 3))) == 24
    assert loader.result.config.num_workers == 2
    assert "private-generator" not in codes(loader.result)
    assert not [each for each in recwarn if "loadtune" in str(each.message)]


@KINDS
def test_the_transforms_own_seed_is_enough_to_repeat_a_run_at_any_count(kind):
    def run(seed, workers):
        torch.seed()
        return draws(at(workers, kind(seed)))

    assert run(1, 0) == run(1, 2) == run(1, 3) != run(2, 2)
    assert len(set(run(1, 0))) == 16


def test_torchs_seed_repeats_a_transform_that_has_none():
    def run(seed):
        torch.manual_seed(seed)
        return draws(at(2, Albumented()))

    assert run(1) == run(1) != run(2)


@KINDS
def test_new_loaders_and_subsets_draw_anew(kind):
    dataset = kind(1)
    torch.seed()
    subsets = (torch.utils.data.Subset(dataset, range(32)) for _ in range(2))
    assert len({each for subset in subsets for each in draws(at(0, subset), 1)}) == 16


@KINDS
def test_added_workers_stay_and_give_the_batches_of_none(kind):
    def with_worker(samples):
        info = torch.utils.data.get_worker_info()
        return torch.utils.data.default_collate(samples), info.id if info else None

    def run(make):
        torch.manual_seed(0)
        loader = make(kind(1), collate_fn=with_worker)
        batches, workers = zip(*loader, *loader, strict=True)
        return draws(batches, 1), set(workers)

    added, workers = run(twin)
    assert workers == {0, 1}
    assert run(partial(at, 0)) == (added, {None})


@KINDS
def test_seeding_before_each_pass_repeats_it(kind):
    loader = at(0, kind())
    passes = []
    for seed in (5, 6, 5):
        loader.dataset.reseed(seed)
        passes.append(draws(loader, 1))
    assert passes[0] == passes[2] != passes[1]


@KINDS
def test_the_users_generators_are_left_as_they_were(kind):
    loader = at(0, kind(1))
    before = generator_digests(Source.of(loader))
    draws(loader)
    assert generator_digests(Source.of(loader)) == before


class Paired(Albumented):
    def __init__(self):
        self.image = Albumented(3)
        self.mask = Albumented(3)

    def __getitem__(self, index):
        return self.image[index], self.mask[index]


def test_pipelines_with_one_seed_stay_in_step():
    assert all(torch.equal(image, mask) for image, mask in at(2, Paired()))


def seed_worker(worker):
    info = torch.utils.data.get_worker_info()
    info.dataset.reseed(info.seed % 2**31)


@KINDS
def test_the_users_worker_init_fn_comes_first(kind):
    def by_id(worker):
        torch.utils.data.get_worker_info().dataset.reseed(worker)

    theirs = torch.utils.data.DataLoader(kind(), 4, num_workers=2, worker_init_fn=by_id)
    assert draws(at(2, kind(), worker_init_fn=by_id)) == draws(theirs)


@KINDS
def test_a_worker_init_fn_that_only_seeds_does_not_rule_out_the_cache(kind):
    verdict = screen(kind(), num_workers=2, worker_init_fn=seed_worker)
    assert [(h.finding.code, h.samples_agree) for h in verdict.hazards] == [("needs-workers", True)]


@KINDS
def test_check_still_reports_the_fault_in_torchs_loader(kind):
    record = checked(kind())
    assert record.safe is False and record.findings[0].code == "private-generator"


def test_autotune_allows_workers_only_in_our_loader():
    result = tune(Albumented(), num_workers=2, train_step=sleep_step(0.001), budget=BRIEF)
    assert "\n" not in found(result, "private-generator").advice
    assert result.loader_kwargs["num_workers"] == 0
    assert not (result.config.num_workers and is_stock(result.config))
