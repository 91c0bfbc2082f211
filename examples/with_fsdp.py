"""Run with: torchrun --standalone --nproc-per-node 2 examples/with_fsdp.py

A sharded model cannot be probed, so each rank tunes live, within its share of the node."""

import os
import time

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

import loadtune


class Decoded(torch.utils.data.Dataset):
    def __len__(self):
        return 1024

    def __getitem__(self, index):
        until = time.thread_time() + 0.002  # Stands in for decoding.
        while time.thread_time() < until:
            pass
        return torch.full((8,), index / 1024), index


def main():
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    mesh = distributed.device_mesh.init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    model = fully_shard(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)), mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    dataset = Decoded()
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = loadtune.DataLoader(dataset, batch_size=16, sampler=sampler, device=device)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        seen = []
        for inputs, indices in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), indices % 2).backward()
            optimizer.step()
            seen += indices.tolist()
        assert seen == list(sampler)

    report = loader.result.to_dict()
    cores, ranks = report["machine"]["cores"], report["machine"]["local_ranks"]
    assert ranks == int(os.environ["LOCAL_WORLD_SIZE"])
    assert all(choice["config"]["num_workers"] <= cores + 1 for choice in report["choices"])
    if distributed.get_rank() == 0:
        print(f"Trained live on every rank, each with {cores:g} of the cores.")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
