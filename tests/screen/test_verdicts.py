"""`check` passes nothing that is unsafe, and blames the user for nothing of loadtune's."""

import random
import tarfile
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import loadtune
from tests.helpers import assert_same, checked, codes, hazards, screen, twin
from tests.samples import Augmented, Numbers, Yields

pytestmark = pytest.mark.fork


class Shards(Numbers):
    """Opens each file on first use. Only the last few samples use the second."""

    def __init__(self, folder):
        super().__init__(4096)
        self.folder = folder
        self.files = {}
        for name in ("common", "rare"):
            (folder / name).write_bytes(bytes(range(256)) * 16)

    def read(self, index):
        name = "rare" if index == 4001 else "common"
        if name not in self.files:
            self.files[name] = open(self.folder / name, "rb", buffering=0)  # noqa: SIM115
        self.files[name].seek(index)
        return self.files[name].read(1)[0]


@pytest.mark.parametrize(("peek", "is_safe"), [(None, True), (0, False), (4001, None)])
def test_a_handle_that_a_peek_has_opened(peek, is_safe, tmp_path):
    dataset = Shards(tmp_path)
    if peek is not None:
        dataset[peek]
    result = checked(dataset)
    assert result.safe is is_safe and ("shared-file" in codes(result)) == (peek is not None)


SAME = [lambda _: np.random.seed(0), lambda _: random.seed(0), lambda _: torch.manual_seed(0)]


@pytest.mark.parametrize("seed", SAME)
def test_one_seed_for_all_workers_fails_the_check(seed):
    result = checked(Augmented(), worker_init_fn=seed)
    assert result.safe is False and "same-seed" in codes(result)


def test_but_not_where_it_is_unused_or_differs():
    assert checked(Numbers(), worker_init_fn=SAME[0]).safe
    assert checked(Augmented(), worker_init_fn=np.random.seed).safe


def test_the_loader_warns_and_keeps_that_seeding():
    def draws(kind, **arguments):
        loader = kind(Augmented(16), 4, num_workers=2, worker_init_fn=SAME[0], **arguments)
        return torch.cat(list(loader))[:, 2]

    with pytest.warns(UserWarning, match="np.random the same seed") as caught:
        assert_same(draws(loadtune.DataLoader), draws(DataLoader))
    assert sum("same seed" in str(each.message) for each in caught) == 1
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "loadtune")
        assert_same(draws(loadtune.DataLoader, ignore="same-seed"), draws(DataLoader))


def test_a_tar_file_is_no_fault(tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        for index in range(48):
            (tmp_path / str(index)).write_text(str(index))
            archive.add(tmp_path / str(index), str(index))

    def members():
        worker = get_worker_info()
        with tarfile.open(tmp_path / "shard.tar", "r|") as archive:
            for member in archive:
                if worker is None or int(member.name) % worker.num_workers == worker.id:
                    yield int(archive.extractfile(member).read())

    assert checked(Yields(members)).safe


def test_a_collate_fn_that_is_a_method_of_the_loader_is_no_shared_state():
    class Loader(loadtune.DataLoader):
        def __init__(self, dataset, **arguments):
            super().__init__(dataset, 4, collate_fn=self.collate, **arguments)

        def collate(self, samples):
            return torch.tensor(samples), get_worker_info() is not None

    dataset = Numbers(24)
    loader = Loader(dataset, config=twin(dataset).result)
    assert all(in_worker for _, in_worker in loader) and codes(loader.result) == []


def test_keys_that_cannot_be_sent_are_named_and_the_epoch_is_whole():
    class Called(Numbers):
        def read(self, key):
            return key()

    keys = [lambda index=index: index for index in range(16)]
    assert hazards(screen(Called(16), sampler=keys)) == {"unpicklable-dataset"}
    assert torch.cat(list(twin(Called(16), sampler=keys))).tolist() == list(range(16))
