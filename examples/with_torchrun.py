"""Run with: torchrun --standalone --nproc-per-node 2 examples/with_torchrun.py"""

import time

import torch
from torch import distributed, nn

import loadtune


class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        time.sleep(0.004)  # Stands in for network storage.
        return torch.full((8,), index / 256), index


def step(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1] % 2)


def main():
    distributed.init_process_group("gloo")
    dataset = Remote()
    sampler = torch.utils.data.DistributedSampler(dataset)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    # Every rank calls, and every rank gets the same result.
    result = loadtune.autotune(
        dataset, batch_size=8, sampler=sampler, model=model, step=step, optimizer=optimizer
    )
    if distributed.get_rank() == 0:
        print(result)

    # First with that result, then tuning live. Either way a rank gets exactly its share.
    for config in (result, None):
        loader = loadtune.DataLoader(dataset, batch_size=8, sampler=sampler, config=config)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            seen = []
            for batch in loader:
                optimizer.zero_grad()
                step(model, batch).backward()
                optimizer.step()
                seen += batch[1].tolist()
            assert seen == list(sampler)
    if distributed.get_rank() == 0:
        print("Trained on every rank.")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
