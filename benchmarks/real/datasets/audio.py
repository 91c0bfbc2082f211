"""Speech in FLAC files."""

import random
from pathlib import Path

import soundfile
import torch
from torch.utils.data import Dataset

from benchmarks.real.datasets import DatasetAndArguments


class Spectrograms(Dataset):
    """The log spectrogram of a few random seconds of each recording."""

    def __init__(self, folder: Path, seconds: int) -> None:
        self.paths = sorted(map(str, folder.glob("*.flac")))
        self.seconds = seconds
        self.window = torch.hann_window(512)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        samples, rate = soundfile.read(self.paths[index], dtype="float32")
        length = self.seconds * rate
        start = random.randint(0, len(samples) - length)
        waveform = torch.from_numpy(samples[start : start + length])
        spectrum = torch.stft(waveform, 512, 160, window=self.window, return_complex=True)
        return torch.log(spectrum.abs() ** 2 + 1e-6), index % 10


def spectrograms(folder: Path) -> DatasetAndArguments:
    return Spectrograms(folder, 4), {"batch_size": 32, "shuffle": True}
