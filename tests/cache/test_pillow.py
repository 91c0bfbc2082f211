"""A hit, a miss and Pillow itself must look the same to the caller."""

import gzip
import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageSequence, TiffImagePlugin, WebPImagePlugin  # noqa: F401

from tests.cache.worker import DAMAGE, attempt, damaged, needs_disk, noise, settle

pytestmark = needs_disk

MODES = {
    "JPEG": ["L", "RGB", "CMYK"],
    "PNG": ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"],
    "WEBP": ["RGB", "RGBA"],
    "TIFF": ["1", "L", "P", "RGB", "RGBA", "CMYK", "I;16", "I", "F", "LAB"],
}
OPTIONS = {
    "JPEG": [{}, {"progressive": True}, {"subsampling": 0}],
    "PNG": [{}, {"compress_level": 0}],
    "WEBP": [{"method": 0}, {"lossless": True, "method": 0}],
    "TIFF": [{"compression": "tiff_lzw"}, {"compression": "tiff_adobe_deflate"}],
}
# The last takes several strips, and several reads.
SIZES = st.tuples(st.integers(1, 70), st.integers(1, 70)) | st.just((411, 333))


def picture(mode="RGB", size=(40, 30), seed=0):
    image = Image.frombytes(mode, size, noise(seed, size[0] * size[1] * 4))
    if mode == "P":
        image.putpalette(noise(seed, 768))
    return image


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def describe(image):
    facts = image.mode, image.size, image.tobytes(), image.getpalette(), repr(image.info)
    state = image.readonly, image.fp is None, image.tile, getattr(image, "text", None)
    return facts, state, dict(image.getexif())


def look(path, source="path", allows_truncated=False, draft=None):
    with (
        mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", allows_truncated),
        io.BytesIO(path.read_bytes()) if source == "memory" else open(path, "rb") as file,
        Image.open(path if source == "path" else file) as image,
    ):
        opened = image.fp
        if draft:
            image.draft(*draft)
        error = attempt(lambda: image.load() and None)
        position = "closed" if opened.closed else opened.tell()
        seen = error, position, image.fp is opened, attempt(describe, image)
        if error is None:
            image.paste(image.im.getpixel((0, 0)), (0, 0, *image.size))
        return seen


@pytest.mark.parametrize("kind", MODES)
@settings(max_examples=30)
@given(data=st.data(), size=SIZES, damage=DAMAGE, allows_truncated=st.booleans())
def test_a_hit_is_what_pillow_gives(worker, tmp_path, kind, data, size, damage, allows_truncated):
    image = picture(data.draw(st.sampled_from(MODES[kind])), size)
    options = dict(data.draw(st.sampled_from(OPTIONS[kind])))
    if data.draw(st.booleans()):
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = 6
    source = data.draw(st.sampled_from(["path", "file", "memory"]))
    path = tmp_path / "image"
    path.write_bytes(damaged(encoded(image, kind, **options), damage))
    if kind == "TIFF" and source != "memory":
        settle()
    hits = worker.hits_in_repeat(look, path, source, allows_truncated)
    assert hits == 1 or damage


def test_drafts_of_one_file_are_told_apart(worker, tmp_path):
    path = tmp_path / "image"
    path.write_bytes(encoded(picture(size=(128, 96)), "JPEG"))
    for draft in (None, ("L", None), ("YCbCr", None), ("RGB", (64, 48)), ("L", (16, 12))):
        assert worker.hits_in_repeat(look, path, "path", False, draft) == 1


def test_a_truncated_file_fails_again_once_it_is_not_allowed(worker, tmp_path):
    path = tmp_path / "image"
    path.write_bytes(encoded(picture(size=(99, 99)), "JPEG")[:-900])
    assert worker.hits_in_repeat(look, path, "path", True) == 1
    assert worker.hits_in_repeat(look, path, "path", False) == 0


def test_text_after_a_pngs_pixels_is_read_on_a_hit(worker, tmp_path):
    chunk = b"tEXtlate\0words"
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    data = encoded(picture(), "PNG")
    path = tmp_path / "image"
    path.write_bytes(data[:-12] + chunk + data[-12:])
    assert worker.hits_in_repeat(look, path) == 1
    assert "words" in repr(worker.call(look, path))


def frames_twice(path):
    with Image.open(path) as image:
        return [[frame.tobytes() for frame in ImageSequence.Iterator(image)] for _ in range(2)]


@pytest.mark.parametrize("kind", ["MPO", "PNG", "WEBP", "TIFF", "GIF"])
def test_later_frames_follow_a_remembered_first_one(worker, tmp_path, kind):
    path = tmp_path / "image"
    later = [picture(seed=1)]
    picture().save(path, kind, save_all=True, append_images=later, compression="tiff_lzw")
    assert bool(worker.hits_in_repeat(frames_twice, path)) == (kind in ("MPO", "PNG"))


def test_a_rewritten_file_gives_its_new_pixels(worker, tmp_path):
    path = tmp_path / "image"
    for seed in range(3):
        path.write_bytes(encoded(picture(seed=seed), "PNG", compress_level=0))
        assert worker.hits_in_repeat(look, path) == 1


def through_gzip(path):
    with gzip.open(path) as file:
        return Image.open(file).tobytes()


def test_a_file_object_of_another_class_is_left_alone(worker, tmp_path):
    path = tmp_path / "image"
    path.write_bytes(gzip.compress(encoded(picture(), "PNG")))
    assert worker.hits_in_repeat(through_gzip, path) == 0


def in_threads(files):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda data: Image.open(io.BytesIO(data)).tobytes(), files))


def test_threads_each_get_their_own_image(worker):
    files = [encoded(picture(size=(200, 150), seed=seed), "JPEG") for seed in range(12)]
    assert worker.hits_in_repeat(in_threads, files * 4) == 48
