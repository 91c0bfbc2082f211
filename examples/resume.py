"""Saves a loader in mid-epoch, and carries on at another worker count."""

import tempfile
from pathlib import Path

import torch

import loadtune


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return index + torch.randn(4)  # Stands in for augmentation.


def main():
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, batches = Path(folder) / "checkpoint.pt", []
        loader = loadtune.DataLoader(Noisy(), batch_size=8, shuffle=True, num_workers=2)
        for batch in loader:
            batches.append(batch)
            if len(batches) == 10:
                torch.save({"loader": loader.state_dict()}, checkpoint)

        loader = loadtune.DataLoader(Noisy(), batch_size=8, shuffle=True)
        loader.load_state_dict(torch.load(checkpoint)["loader"])
        rest = list(loader)
    assert torch.equal(torch.cat(rest), torch.cat(batches[10:]))
    print(f"The same batches: the {len(rest)} that were still to come.")


if __name__ == "__main__":
    main()
