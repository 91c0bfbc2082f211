"""A hit, a miss and torchvision itself must look the same to the caller."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.io import ImageReadMode, decode_image, decode_jpeg, read_file

from tests.cache.test_pillow import encoded, picture
from tests.cache.worker import DAMAGE, damaged, needs_disk

pytestmark = needs_disk

FORMS = [("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "RGBA"), ("PNG", "I;16"), ("PNG", "L")]
FORMS += [("WEBP", "RGB"), ("GIF", "P")]


def describe(image):
    facts = image.dtype, image.shape, image.stride(), image.storage_offset(), image.tolist()
    image.zero_()
    return facts


def look(path, mode, turns):
    return describe(decode_image(str(path), mode, apply_exif_orientation=turns))


@given(
    form=st.sampled_from(FORMS),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    orientation=st.integers(1, 8),
    turns=st.booleans(),
    damage=DAMAGE,
)
def test_a_hit_is_what_torchvision_gives(worker, tmp_path, form, size, orientation, turns, damage):
    kind, mode = form
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "image"
    # torchvision itself crashes on some damaged files, which would end pytest.
    damage = damage if kind == "JPEG" and not turns else None
    turns = turns and mode != "I;16"
    path.write_bytes(damaged(encoded(picture(mode, size), kind, exif=exif), damage))
    for read_mode in (ImageReadMode.UNCHANGED, ImageReadMode.RGB):
        assert worker.hits_in_repeat(look, path, read_mode, turns) == 1 or damage


def look_at_list(path):
    return [describe(image) for image in decode_jpeg([read_file(str(path))] * 2)]


def scripted_operator(data: torch.Tensor) -> torch.Tensor:
    return torch.ops.image.decode_jpeg(data, 0, False)


def look_in_script(path):
    return describe(torch.jit.script(scripted_operator)(read_file(str(path))))


@pytest.mark.filterwarnings("ignore")
def test_lists_are_covered_and_torchscript_still_compiles(worker, tmp_path):
    path = tmp_path / "image"
    path.write_bytes(encoded(picture(), "JPEG"))
    assert worker.hits_in_repeat(look_at_list, path) == 2
    assert worker.call(look_in_script, path) == look_at_list(path)[0]
