import io

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from loadtune.kernels.pillow.images import noise
from loadtune.kernels.pillow.resize import Resize
from tests.kernels.conftest import assert_same_image, both, ready

FILTERS = [Image.BILINEAR, Image.BICUBIC, Image.LANCZOS, Image.BOX, Image.HAMMING]
fractions = st.lists(st.floats(0, 1), min_size=2, max_size=2, unique=True).map(sorted)


@settings(max_examples=200)
@given(
    mode=st.sampled_from(["RGB", "L", "RGBa"]),
    old=st.tuples(st.integers(100, 260), st.integers(100, 260)),
    new=st.tuples(st.integers(32, 260), st.integers(8, 260)),
    resample=st.sampled_from([*FILTERS, None]),
    part=st.none() | st.tuples(fractions, fractions, st.sampled_from([int, float])),
)
def test_resize_gives_pillows_pixels(mode, old, new, resample, part):
    image = noise(mode, old)
    image.info["dpi"] = (72, 72)
    box = None
    if part:
        (left, right), (top, bottom), kind = part
        box = tuple(map(kind, (left * old[0], top * old[1], right * old[0], bottom * old[1])))
        assume(box[2] - box[0] > 0.01 and box[3] - box[1] > 0.01)
    left, top, right, bottom = box or (0, 0, *old)
    assume(abs(right - left - new[0]) + abs(bottom - top - new[1]) >= 1)
    assert_same_image(*both(Resize, image, new, resample, box))


@pytest.mark.parametrize("resample", FILTERS)
def test_sums_that_overshoot_are_clipped(resample):
    squares = np.indices((120, 120)).sum(axis=0) // 3 % 2 * 255
    image = Image.frombuffer("L", (120, 120), squares.astype(np.uint8).tobytes(), "raw", "L", 0, 1)
    assert image.readonly
    assert_same_image(*both(Resize, image, (187, 101), resample))


def test_a_file_is_decoded_and_the_result_can_be_written_to():
    file = io.BytesIO()
    noise("RGB", (150, 100)).save(file, "JPEG")
    ours, theirs = both(Resize, Image.open(file), size=[64, 64], resample=Image.BILINEAR)
    assert_same_image(ours, theirs)
    ours.load()[0, 0] = (1, 2, 3)
    assert ours.getpixel((0, 0)) == (1, 2, 3)


def test_an_image_in_several_blocks_of_memory():
    block_size = Image.core.get_block_size()
    Image.core.set_block_size(4096)
    try:
        assert_same_image(*both(Resize, noise("RGB", (150, 100)), (99, 77)))
    finally:
        Image.core.set_block_size(block_size)


@pytest.mark.parametrize(
    "arguments",
    [
        ((64, 64), Image.NEAREST),
        ((64, 64), 99),
        ((64, 64), "bilinear"),
        ((64.0, 64),),
        ((64, 0),),
        ((64, 64, 3),),
        ((150, 100),),
        ((64, 64), None, (1, 1, 65, 65)),
        ((64, 64), None, (-1, 0, 50, 50)),
        ((64, 64), None, (0, 0, 151, 50)),
        ((64, 64), None, (60, 0, 50, 50)),
        ((64, 64), None, (0, 0, float("nan"), 50)),
        ((64, 64), None, None, 2.0),
    ],
)
def test_odd_arguments_are_left_to_pillow(arguments):
    kernel, _ = ready(Resize)
    assert kernel.accept(noise("RGB", (150, 100)), *arguments) is None


@pytest.mark.parametrize("mode", ["1", "P", "I", "F", "I;16", "LA", "CMYK", "RGBA"])
def test_other_modes_are_left_to_pillow(mode):
    kernel, _ = ready(Resize)
    assert kernel.accept(Image.new(mode, (150, 100)), (64, 64)) is None


def test_pillow_resizes_rgba_through_the_kernel(install):
    image = noise("RGBA", (150, 100))
    expected = image.resize((64, 64))
    gate = install(Resize())
    gate.prepare()
    for _ in range(5):
        assert_same_image(image.resize((64, 64)), expected)
    assert gate.calls_served == 5
