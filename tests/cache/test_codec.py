import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

from loadtune.cache.samples.codec import pack, strict_digest, unpack
from tests.pipelines import Pair, Record, described

GRID = torch.arange(24.0).view(2, 3, 4)


@pytest.mark.parametrize(
    "item",
    [
        GRID.permute(2, 0, 1),
        GRID[:, 1:, ::2],
        GRID[0, 0].expand(3, 4),
        GRID.bfloat16(),
        GRID > 3,
        GRID[:0],
        torch.tensor(1 + 2j),
        tv_tensors.Mask(GRID.byte()),
        GRID.numpy()[:, ::-1],
        np.asfortranarray(GRID.numpy()),
        np.broadcast_to(np.float16(2), (2, 2)),
        np.array(["a", "bc"]),
        Image.linear_gradient("L"),
        Image.linear_gradient("L").convert("P"),
        {"a": Pair(GRID, None), "b": [Record(b"x", np.int8(3))]},
    ],
    ids=lambda item: type(item).__name__,
)
def test_what_comes_back_has_the_same_type_strides_and_bits(item):
    copy = unpack(iter(pack(item)))
    assert copy is not item and described(copy) == described(item)
    assert strict_digest(copy) == strict_digest(item)


def test_a_digest_tells_strides_types_and_the_sign_of_zero():
    square = torch.zeros(2, 2)
    items = [square, square.t(), -square, square.int(), square.numpy(), [square], (square,)]
    assert len(set(map(strict_digest, items))) == len(items)
