import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from loadtune.kernels.pillow.blend import Blend
from loadtune.kernels.pillow.convert import Convert
from loadtune.kernels.pillow.filter_3x3 import Filter3x3
from loadtune.kernels.pillow.gaussian_blur import GaussianBlur
from loadtune.kernels.pillow.images import noise
from loadtune.kernels.pillow.to_bytes import ToBytes
from loadtune.kernels.pillow.warp import Warp
from tests.kernels.conftest import assert_same_image, both, ready

CONVERSIONS = [("RGB", "HSV"), ("HSV", "RGB"), ("RGB", "L"), ("L", "RGB")]


def sizes(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def both_filtered(kind, image_filter, image):
    return [core and image._new(core) for core in both(kind, image_filter, image.im)]


@given(st.sampled_from(CONVERSIONS), sizes(128, 170))
def test_convert(modes, size):
    image = noise(modes[0], size)
    image.info["icc_profile"] = b"profile"
    assert_same_image(*both(Convert, image, modes[1]))


@pytest.mark.parametrize(("old_mode", "new_mode"), CONVERSIONS[:3])
def test_convert_on_every_color(old_mode, new_mode):
    for start in range(0, 2**24, 2**20):
        colors = np.arange(start, start + 2**20, dtype="<u4").view(np.uint8).reshape(-1, 4)
        image = Image.frombytes(old_mode, (1024, 1024), colors[:, :3].tobytes())
        assert_same_image(*both(Convert, image, new_mode))


def test_a_conversion_with_transparency_or_a_matrix_is_left_to_pillow():
    kernel, _ = ready(Convert)
    image = noise("RGB", (130, 130))
    assert kernel.accept(image, "L", (1, 0, 0, 0)) is None
    assert kernel.accept(image, "L", matrix=(1, 0, 0, 0)) is None
    image.info["transparency"] = (1, 2, 3)
    assert kernel.accept(image, "L") is None


@given(st.sampled_from(["RGB", "L", "RGBA"]), sizes(224, 260), st.floats(-3, 3) | st.integers(0, 2))
def test_blend(mode, size, alpha):
    first = noise(mode, size)
    assert_same_image(*both(Blend, first, first.transpose(Image.ROTATE_180), alpha))


def test_a_blend_of_images_that_do_not_match_is_left_to_pillow():
    kernel, _ = ready(Blend)
    image = noise("RGB", (230, 230))
    assert kernel.accept(image, noise("RGB", (230, 229)), 0.5) is None
    assert kernel.accept(image, noise("L", (230, 230)), 0.5) is None
    assert kernel.accept(image, image, float("nan")) is None


@settings(max_examples=150)
@given(
    old=sizes(1, 60),
    new=sizes(1, 60),
    linear=st.tuples(*[st.floats(-1.5, 1.5)] * 4),
    shift=st.tuples(*[st.floats(-20, 40)] * 2),
    slant=st.just(()) | st.tuples(*[st.floats(-0.008, 0.02)] * 2),
    resample=st.sampled_from([Image.BILINEAR, Image.BICUBIC]),
    fillcolor=st.sampled_from([None, 77, (124, 116, 104)]),
)
def test_warp(old, new, linear, shift, slant, resample, fillcolor):
    image = noise("RGB", old)
    image.info["dpi"] = (72, 72)
    method = Image.PERSPECTIVE if slant else Image.AFFINE
    data = (*linear[:2], shift[0], *linear[2:], shift[1], *slant)
    assert_same_image(*both(Warp, image, new, method, data, resample, fillcolor=fillcolor))


def test_rotate_reaches_the_warp(install):
    image = noise("RGB", (90, 70))
    expected = image.rotate(17, Image.BICUBIC, expand=True)
    gate = install(Warp())
    gate.prepare()
    for _ in range(5):
        assert_same_image(image.rotate(17, Image.BICUBIC, expand=True), expected)
    assert gate.calls_served == 5


own_filters = st.builds(
    ImageFilter.Kernel,
    st.just((3, 3)),
    st.lists(st.floats(-9, 9), min_size=9, max_size=9),
    st.floats(0.5, 20),
    st.floats(-100, 100),
)
named_filters = st.sampled_from([ImageFilter.SMOOTH, ImageFilter.SHARPEN, ImageFilter.EMBOSS])


@given(st.sampled_from(["RGB", "L"]), sizes(18, 70), own_filters | named_filters.map(lambda f: f()))
def test_filter_3x3(mode, size, image_filter):
    assert_same_image(*both_filtered(Filter3x3, image_filter, noise(mode, size)))


@settings(max_examples=200)
@given(
    st.sampled_from(["RGB", "L", "RGBA"]),
    st.tuples(st.integers(32, 70), st.integers(1, 70)),
    st.floats(1e-6, 12) | st.integers(1, 12),
)
def test_gaussian_blur(mode, size, radius):
    blur = ImageFilter.GaussianBlur(radius)
    assert_same_image(*both_filtered(GaussianBlur, blur, noise(mode, size)))


@given(sizes(128, 170))
def test_to_bytes(size):
    ours, theirs = both(ToBytes, noise("RGB", size))
    assert type(ours) is bytes
    assert ours == theirs


def test_a_subclass_of_the_users_is_left_to_pillow():
    class Watermarked(Image.Image):
        pass

    image = noise("RGB", (130, 130))
    image.__class__ = Watermarked
    assert ready(ToBytes)[0].accept(image) is None
