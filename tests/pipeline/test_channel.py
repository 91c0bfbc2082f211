"""A batch that goes through the pipe arrives as it would have through shared memory."""

import pytest
import torch

from loadtune.pipeline.channels.channel import PIPED_BYTES, Channel
from tests.pipelines import described

GRID = torch.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("tensor", "is_piped"),
    [
        (GRID, True),
        (GRID.bfloat16(), True),
        (GRID > 5, True),
        (torch.tensor(7), True),
        (torch.ones(3, 1).T, True),
        (GRID.permute(2, 0, 1), False),
        (torch.zeros(0, 3), False),
        (torch.zeros(2**19), False),
    ],
)
def test_only_small_plain_tensors_are_piped(tensor, is_piped):
    tensor = tensor.clone()
    (arrived, again), shared = Channel(PIPED_BYTES).send([tensor, tensor]).open()
    assert described(arrived) == described(tensor) and again is arrived
    assert len(shared) == (0 if is_piped else 1)
