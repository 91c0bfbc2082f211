"""Arrays and tables: compressed NumPy files, a data frame and CT volumes."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from benchmarks.real.datasets import DatasetAndArguments


class CompressedTiles(Dataset):
    """A satellite tile's bands and its mask, from one `.npz` file."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*.npz"))
        self.mean = np.array([1100, 950, 850, 1000], np.float32).reshape(4, 1, 1)
        self.std = np.array([600, 550, 560, 580], np.float32).reshape(4, 1, 1)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        with np.load(self.paths[index]) as arrays:
            bands = arrays["bands"].astype(np.float32)
            mask = arrays["mask"]
        bands = (bands - self.mean) / self.std
        return torch.from_numpy(bands), torch.from_numpy(mask).long()


def compressed_tiles(folder: Path) -> DatasetAndArguments:
    return CompressedTiles(folder), {"batch_size": 16, "shuffle": True}


class Rows(Dataset):
    """A data frame, read a row at a time."""

    def __init__(self, frame: Any) -> None:
        self.frame = frame
        self.features = [name for name in frame.columns if name.startswith("feature")]

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        row = self.frame.iloc[index]
        features = torch.tensor(row[self.features].to_numpy(dtype=np.float32))
        return features, torch.tensor(row["target"], dtype=torch.float32)


def table_rows(folder: Path) -> DatasetAndArguments:
    import pandas

    return Rows(pandas.read_csv(folder / "train.csv")), {"batch_size": 128, "shuffle": True}


def monai_volumes(folder: Path) -> DatasetAndArguments:
    from monai import data, transforms

    keys = ["image", "label"]
    transform = transforms.Compose(
        [
            transforms.LoadImaged(keys),
            transforms.EnsureChannelFirstd(keys),
            transforms.ScaleIntensityRanged("image", -57, 164, 0.0, 1.0, clip=True),
            transforms.Orientationd(keys, axcodes="RAS", labels=None),
            transforms.Spacingd(keys, (1.5, 1.5, 2.0), mode=("bilinear", "nearest")),
            transforms.RandCropByPosNegLabeld(keys, "label", (64, 64, 64), num_samples=2),
            transforms.RandFlipd(keys, prob=0.5, spatial_axis=0),
            transforms.RandShiftIntensityd("image", offsets=0.1, prob=0.5),
        ]
    )
    files = [
        {"image": str(path), "label": str(folder / "labels" / path.name)}
        for path in sorted((folder / "images").iterdir())
    ]
    # MONAI's own subclass of torch's loader fills in these two functions.
    functions = {"collate_fn": data.list_data_collate, "worker_init_fn": data.utils.worker_init_fn}
    return data.Dataset(files, transform), {"batch_size": 2, "shuffle": True, **functions}
