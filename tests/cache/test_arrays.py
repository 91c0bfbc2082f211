"""For NumPy's archives and nibabel's volumes, a hit and a miss must look as the library does."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cache.worker import DAMAGE, damaged, needs_disk, spoil

nibabel = pytest.importorskip("nibabel")
pytestmark = needs_disk


def values(shape, dtype):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def look_in_archive(path, is_in_memory=False, name="x", allows_pickle=False):
    source = io.BytesIO(path.read_bytes()) if is_in_memory else path
    with np.load(source, allow_pickle=allows_pickle) as archive:
        array = archive[name]
        return array.tolist() if array.dtype.hasobject else spoil(array)


@given(
    shape=st.lists(st.integers(0, 30), max_size=3),
    dtype=st.sampled_from(["u1", "f4", ">i2", "?", "U3", "M8[s]", "i2,f8"]),
    order=st.sampled_from("CF"),
    is_in_memory=st.booleans(),
    damage=DAMAGE,
)
def test_a_hit_is_what_numpy_gives(worker, tmp_path, shape, dtype, order, is_in_memory, damage):
    path = tmp_path / "arrays.npz"
    np.savez_compressed(path, x=np.asarray(values(shape, dtype), order=order), y=np.arange(3))
    path.write_bytes(damaged(path.read_bytes(), damage))
    assert worker.hits_in_repeat(look_in_archive, path, is_in_memory) == 1 or damage


def test_pickles_and_uncompressed_members_are_not_stored(worker, tmp_path):
    np.savez(tmp_path / "plain.npz", x=np.arange(9))
    np.savez_compressed(tmp_path / "objects.npz", x=np.array([{}, None]))
    assert worker.hits_in_repeat(look_in_archive, tmp_path / "plain.npz") == 0
    for name, allows in (("x", False), ("x", True), ("missing", True)):
        worker.hits_in_repeat(look_in_archive, tmp_path / "objects.npz", False, name, allows)
    assert worker.cache.used == 0


READS = {
    "floats": lambda image: image.get_fdata(),
    "as stored": lambda image: np.asanyarray(image.dataobj),
    "unscaled": lambda image: image.dataobj.get_unscaled(),
    "everything": lambda image: image.dataobj[...],
    "slice": lambda image: np.array(image.dataobj[..., 0]),
}


def look_at_volume(path, read):
    return spoil(READS[read](nibabel.load(path)))


@settings(max_examples=30)
@given(
    shape=st.lists(st.integers(1, 20), min_size=3, max_size=4),
    dtype=st.sampled_from(["u1", "i2", "f4"]),
    byte_order=st.sampled_from("<>"),
    is_scaled=st.booleans(),
    read=st.sampled_from(list(READS)),
    damage=DAMAGE,
)
def test_a_hit_is_what_nibabel_gives(
    worker, tmp_path, shape, dtype, byte_order, is_scaled, read, damage
):
    path = tmp_path / "volume.nii.gz"
    header = nibabel.Nifti1Header(endianness=byte_order)
    header.set_data_dtype(dtype)
    volume = values(shape, dtype) / 7 if is_scaled else values(shape, dtype)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4), header), path)
    path.write_bytes(damaged(path.read_bytes(), damage))
    assert worker.hits_in_repeat(look_at_volume, path, read) == (read != "slice") or damage


def load_with_monai(path):
    from monai.transforms import LoadImage

    volume = LoadImage()(path)
    return spoil(volume.numpy()), volume.affine.tolist()


@pytest.mark.examples
def test_monai_gets_hits(worker, tmp_path):
    pytest.importorskip("monai")
    path = tmp_path / "volume.nii.gz"
    nibabel.save(nibabel.Nifti1Image(values((9, 8, 7), "i2"), np.eye(4)), path)
    assert worker.hits_in_repeat(load_with_monai, path) == 1
