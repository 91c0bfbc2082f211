import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2  # noqa: F401 (kernels import no library themselves)

from loadtune.kernels.pillow.images import noise
from loadtune.kernels.torchvision import tensors
from loadtune.kernels.torchvision.blend import Brightness, Contrast, Saturation
from loadtune.kernels.torchvision.blur import TensorBlur
from loadtune.kernels.torchvision.hue import Hue
from loadtune.kernels.torchvision.normalize import Normalize, NormalizeV2
from loadtune.kernels.torchvision.to_dtype import ToDtype
from loadtune.kernels.torchvision.to_tensor import ToTensor
from tests.kernels.conftest import assert_same_tensor, both, in_layout, noise_tensor, ready

# As in a worker.
pytestmark = pytest.mark.usefixtures("one_thread")

sizes = st.tuples(st.integers(8, 130), st.integers(8, 130))
images = st.builds(noise_tensor, sizes, st.booleans())
MEAN = [0.4, 0.5, 0.6]


def triples(low, high):
    return st.lists(st.floats(low, high), min_size=3, max_size=3)


@given(st.sampled_from(["RGB", "L"]), sizes)
def test_to_tensor(mode, size):
    assert_same_tensor(*both(ToTensor, noise(mode, size)))


@given(images)
def test_to_dtype(image):
    assert_same_tensor(*both(ToDtype, image, torch.float32, scale=True))


@pytest.mark.parametrize("kind", [Normalize, NormalizeV2])
@given(images, triples(-2, 2), triples(0.01, 300), st.sampled_from([list, tuple, torch.tensor]))
def test_normalize(kind, image, mean, std, container):
    image = image / 255
    image[0, 0, :3] = torch.tensor([float("nan"), float("inf"), -0.0])
    assert_same_tensor(*both(kind, image, container(mean), container(std)))


def test_normalize_with_one_channel():
    _, to_tensor = ready(ToTensor)
    assert_same_tensor(*both(Normalize, to_tensor(noise("L", (28, 28))), (0.13,), (0.3,)))
    assert_same_tensor(*both(Normalize, tensors.noise(1, 28, 28) / 255, (0.13,), (0.3,)))


@pytest.mark.parametrize("kind", [Brightness, Contrast, Saturation])
@given(images, st.floats(0, 3) | st.integers(0, 20).map(lambda tenths: tenths / 10))
def test_blends(kind, image, factor):
    assert_same_tensor(*both(kind, image, factor))


@given(images, st.floats(-0.5, 0.5))
def test_hue(image, factor):
    assert_same_tensor(*both(Hue, image, hue_factor=factor))


@pytest.mark.slow
@pytest.mark.parametrize("is_interleaved", [True, False])
@pytest.mark.parametrize(("kind", "factor"), [(Hue, -0.07), (Saturation, 1.3), (Contrast, 0.6)])
def test_every_color(kind, factor, is_interleaved):
    for start in range(0, 2**24, 2**18):
        colors = torch.arange(start, start + 2**18, dtype=torch.int32).view(torch.uint8)
        pixels = colors.view(512, 512, 4)[..., :3].contiguous()
        assert_same_tensor(*both(kind, in_layout(pixels, is_interleaved), factor))


@given(
    st.tuples(st.integers(2, 120), st.integers(32, 120)),
    st.tuples(*[st.sampled_from([3, 5, 9, 13, 23])] * 2),
)
def test_the_convolution_of_a_blur(size, taps):
    image = tensors.noise(1, 3, size[0] + taps[0] - 1, size[1] + taps[1] - 1).float()
    weight = (tensors.noise(*taps) / 999).expand(3, 1, *taps)
    assert_same_tensor(*both(TensorBlur, image, weight, groups=3))


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.double(),
        lambda image: image.requires_grad_(),
        lambda image: image[:, :, ::2],
        lambda image: image[:, :-1],
        lambda image: image[None],
        lambda image: image[:1].expand(3, -1, -1),
        lambda image: image.to("meta"),
        lambda image: image.to_sparse(),
        lambda image: image.numpy(),
    ],
)
def test_unusual_tensors_are_left_to_torchvision(change):
    kernel, _ = ready(Normalize)
    assert kernel.accept(change(torch.ones(3, 20, 20)), MEAN, MEAN) is None


def test_unusual_arguments_are_left_to_torchvision():
    normalize, _ = ready(Normalize)
    image = torch.ones(3, 20, 20)
    assert normalize.accept(image, MEAN, MEAN, inplace=True) is None
    assert normalize.accept(image, MEAN, [1, 1e-60, 1]) is None
    assert normalize.accept(image, [0.5], [0.5]) is None
    assert ready(Brightness)[0].accept(image.byte(), 2) is None
    assert ready(Brightness)[0].accept(image.byte(), -0.5) is None
    assert ready(Hue)[0].accept(image.byte(), 0.6) is None


def test_another_default_device_or_dtype_is_left_to_torchvision():
    to_tensor, _ = ready(ToTensor)
    brightness, _ = ready(Brightness)
    image = noise("RGB", (20, 20))
    with torch.device("meta"):
        assert to_tensor.accept(image) is None
    torch.set_default_dtype(torch.float64)
    try:
        assert to_tensor.accept(image) is None
        assert brightness.accept(noise_tensor((20, 20), True), 0.5) is None
    finally:
        torch.set_default_dtype(torch.float32)
