import functools

import pytest
import torch

from loadtune.kernels import gate
from loadtune.kernels.gate import Gate
from loadtune.kernels.torchvision import tensors


@pytest.fixture(autouse=True)
def needs_avx2():
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("the kernels need an x86-64 processor with AVX2")


@functools.cache
def ready(kind):
    """A kernel that is compiled and checked, with the library's function. Nothing is patched."""
    checked = Gate(kind())
    assert checked.prepare(), checked.disabled_because
    return checked.kernel, checked._find_original()


def both(kind, *args, **kwargs):
    """The kernel's result, or None if it leaves the call to the library; and the library's."""
    kernel, original = ready(kind)
    accepted = kernel.accept(*args, **kwargs)
    ours = None if accepted is None else kernel.run(*accepted)
    return ours, original(*args, **kwargs)


def assert_same_image(ours, theirs):
    assert ours is not None, "the kernel did not run"
    assert (type(ours), ours.mode, ours.size) == (type(theirs), theirs.mode, theirs.size)
    assert (ours.info, ours.readonly, ours.format) == (theirs.info, theirs.readonly, theirs.format)
    assert ours.tobytes() == theirs.tobytes()
    if ours.mode == "RGB":
        assert ours.tobytes("raw", "RGBX") == theirs.tobytes("raw", "RGBX")


def assert_same_tensor(ours, theirs):
    assert ours is not None, "the kernel did not run"
    assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
    assert ours.stride() == theirs.stride()
    assert ours.numpy().tobytes() == theirs.numpy().tobytes()


def noise_tensor(size, is_interleaved):
    return in_layout(tensors.noise(*size, 3), is_interleaved)


def in_layout(pixels, is_interleaved):
    interleaved, planar = tensors.both_layouts(pixels)
    return interleaved if is_interleaved else planar


@pytest.fixture
def install(monkeypatch):
    """Puts a new gate before one call, until the test ends."""

    def patch(owner, name, wrap):
        monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))

    def install(kernel, on_wanted=lambda: None):
        installed = Gate(kernel)
        installed.install(on_wanted)
        return installed

    monkeypatch.setattr(gate, "patch", patch)
    return install
