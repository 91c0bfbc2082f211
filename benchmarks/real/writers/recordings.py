"""Writes sound and video."""

from pathlib import Path

import numpy as np
from numpy.random import Generator

from benchmarks.real.writers import for_each_sample
from benchmarks.real.writers.pictures import photograph

_RATE = 16_000
_FRAMES = 48
_WIDTH, _HEIGHT = 320, 240


def flac_files(folder: Path, count: int) -> None:
    """Voiced syllables over noise, which FLAC shrinks to a little over half, as it does speech."""
    import soundfile

    def write(number: int, random: Generator) -> None:
        time = np.arange(int(random.uniform(10, 16) * _RATE), dtype=np.float32) / _RATE
        phase = 2 * np.pi * random.uniform(90, 240) * time + 20 * np.sin(3 * time)
        voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6))
        loudness = np.sin(random.uniform(8, 14) * time) ** 2
        noise = random.standard_normal(len(time), np.float32)
        samples = 0.1 * loudness * voice + (0.001 + 0.004 * loudness) * noise
        soundfile.write(folder / f"{number:06}.flac", samples, _RATE, "PCM_16")

    for_each_sample(write, count)


def videos(folder: Path, count: int) -> None:
    """H.264 at UCF101's size: a camera pans over a photograph."""
    import av

    def write(number: int, random: Generator) -> None:
        scene = np.asarray(photograph(random, (_WIDTH + 2 * _FRAMES, _HEIGHT + _FRAMES)))
        with av.open(folder / f"{number:06}.mp4", "w") as container:
            stream = container.add_stream("libx264", 25, {"preset": "veryfast", "crf": "18"})
            stream.width = _WIDTH
            stream.height = _HEIGHT
            for step in range(_FRAMES):
                view = scene[step : step + _HEIGHT, 2 * step : 2 * step + _WIDTH]
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(view), "rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())

    for_each_sample(write, count)
