"""The walk over a nested batch."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch

import loadtune
from loadtune import Config
from loadtune.pipeline.nested import map_tensors, tensors_in


def test_nested_batches_arrive_on_the_device():
    Pair = namedtuple("Pair", "left right")
    dataset = [{"pair": Pair(torch.ones(1), [torch.ones(1)]), "name": "a"}] * 2
    (batch,) = loadtune.DataLoader(dataset, 2, device="meta", config=Config())
    assert batch["pair"].left.is_meta and batch["pair"].right[0].is_meta
    assert batch["name"] == ["a", "a"]


@dataclass(frozen=True)
class Example:
    image: torch.Tensor
    name: str = "a"


class Encoding(UserDict):
    """Like a tokenizer's output."""


class Fields(dict):
    pass


@pytest.mark.parametrize(
    "wrap",
    [Example, lambda t: Encoding(ids=t), lambda t: Fields(ids=[t]), lambda t: (1, {"a": (t,)})],
    ids=["dataclass", "UserDict", "dict subclass", "nested"],
)
def test_what_is_found_is_also_moved_and_the_original_stays(wrap):
    batch = wrap(torch.ones(2))
    moved = map_tensors(batch, lambda tensor: tensor + 1)
    assert type(moved) is type(batch)
    assert [t.tolist() for t in tensors_in([batch, moved])] == [[1, 1], [2, 2]]


def test_a_batch_that_holds_itself_ends_the_walk():
    batch = [torch.ones(1)]
    batch.append(batch)
    assert 1 <= len(tensors_in(batch)) <= 8


@pytest.mark.parametrize("base", [list, tuple, dict])
def test_a_subclass_keeps_what_it_carries_whatever_its_constructor_takes(base):
    class Batch(base):
        def __new__(cls, *_):
            return super().__new__(cls, [torch.ones(1)])

        def __init__(self, weight, name):
            if base is not tuple:
                super().__init__({0: torch.ones(1)} if base is dict else [torch.ones(1)])
            self.weight = weight
            self.name = name

    moved = map_tensors(Batch(torch.ones(1), "a"), lambda tensor: tensor + 1)
    assert (type(moved), moved[0], moved.weight, moved.name) == (Batch, 2, 2, "a")
    assert len(tensors_in(moved)) == 2
