"""Every dataset of the benchmark, and `build`, which makes one by its name."""

import contextlib
import importlib.util
import io
import os
import tempfile
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from benchmarks.real.datasets import DatasetAndArguments


class Kind(NamedTuple):
    """One dataset. Its functions are given by name, so that listing it imports no library."""

    builder: str
    writer: str
    # Ten epochs of so many samples take torch's best loader a little over 20 s on 2 cores.
    count: int
    # What it imports, beyond loadtune's own dependencies.
    libraries: tuple[str, ...] = ()
    is_stream: bool = False


_PHOTOGRAPHS = "images:class_folders"
_PAIRS = "images:images_and_masks"

KINDS = {
    "image-folder": Kind("pillow:image_folder", _PHOTOGRAPHS, 1088),
    "timm": Kind("pillow:timm_images", _PHOTOGRAPHS, 832, ("timm",)),
    "hf-images": Kind("hugging_face:image_column", "images:arrow_table", 960, ("datasets",)),
    "albumentations": Kind(
        "opencv:albumentations_images", _PHOTOGRAPHS, 640, ("cv2", "albumentations", "pandas")
    ),
    "masks": Kind("opencv:albumentations_masks", _PAIRS, 832, ("cv2", "albumentations")),
    "coco": Kind("pillow:coco_detection", "images:coco", 112, ("pycocotools",)),
    "inline-pairs": Kind("pillow:inline_pairs", _PAIRS, 640),
    "two-crops": Kind("pillow:two_crops", _PHOTOGRAPHS, 224),
    "mosaic": Kind("opencv:mosaics", _PHOTOGRAPHS, 288, ("cv2",)),
    "monai": Kind("arrays:monai_volumes", "arrays:nifti_volumes", 20, ("monai", "nibabel")),
    "flac": Kind("audio:spectrograms", "recordings:flac_files", 896, ("soundfile",)),
    "video": Kind("video:clips", "recordings:videos", 352, ("av",)),
    "npz": Kind("arrays:compressed_tiles", "arrays:compressed_tiles", 832),
    "tokenizer": Kind(
        "hugging_face:tokenized_texts",
        "texts:texts_and_tokenizer",
        4608,
        ("transformers", "tokenizers"),
    ),
    "pandas": Kind("arrays:table_rows", "arrays:table", 7168, ("pandas",)),
    "webdataset": Kind(
        "pillow:web_dataset", "images:tar_shards", 960, ("webdataset",), is_stream=True
    ),
    "cifar": Kind("pillow:small_images", "images:small_images", 14080),
    "png-patches": Kind("pillow:png_patches", "images:large_pngs", 56),
    "hf-processor": Kind("hugging_face:image_processor", _PHOTOGRAPHS, 1088, ("transformers",)),
}


def missing_libraries(name: str) -> list[str]:
    return [each for each in KINDS[name].libraries if importlib.util.find_spec(each) is None]


def write_data(name: str, folder: Path, count: int) -> Path:
    """Writes a dataset's files under `folder`, unless they are there, and says where they are."""
    writer = KINDS[name].writer
    path = folder / f"{writer.partition(':')[2]}-{count}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # A write that is interrupted must not pass for a whole one in the next run.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            unfinished = Path(scratch, "data")
            unfinished.mkdir()
            resolve_name(f"benchmarks.real.writers.{writer}")(unfinished, count)
            unfinished.rename(path)
    return path


def build(name: str, folder: Path, count: int) -> DatasetAndArguments:
    """A dataset of `count` samples with its files under `folder`, and its loader's arguments."""
    # Importing albumentations would ask the network for a newer version.
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    path = write_data(name, folder, count)
    # pycocotools prints its progress.
    with contextlib.redirect_stdout(io.StringIO()):
        return resolve_name(f"benchmarks.real.datasets.{KINDS[name].builder}")(path)
