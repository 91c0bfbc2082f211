"""The gains of the kernels and the decode cache, which the cost model starts from."""

import io
import itertools
import random
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from loadtune import Config, worker_gains
from loadtune.cache.decode import decoding
from loadtune.kernels.gate import FIRST_COMPARED
from loadtune.pipeline.source import Source
from loadtune.result import record_of
from tests.helpers import flat, sleep_step
from tests.levers.test_in_workers import encoded
from tests.probe.helpers import tune_trying


class OneKernelCall(torch.utils.data.Dataset):
    """Advances a clock as a sample would that calls one kernel."""

    def __init__(self):
        self.now = 0.0
        self.costs = itertools.repeat(0.04)

    def prepare(self, names):
        self.costs = itertools.chain([0.05] * FIRST_COMPARED, itertools.repeat(0.01))

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.now += next(self.costs)
        return index


def test_a_kernel_is_timed_after_its_compared_calls_however_few_a_pass_makes(monkeypatch):
    dataset = OneKernelCall()
    kernels = SimpleNamespace(install=list, called=lambda: {"resize"}, prepare=dataset.prepare)
    monkeypatch.setattr(worker_gains, "kernels", kernels)
    monkeypatch.setattr(worker_gains, "thread_time", lambda: dataset.now)
    monkeypatch.setattr(worker_gains.DecodeCache, "private", lambda size: None)
    source = Source.of(torch.utils.data.DataLoader(dataset, 4))
    with torch.random.fork_rng():
        gains = worker_gains.gains_trial(lambda task: task(source), range(8), 0.04, seconds=1.0)
    assert (gains.plain, gains.kernels_save) == pytest.approx((0.04, 0.03))


class ShuffledPhotos(torch.utils.data.IterableDataset):
    """Begins with other pictures each time, and is too long for a trial to finish."""

    def __init__(self):
        self.content = encoded(0)

    def __len__(self):
        return 20_000

    def __iter__(self):
        for _ in range(len(self)):
            # Bytes after a JPEG's end make it another file with the same picture.
            file = io.BytesIO(self.content + random.SystemRandom().randbytes(8))
            yield Image.open(file).convert("RGB").getpixel((0, 0))[0]


@pytest.mark.fork
@pytest.mark.skipif(
    sys.platform != "linux" or not decoding.default_size(), reason="needs Linux and a local disk"
)
def test_the_warm_epochs_of_a_long_stream_are_predicted_and_labelled_so():
    cached = Config(num_workers=1, persistent_workers=True, decode_cache="8GB")
    loader = torch.utils.data.DataLoader(
        ShuffledPhotos(), 16, num_workers=1, persistent_workers=True
    )
    result = tune_trying(loader, cached, train_step=sleep_step(0.001), epochs=20)
    (trial,) = (each for each in record_of(result).trials if each.config == cached)
    assert trial.later_epoch_seconds < 0.7 * trial.first_epoch_seconds
    assert result.config.decode_cache and "is predicted to be" in flat(result).partition("Why:")[0]
