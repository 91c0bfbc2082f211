"""The benchmark's datasets give the same bits with the levers in workers on and off."""

import sys

import pytest
import torch

import loadtune
from benchmarks.real import catalog
from loadtune import Config, kernels
from loadtune.cache.samples.codec import strict_digest

pytestmark = [
    pytest.mark.examples,
    pytest.mark.fork,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"),
]
FASTER = Config(num_workers=2, reuse_buffers=True, decode_cache=2**30, fast_kernels=True)


def digests(name, folder, config):
    dataset, arguments = catalog.build(name, folder, 4)
    if name == "monai":
        dataset.transform.set_random_state(0)
        del arguments["worker_init_fn"]
    kernels.prepare()
    torch.manual_seed(0)
    loader = loadtune.DataLoader(dataset, config=config, **arguments | {"batch_size": 2})
    return [strict_digest(batch) for _ in range(2) for batch in loader]


# WebDataset shuffles from the clock, and so does not repeat under torch's loader either.
@pytest.mark.parametrize("name", [name for name in catalog.KINDS if name != "webdataset"])
def test_two_epochs_have_the_same_bits(name, tmp_path):
    plain = digests(name, tmp_path, Config(num_workers=2))
    assert len(plain) == 4 and digests(name, tmp_path, FASTER) == plain
