"""HDF5. A file opened on first use is safe with workers, and tuning leaves it unopened."""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch

import loadtune

SAMPLES = 256


class Volumes(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        # Opened here, each worker gets its own handle. One opened in __init__ cannot be sent to
        # a worker on Windows or macOS.
        if self.file is None:
            self.file = h5py.File(self.path, "r")
        return torch.from_numpy(self.file["volumes"][index]).mean(), self.file["labels"][index]


def main(path):
    with h5py.File(path, "w") as file:
        volumes = np.random.default_rng(0).integers(0, 9, (SAMPLES, 32, 32, 32)).astype("f4")
        file.create_dataset("volumes", data=volumes, chunks=(1, 32, 32, 32), compression="gzip")
        file["labels"] = np.arange(SAMPLES)
    dataset = Volumes(path)

    result = loadtune.autotune(dataset, batch_size=16, shuffle=True)
    print(result)
    assert dataset.file is None

    loader = loadtune.DataLoader(dataset, batch_size=16, shuffle=True, config=result)
    assert sorted(label for _, batch in loader for label in batch.tolist()) == list(range(SAMPLES))
    print("Read every sample once.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder) / "volumes.h5")
