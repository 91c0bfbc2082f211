"""Gathering gives what reading row by row does."""

from unittest import mock

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import loadtune
from loadtune import Config
from loadtune.pipeline.source import Source
from loadtune.screen.tensors import plain_tensors
from tests.helpers import assert_same, tensors


@given(
    indices=st.lists(st.integers(-64, 63), min_size=1, max_size=30),
    container=st.sampled_from([list, np.array, torch.tensor]),
    size=st.integers(1, 9),
)
def test_gather_gives_what_collate_gives(indices, container, size):
    base = tensors()
    base.tensors += (torch.rand(64, 3, 4, 4).to(memory_format=torch.channels_last),)
    dataset = data.Subset(data.Subset(base, range(64)), container(indices))
    ours = list(loadtune.DataLoader(dataset, size, config=Config(gather=True)))
    theirs = list(data.DataLoader(dataset, size))
    assert_same(ours, theirs)
    assert all(part.is_contiguous() for batch in ours for part in batch)


def test_gather_reads_no_single_sample_and_spares_subclasses():
    class Doubled(data.TensorDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[0]

    split = data.random_split(tensors(), [60, 4])[0]
    with mock.patch.object(Source, "read", None):
        assert len(list(loadtune.DataLoader(split, 6, config=Config(gather=True)))) == 10
    doubled = loadtune.DataLoader(Doubled(torch.ones(2)), 2, config=Config(gather=True))
    assert next(iter(doubled)).tolist() == [2, 2]
    assert plain_tensors(Source.of(data.DataLoader(tensors(), collate_fn=list))) is None
