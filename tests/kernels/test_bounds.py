"""Each kernel on odd and tiny sizes, with every buffer beside a page that may not be touched.

A stray read or write ends the process, so this file also runs as a program of its own.
"""

import ctypes
import itertools
import math
import mmap
import sys
import types

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from torchvision.transforms import v2  # noqa: F401 (kernels import no library themselves)

from loadtune import kernels
from loadtune.kernels.gate import Gate
from loadtune.kernels.pillow import (
    blend,
    convert,
    gaussian_blur,
    images,
    resize,
    resize_weights,
    to_bytes,
    warp,
)
from loadtune.kernels.torchvision import tensors
from tests.conftest import python

SIZES = list(itertools.product([1, 2, 7, 8, 9, 16, 18, 31, 32, 33, 47], [1, 2, 3, 5, 14]))


class Fence:
    """Makes buffers that end just before a forbidden page, or start just after one."""

    def __init__(self, at_end):
        self.at_end = at_end

    def bytes(self, count):
        page = mmap.PAGESIZE
        room = count + -count % page
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        for offset in (0, page + room):
            address = ctypes.c_void_p(memory.ctypes.data + offset)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
        start = page + (room - count if self.at_end else 0)
        return memory[start : start + count]

    def array(self, shape, dtype):
        return self.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

    def pixels(self, mode, size):
        memory = self.bytes(math.prod(size) * images.PIXEL_BYTES[mode])
        return images.Pixels(Image.core.map_buffer(memory, size, "raw", 0, (mode, 0, 1)))

    def copy(self, image):
        core = self.pixels(image.mode, image.size).core
        core.paste(image.im, (0, 0, *image.size))
        return image._new(core)

    def tensor(self, shape, strides, dtype):
        memory = torch.from_numpy(self.bytes(math.prod(shape) * dtype.itemsize))
        return memory.view(dtype).as_strided(shape, strides)

    def clone(self, tensor):
        return self.tensor(tensor.shape, tensor.stride(), tensor.dtype).copy_(tensor)

    def surround_what_kernels_allocate(self):
        images.blank = self.pixels
        images.filled = lambda *new: images.Pixels(self.copy(Image.new(*new)).im)
        images.Pixels.copy = lambda old: images.Pixels(self.copy(Image.Image()._new(old.core)).im)
        tensors.empty = self.tensor
        fenced = types.SimpleNamespace(**vars(np) | {"empty": self.array, "zeros": self.array})
        for module in (resize_weights, gaussian_blur, warp):
            module.np = fenced


def calls(fence, size):
    for mode in ("RGB", "L"):
        image = fence.copy(images.noise(mode, size))
        for new_size, resample in itertools.product([(8, 1), (9, 6), (33, 3), (50, 21)], (1, 2, 4)):
            yield "resize", image, new_size, resample
            yield "resize", image, new_size, resample, (size[0] / 3, size[1] / 2, *size)
        yield "blend", image, image, 1.5
        yield "convert", image, "L" if mode == "RGB" else "RGB"
        yield "convert", image, "HSV"
        yield "filter_3x3", ImageFilter.SMOOTH(), image.im
        yield "gaussian_blur", ImageFilter.GaussianBlur(0.5), image.im
        yield "gaussian_blur", ImageFilter.GaussianBlur(12), image.im
        yield "to_bytes", image
        yield "to_tensor", image
        for resample in (2, 3):
            yield "warp", image, (53, 19), 0, (0.9, 0.01, -1, 0.01, 0.9, -1), resample
    yield "convert", fence.copy(images.noise("HSV", size)), "RGB"
    for image in map(fence.clone, tensors.both_layouts(tensors.noise(*size, 3))):
        for name in ("brightness_v2", "contrast_v2", "saturation_v2", "hue_v2"):
            yield name, image, 0.3
        yield "to_dtype_v2", image, torch.float32, True
        for name in ("normalize", "normalize_v2"):
            yield name, fence.clone(image.float()), [1, 2, 3], [4, 5, 6]
    padded = fence.clone(tensors.noise(1, 3, size[1] + 2, size[0] + 4).float())
    weight = fence.clone(tensors.noise(3, 5) / 999).expand(3, 1, 3, 5)
    yield "tensor_blur", padded, weight, None, 1, 0, 1, 3


def main():
    torch.set_num_threads(1)
    gates = {kind.name: Gate(kind()) for kind in kernels.KERNELS}
    assert all(gate.prepare() for gate in gates.values())
    for module in (resize, convert, to_bytes):
        module._FEWEST_PIXELS = 0
    blend._FEWEST_BYTES = 0
    ran = set()
    for fence in (Fence(at_end=True), Fence(at_end=False)):
        fence.surround_what_kernels_allocate()
        for size in SIZES:
            for name, *arguments in calls(fence, size):
                kernel = gates[name].kernel
                if accepted := kernel.accept(*arguments):
                    theirs = gates[name]._find_original()(*arguments)
                    assert kernel.are_identical(kernel.run(*accepted), theirs), (name, size)
                    ran.add(name)
    assert ran == set(kernels.NAMES)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect")
def test_no_kernel_reads_or_writes_outside_its_buffers():
    finished = python("-X", "faulthandler", "-m", __name__)
    assert finished.returncode == 0, finished.stderr


if __name__ == "__main__":
    main()
