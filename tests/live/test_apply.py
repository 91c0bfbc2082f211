"""`Result.apply` with levers that need a device."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

import loadtune
from loadtune import Config
from loadtune.records.record import Pick
from loadtune.result import record_of
from tests.conftest import FIXTURE
from tests.samples import Numbers

CUDA, SECOND_GPU = torch.device("cuda"), torch.device("cuda:1")
PREFETCHED = Config(pin_memory=True, device_prefetch=True)


@pytest.mark.filterwarnings("ignore:loadtune. this result comes from another machine")
def test_apply_delivers_what_was_measured_and_drops_nothing_in_silence(fake_gpu):
    best, plain = replace(PREFETCHED, threads=2), Config(threads=3)
    record = replace(
        record_of(loadtune.Result.load(FIXTURE)),
        best=Pick(config=best, speedup=2.0),
        without_device=Pick(config=plain, speedup=1.5),
    )
    result, loader = loadtune.Result(record), torch.utils.data.DataLoader(Numbers(64), 32)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "loadtune: device prefetch")
        twin = result.apply(loader, device="cuda")
        assert result.apply(twin).device == CUDA
    assert twin._loadtune.options.fixed == best and len(list(twin)) == len(fake_gpu.copies) == 2
    with pytest.warns(UserWarning, match=r"runs 3 threads, 1\.50 times as fast.*device="):
        twin = result.apply(loader)
    assert twin._loadtune.options.fixed == plain and len(list(twin)) == len(fake_gpu.copies) == 2
    with pytest.warns(UserWarning, match="needs a CUDA device"):
        loadtune.DataLoader(Numbers(), config=best)
    with pytest.raises(loadtune.LoadtuneError, match=r"model\.to"):
        result.apply(nn.Linear(1, 1), device="cuda")
