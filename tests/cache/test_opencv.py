"""A hit, a miss and OpenCV itself must look the same to the caller."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cache.worker import DAMAGE, damaged, needs_disk, noise, spoil
from tests.conftest import python

cv2 = pytest.importorskip("cv2")
imread = cv2.imread
pytestmark = needs_disk

FLAGS = [cv2.IMREAD_UNCHANGED, cv2.IMREAD_GRAYSCALE, cv2.IMREAD_COLOR, cv2.IMREAD_ANYDEPTH]
FORMS = [(".jpg", "u1", 1), (".jpg", "u1", 3), (".png", "u1", 4), (".png", "u2", 3)]
FORMS += [(".tiff", "u2", 1), (".webp", "u1", 3)]
CALLS = {
    "text": lambda path, flags: cv2.imread(str(path), flags),
    "default": lambda path, flags: cv2.imread(str(path)),
    "names": lambda path, flags: cv2.imread(flags=flags, filename=str(path)),
    "buffer": lambda path, flags: cv2.imdecode(np.fromfile(path, np.uint8), flags=flags),
    "path": lambda path, flags: cv2.imread(path, flags),
    "gdal": lambda path, flags: cv2.imread(str(path), cv2.IMREAD_LOAD_GDAL),
    "wrong flags": lambda path, flags: cv2.imread(str(path), "color"),
    "wrong name": lambda path, flags: cv2.imread(str(path), flag=flags),
    "twice named": lambda path, flags: cv2.imread(str(path), filename=str(path)),
    "no flags": lambda path, flags: cv2.imdecode(np.fromfile(path, np.uint8)),
    "missing": lambda path, flags: cv2.imread(f"{path}.gone"),
    "folder": lambda path, flags: cv2.imread(str(path.parent)),
}
COVERED = list(CALLS)[:5]


def encoded(suffix=".png", dtype="u1", channels=3, size=(30, 40)):
    shape = (*size, channels)
    pixels = np.frombuffer(noise(0, np.prod(shape) * np.dtype(dtype).itemsize), dtype)
    return cv2.imencode(suffix, pixels.reshape(shape))[1].tobytes()


def look(call, path, flags=cv2.IMREAD_COLOR):
    return spoil(CALLS[call](path, flags))


@given(
    form=st.sampled_from(FORMS),
    size=st.tuples(st.integers(2, 90), st.integers(2, 90)),
    call=st.sampled_from(COVERED),
    damage=DAMAGE,
)
def test_a_hit_is_what_opencv_gives(worker, tmp_path, form, size, call, damage):
    path = tmp_path / "image"
    path.write_bytes(damaged(encoded(*form, size), damage))
    for flags in (*FLAGS, cv2.IMREAD_REDUCED_COLOR_2):
        assert worker.hits_in_repeat(look, call, path, flags) == 1 or damage


def test_other_calls_are_left_alone(worker, tmp_path):
    path = tmp_path / "image"
    path.write_bytes(encoded())
    worker.call(look, "text", path)
    for call in CALLS.keys() - COVERED:
        assert worker.hits_in_repeat(look, call, path) == 0


def look_by_imported_name(path):
    return spoil(imread(str(path)))


def test_a_name_that_was_imported_earlier_is_reached(worker, tmp_path):
    path = tmp_path / "image"
    path.write_bytes(encoded())
    assert worker.hits_in_repeat(look_by_imported_name, path) == 1


@pytest.mark.slow
def test_installing_keeps_a_users_patch_and_imports_no_library(script, tmp_path):
    (tmp_path / "image").write_bytes(encoded(size=(300, 300)))
    program = script("""
        import sys
        import cv2
        from cv2 import imread
        from loadtune.cache.decode.decoding import DecodeCache

        cv2.imdecode = own = lambda *args: "own"
        cache = DecodeCache.private(2**24)
        cache.install()
        first = imread
        cache.install()
        assert imread is first and cv2.imdecode is own
        assert not {"PIL.ImageFile", "soundfile", "nibabel", "torchvision"} & set(sys.modules)
        assert (imread("image") == imread("image")).all()
        cache.batch_made()
        print(cache.usage().hits + cache.usage().misses)
    """)
    done = python(program, cwd=tmp_path)
    assert done.stdout == "2\n", done.stderr
