"""Where data is on a GPU, and where it only could be reached."""

import pytest
import torch

from tests.helpers import hazards, screen
from tests.samples import Numbers


class Tokenizer(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.table = torch.nn.Parameter(torch.ones(64, 2, device=device))

    def collate(self, samples):
        return torch.tensor(samples, dtype=self.table.dtype) % len(self.table)

    def embed(self, samples):
        return self.table[samples].sum().is_floating_point()


DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.fork
@pytest.mark.parametrize("device", DEVICES)
def test_a_gpu_tensor_within_reach_rules_nothing_out(device):
    dataset = Numbers(8)
    dataset.model = Tokenizer(device)
    verdict = screen(dataset, collate_fn=dataset.model.collate)
    assert verdict.hazards == [] and verdict.costs.startup_seconds


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("context", [None, "spawn"])
def test_using_one_does_even_if_the_batch_is_on_the_cpu(device, context):
    model = Tokenizer(device)
    dataset = Numbers()
    assert hazards(screen(Numbers(), context, collate_fn=model.embed)) == {"device-data"}
    dataset.read = model.embed
    assert hazards(screen(dataset, context)) == {"device-data"}
    rows = torch.utils.data.TensorDataset(model.table.detach())
    assert hazards(screen(rows, context)) == {"device-data"}


def test_a_collate_fn_that_starts_cuda_is_found():
    def collate(samples):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    assert hazards(screen(Numbers(), collate_fn=collate)) == {"device-data"}
