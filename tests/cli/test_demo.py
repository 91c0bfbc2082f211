"""The demo's pictures, with scikit-image and without it."""

import sys

import pytest

from benchmarks import workloads
from loadtune import LoadtuneError
from loadtune.cli.demo import drawings, photographs
from loadtune.cli.demo.crops import write_crops
from loadtune.cli.images import ImageFiles


@pytest.mark.parametrize("pictures", [photographs.load, drawings.draw])
def test_the_crops_differ_and_make_five_classes(pictures, tmp_path):
    write_crops(pictures(), tmp_path, 10, (80, 60))
    dataset = ImageFiles(str(tmp_path), lambda image: image)
    assert len(dataset.classes) == 5
    assert {image.size for image, _ in dataset} == {(80, 60)}
    assert len({image.tobytes() for image, _ in dataset}) == 10


def test_the_drawings_are_the_same_each_time():
    assert drawings.draw() == drawings.draw()


def test_a_scikit_image_without_its_data_counts_as_missing(monkeypatch, tmp_path):
    assert photographs.are_installed()
    (tmp_path / "skimage").mkdir()
    (tmp_path / "skimage" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "skimage", raising=False)
    assert not photographs.are_installed()


def test_the_benchmarks_do_not_fall_back_to_drawings(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "skimage", None)
    with pytest.raises(LoadtuneError, match="pip install scikit-image"):
        workloads.photographs(tmp_path, 5)
