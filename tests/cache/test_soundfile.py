"""A hit, a miss and soundfile itself must look the same to the caller."""

import io
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cache.worker import DAMAGE, attempt, damaged, needs_disk, settle, spoil

soundfile = pytest.importorskip("soundfile")
pytestmark = needs_disk

KINDS = [kind for kind in ("FLAC", "OGG", "MP3") if kind in soundfile.available_formats()]


def encoded(kind="FLAC", frames=3000, channels=1, seed=0):
    file = io.BytesIO()
    samples = np.random.default_rng(seed).uniform(-0.5, 0.5, (frames, channels))
    soundfile.write(file, samples, 16000, format=kind)
    return file.getvalue()


def look(path, source="path", dtype="float64", uses_handle=False):
    with io.BytesIO(path.read_bytes()) if source == "memory" else open(path, "rb") as file:
        given = path if source == "path" else file
        if not uses_handle:
            samples, rate = soundfile.read(given, dtype=dtype)
            return spoil(samples), rate, file.tell()
        # The first read is as librosa makes it.
        with soundfile.SoundFile(given) as sound:
            seen = [spoil(sound.read(frames=-1, dtype=dtype, always_2d=False)), file.tell()]
            seen += [sound.tell(), spoil(sound.read()), sound.seek(sound.frames // 2)]
            return seen, attempt(lambda: spoil(sound.read()))


@given(
    form=st.tuples(st.sampled_from(KINDS), st.integers(1, 9000), st.integers(1, 2)),
    source=st.sampled_from(["path", "file", "memory"]),
    dtype=st.sampled_from(["float64", "float32", "int32", "int16"]),
    damage=DAMAGE,
)
def test_a_hit_is_what_soundfile_gives(worker, tmp_path, form, source, dtype, damage):
    path = tmp_path / "sound"
    path.write_bytes(damaged(encoded(*form), damage))
    if source != "memory":
        settle()
    for uses_handle in (False, True):
        assert worker.hits_in_repeat(look, path, source, dtype, uses_handle) == 1 or damage


def look_at_part(path):
    return spoil(soundfile.read(path, start=100, frames=500)[0])


def test_parts_and_uncompressed_files_are_not_looked_up(worker, tmp_path):
    (tmp_path / "flac").write_bytes(encoded("FLAC"))
    (tmp_path / "wav").write_bytes(encoded("WAV"))
    settle()
    assert worker.hits_in_repeat(look_at_part, tmp_path / "flac") == 0
    assert worker.hits_in_repeat(look, tmp_path / "wav") == 0
    assert worker.cache.usage().misses == 0


def replace_while_open(path, other):
    with soundfile.SoundFile(path) as sound:
        os.replace(other, path)
        settle()
        return spoil(sound.read())


def test_a_handle_keeps_to_the_file_that_it_opened(worker, tmp_path):
    path = tmp_path / "sound"
    other = tmp_path / "other"
    path.write_bytes(encoded(seed=1))
    other.write_bytes(encoded(seed=2))
    settle()
    expected = look(path)[0]
    assert worker.hits_in_repeat(look, other, "path", "float64", True) == 1
    assert worker.call(replace_while_open, path, other) == expected
    assert worker.hits_in_repeat(look, path, "path", "float64", True) == 1
