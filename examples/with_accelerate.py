"""Accelerate, on one process or several: `accelerate launch examples/with_accelerate.py`."""

import itertools
import time

import accelerate
import torch
from torch import nn

import loadtune


class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 512

    def __getitem__(self, index):
        time.sleep(0.004)  # Stands in for network storage.
        return torch.full((8,), index / 512), index


def step(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1] % 2)


def main():
    accelerator = accelerate.Accelerator(cpu=not torch.cuda.is_available())
    model = nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(Remote(), batch_size=8, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    # Accelerate goes on sharding and moving the batches, and loadtune does the reading.
    result = loadtune.autotune(loader, model=model, step=step, try_compile=False)
    accelerator.print(result)
    result.apply(loader)

    seen = []
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(step(model, batch))
        optimizer.step()
        seen.append(batch[1])
        if len(seen) == 5:
            checkpoint = loader.state_dict()
    assert sorted(accelerator.gather(torch.cat(seen)).tolist()) == list(range(512))

    loader.load_state_dict(checkpoint)
    for batch, expected in itertools.zip_longest(loader, seen[5:]):
        assert torch.equal(batch[1], expected)
    accelerator.print("Trained and resumed with Accelerate.")
    accelerator.end_training()


if __name__ == "__main__":
    main()
