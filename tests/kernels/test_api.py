"""The package as a worker uses it. Each test has a process of its own, which it may patch."""

import textwrap

import pytest

from tests.conftest import python


def run(program):
    finished = python("-W", "error", "-c", textwrap.dedent(program))
    assert finished.returncode == 0, finished.stderr


def test_no_library_is_imported_that_was_not_loaded():
    run("""
        import sys
        from loadtune import kernels

        kernels.install()
        kernels.prepare()
        assert not {"llvmlite", "PIL", "torchvision", "torch"} & set(sys.modules)

        from PIL import Image

        resize = Image.Image.resize
        kernels.install()
        patched = Image.Image.resize
        kernels.install()
        assert Image.Image.resize is patched is not resize
        image = Image.new("RGB", (100, 100))
        image.resize((64, 64))
        assert kernels.called() == {"resize"} and "llvmlite" not in sys.modules

        kernels.prepare(["resize"])
        image.resize((64, 64))
        assert kernels.usage() == {"resize": 1}
        assert not {"PIL.ImageFilter", "torchvision", "torch"} & set(sys.modules)
    """)


def test_without_llvmlite_the_library_runs():
    run("""
        import sys
        sys.modules["llvmlite"] = None
        from PIL import Image
        from loadtune import kernels

        image = Image.radial_gradient("L")
        expected = image.resize((64, 64))
        kernels.install(lambda name: sys.exit("wanted"))
        kernels.prepare()
        assert image.resize((64, 64)) == expected
        assert kernels.usage() == {}
    """)


@pytest.mark.slow
def test_preparing_leaves_no_trace():
    run("""
        import pickle, random
        import numpy, psutil, torch
        from PIL import Image, ImageFilter
        from torchvision.transforms import functional, v2
        from loadtune import kernels

        def state():
            generators = random.getstate(), numpy.random.get_state(), torch.get_rng_state().numpy()
            calls = Image.Image.resize, functional.to_tensor, v2.functional.adjust_hue_image
            return pickle.dumps(generators), calls, psutil.Process().num_threads()

        before = state()
        kernels.prepare()
        assert state() == before
        assert [gate.disabled_because for gate in kernels._gates if not gate.is_ready] == []
    """)


@pytest.mark.slow
def test_real_transforms_reach_every_kernel_and_give_the_same_samples():
    run("""
        import warnings
        import torch
        from PIL import ImageEnhance, ImageFilter
        from torchvision import transforms
        from torchvision.transforms import v2
        from loadtune import kernels
        from loadtune.kernels.pillow.images import noise

        torch.set_num_threads(1)
        mean = [0.4, 0.5, 0.6]
        old = transforms.Compose([
            transforms.RandomResizedCrop(160),
            transforms.RandomRotation(30, transforms.InterpolationMode.BILINEAR),
            transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
            lambda image: ImageEnhance.Sharpness(image).enhance(1.5),
            lambda image: image.filter(ImageFilter.GaussianBlur(0.8)),
            transforms.GaussianBlur(9),
            transforms.ToTensor(),
            transforms.Normalize(mean, mean),
        ])
        new = v2.Compose([
            v2.ToImage(),
            v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
            v2.GaussianBlur(5),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(mean, mean),
        ])

        def samples():
            torch.manual_seed(0)
            made = [each(noise("RGB", (231, 187))) for _ in range(12) for each in (old, new)]
            return [(type(each), each.stride(), each.numpy().tobytes()) for each in made]

        expected = samples()
        kernels.install()
        kernels.prepare()
        assert samples() == expected
        assert {name for name, calls in kernels.usage().items() if calls >= 12} == {*kernels.NAMES}

        warnings.simplefilter("ignore")
        image = torch.rand(3, 40, 40)
        for transform in (transforms.Normalize(mean, mean), transforms.GaussianBlur(3, 1.0)):
            assert torch.equal(torch.jit.script(transform)(image), transform(image))
        scripted = torch.jit.script(v2.functional.adjust_hue)
        assert torch.equal(scripted(image, 0.1), v2.functional.adjust_hue(image, 0.1))
    """)
