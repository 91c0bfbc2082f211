"""Short videos that PyAV decodes."""

import random
from pathlib import Path

import av
import numpy as np
import torch
from torch.utils.data import Dataset

from benchmarks.real.datasets import DatasetAndArguments


class Clips(Dataset):
    """Every other frame from a random start, all with the same random crop."""

    def __init__(self, folder: Path, frames: int, size: int) -> None:
        self.paths = sorted(map(str, folder.glob("*.mp4")))
        self.frames = frames
        self.size = size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        frames = []
        with av.open(self.paths[index]) as container:
            start = random.randint(0, container.streams.video[0].frames - 2 * self.frames)
            wanted = range(start, start + 2 * self.frames, 2)
            for number, frame in enumerate(container.decode(video=0)):
                if number in wanted:
                    frames.append(frame.to_ndarray(format="rgb24"))
                if len(frames) == self.frames:
                    break
        clip = torch.from_numpy(np.stack(frames))
        top = random.randint(0, clip.shape[1] - self.size)
        left = random.randint(0, clip.shape[2] - self.size)
        clip = clip[:, top : top + self.size, left : left + self.size]
        return clip.permute(3, 0, 1, 2).float() / 255, index % 10


def clips(folder: Path) -> DatasetAndArguments:
    return Clips(folder, 8, 112), {"batch_size": 8, "shuffle": True}
