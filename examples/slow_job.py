"""A script that knows nothing of loadtune. Try: loadtune run examples/slow_job.py"""

import time
import warnings

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Remote(torch.utils.data.Dataset):
    """A sleep stands in for a network's delay."""

    def __len__(self):
        return 1280

    def __getitem__(self, index):
        time.sleep(0.003)
        return torch.randn(64), index % 10


def main():
    warnings.filterwarnings("ignore", "This DataLoader will create")
    train = DataLoader(Remote(), batch_size=32, shuffle=True)
    val = DataLoader(TensorDataset(torch.randn(320, 64)), batch_size=32, num_workers=12)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        for inputs, labels in train:
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            scores = torch.cat([model(inputs) for (inputs,) in val])
    print(f"Trained, and scored {len(scores)} samples.")


if __name__ == "__main__":
    main()
