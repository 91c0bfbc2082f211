import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import tv_tensors

import loadtune
from loadtune import Config
from loadtune.pipeline.channels import buffer_channel
from loadtune.pipeline.channels.buffer_channel import LEAST_BYTES

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")

REUSING = Config(num_workers=2, reuse_buffers=True)
LARGE = LEAST_BYTES


class Filled(torch.utils.data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        return torch.full((LARGE,), float(index))


def reusing(dataset=None, config=REUSING, **arguments):
    return loadtune.DataLoader(dataset or Filled(), config=config, **arguments)


def make_part(kind, size, index):
    values = torch.arange(size * 6).reshape(size, 2, 3) + index
    match kind:
        case "tensor":
            return values.float()
        case "permuted":
            return values.to(torch.bfloat16).permute(2, 0, 1)
        case "aliases":
            return values, values[1:]
        case "bool":
            return values % 3 == 0
        case "subclass":
            return tv_tensors.Image(values.to(torch.uint8))
        case "sparse":
            return (values % 2).to_sparse()
        case "array":
            return values.numpy().astype("f2")
        case "fortran":
            return np.asfortranarray(values.numpy())
        case "strided array":
            return values.numpy()[::2, ::-1]
        case "read-only":
            return np.frombuffer(values.numpy().tobytes(), "u1")
        case "swapped":
            return values.numpy().astype(">i4")
        case "objects":
            return np.array([str(index)] * size, object)
        case "empty":
            return values[:0].clone()


KINDS = ["tensor", "permuted", "aliases", "bool", "subclass", "sparse", "array", "fortran"]
KINDS += ["strided array", "read-only", "swapped", "objects", "empty"]


class Parts(torch.utils.data.Dataset):
    def __init__(self, parts):
        self.parts = parts

    def __len__(self):
        return 14

    def __getitem__(self, index):
        return [make_part(kind, size + 700 * (index % 3), index) for kind, size in self.parts]


def described(part):
    if isinstance(part, list | tuple):
        return type(part), [described(each) for each in part]
    if isinstance(part, np.ndarray):
        content = part.tolist() if part.dtype.hasobject else part.tobytes()
        return part.dtype, part.shape, part.strides, part.flags.writeable, content
    strides = None if part.is_sparse else (part.stride(), part.storage_offset())
    return type(part), part.dtype, part.shape, strides, part.to_dense().double().numpy().tobytes()


def assert_as_torch(dataset, **arguments):
    theirs = torch.utils.data.DataLoader(dataset, num_workers=2, collate_fn=list)
    ours = reusing(dataset, collate_fn=list, **arguments)
    assert list(map(described, ours)) == list(map(described, theirs))


@pytest.mark.fork
@pytest.mark.slow
@settings(max_examples=8)
@given(st.lists(st.tuples(st.sampled_from(KINDS), st.integers(2, 9000)), min_size=1, max_size=5))
def test_any_batch_arrives_as_from_torchs_workers(parts):
    assert_as_torch(Parts(parts))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_every_kind_of_part_arrives_as_from_torchs_workers(method):
    parts = [(kind, size) for kind in KINDS for size in (2, 6000)]
    assert_as_torch(Parts(parts), multiprocessing_context=method)


def test_views_of_one_tensor_still_share_it():
    ((whole, rest),) = next(iter(reusing(Parts([("aliases", 6000)]), batch_size=None)))
    whole[1] = -1
    assert (rest[0] == -1).all()


def as_array(samples):
    return np.stack(samples)


def mapped_buffers():
    return Path("/proc/self/maps").read_text().count("loadtune-batch")


@pytest.mark.parametrize("collate_fn", [None, torch.stack, as_array])
def test_a_loop_that_lets_go_gets_the_same_few_buffers(collate_fn):
    before = mapped_buffers()
    counts = []
    for index, batch in enumerate(reusing(collate_fn=collate_fn)):
        assert (batch == index).all()
        if index % 10 == 9:
            counts.append(mapped_buffers() - before)
    del batch
    assert min(counts) >= 1 and max(counts) <= 10
    assert mapped_buffers() == before


@pytest.mark.parametrize(
    "keep",
    [
        lambda batch: batch,
        lambda batch: batch[0, 5:9],
        lambda batch: batch.numpy()[0][::7],
        lambda batch: torch.from_dlpack(batch).detach(),
        lambda batch: memoryview(batch.numpy()[0]),
    ],
)
def test_whatever_the_loop_keeps_is_never_overwritten(keep):
    descriptors = psutil.Process().num_fds()
    kept = [keep(batch) for batch in reusing()]
    assert [set(np.asarray(each).flat) for each in kept] == [{index} for index in range(60)]
    assert psutil.Process().num_fds() < descriptors + 10


def test_a_kept_view_of_an_array_is_never_overwritten():
    kept = [batch[0][::7][1:] for batch in reusing(collate_fn=as_array)]
    assert [set(each) for each in kept] == [{index} for index in range(60)]


@pytest.mark.fork
def test_a_batch_that_only_a_forked_child_holds_is_never_overwritten():
    context = multiprocessing.get_context("fork")
    is_over = context.Event()

    def check(batch):
        is_over.wait()
        os._exit(int(batch.numpy().any()))

    batches = iter(reusing())
    child = context.Process(target=check, args=(next(batches),))
    child.start()
    assert sum(1 for _ in batches) == 59
    is_over.set()
    child.join()
    assert child.exitcode == 0


class WithFirst:
    """Keeps what it has collated, as a mixup across batches does."""

    def __call__(self, samples):
        batch = torch.utils.data.default_collate(samples)
        self.first = getattr(self, "first", batch)
        return batch, self.first


def test_what_a_collate_fn_keeps_is_never_overwritten():
    for index, (batch, first) in enumerate(reusing(collate_fn=WithFirst())):
        assert (batch == index).all() and (first == index % 2).all()


def test_past_the_limit_on_mappings_the_loop_gets_copies(monkeypatch):
    monkeypatch.setattr(buffer_channel, "_MOST_LEASES", 5)
    before = mapped_buffers()
    kept = list(reusing())
    assert [set(batch.unique().tolist()) for batch in kept] == [{index} for index in range(60)]
    assert mapped_buffers() - before == 5


@pytest.mark.fork
def test_arrays_arrive_where_no_descriptor_can_be_passed(monkeypatch):
    def refuse(descriptor):
        raise OSError("AF_UNIX path too long")

    monkeypatch.setattr("loadtune.pipeline.channels.buffers.DupFd", refuse)
    assert [batch[0, 0] for batch in reusing(collate_fn=as_array)] == list(range(60))


def test_no_batch_lies_in_dev_shm():
    for _ in reusing():
        assert "/dev/shm/torch_" not in Path("/proc/self/maps").read_text()
        break


@pytest.mark.fork
def test_idle_workers_free_their_buffers_but_not_the_loops(monkeypatch):
    def resident():
        maps = psutil.Process().memory_maps(grouped=False)
        return sum(each.rss for each in maps if "loadtune-batch" in each.path)

    monkeypatch.setattr(buffer_channel, "_IDLE_SECONDS", 0.02)
    before = resident()
    loader = reusing(config=Config(num_workers=2, reuse_buffers=True, persistent_workers=True))
    for batch in loader:
        batch.sum()
    deadline = time.monotonic() + 60
    while resident() - before > 1.5 * batch.nbytes:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert (batch == 59).all()
    assert all((batch == index).all() for index, batch in enumerate(loader))
