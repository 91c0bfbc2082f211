"""The device stage, on a stand-in GPU; then, where there is one, on hardware."""

import threading
import time
from dataclasses import replace

import pytest
import torch

import loadtune
from loadtune import Config
from loadtune.pipeline.device import CopyStream, ToDevice, to_device
from loadtune.pipeline.stage import FetchedBatch, Stage
from loadtune.system.accelerator import devices
from tests.samples import Numbers, Stream

CUDA = torch.device("cuda")
SECOND_GPU = torch.device("cuda:1")
PREFETCHED = Config(pin_memory=True, device_prefetch=True)


class Sealed:
    """A batch whose tensor no walk can find."""

    __slots__ = ("get",)

    def __init__(self, tensor):
        self.get = lambda: tensor

    def to(self, device):
        return Sealed(self.get().to(device, non_blocking=True))


class AlwaysReady(Stage):
    def __init__(self, batches):
        self.batches = enumerate(batches)

    def __next__(self):
        return FetchedBatch(*next(self.batches), cost=None, config=Config(device_prefetch=True))

    def is_ready(self):
        return True

    def is_stale(self):
        return False


def on_device(batches):
    return (fetched.batch for fetched in ToDevice(AlwaysReady(batches), CopyStream(CUDA)))


def test_a_copy_overlaps_the_step_but_never_one_that_could_read_its_memory(timeline):
    batches = (Sealed(torch.tensor(number).pin_memory()) for number in range(6))
    seen = []
    step_ends = []
    for batch in on_device(batches):
        seen.append(batch.get().item())
        assert timeline.main.free_at >= timeline.copies[len(seen) - 1][1], "it has arrived"
        timeline.step(0.001, 0.05)
        step_ends.append(timeline.main.free_at)
    assert seen == list(range(6))
    for number, (stream, copied) in list(enumerate(timeline.copies))[2:]:
        assert stream is not timeline.main
        assert step_ends[number - 2] < copied < step_ends[number - 1]


def test_trouble_with_the_next_batch_waits_for_its_turn(timeline):
    class NoRoomForTwo:
        def to(self, device):
            if timeline.current is not timeline.main:
                raise torch.OutOfMemoryError
            return "moved"

    def batches():
        yield from (NoRoomForTwo(), NoRoomForTwo())
        raise KeyError("third")

    arriving = on_device(batches())
    assert [next(arriving), next(arriving)] == ["moved", "moved"]
    with pytest.raises(KeyError):
        next(arriving)


def arrivals(loader):
    for batch in loader:
        time.sleep(0.02)
        yield batch


@pytest.mark.fork
@pytest.mark.parametrize(
    ("dataset", "readers"),
    [
        (Numbers(16), {"num_workers": 2}),
        (Numbers(16), {"threads": 2}),
        (Stream(16, shards=2), {"num_workers": 2}),
    ],
    ids=["workers", "threads", "iterable"],
)
def test_a_loader_copies_ahead_on_one_stream_for_life(fake_gpu, dataset, readers):
    loader = loadtune.DataLoader(dataset, 2, config=replace(PREFETCHED, **readers), device="cuda")
    for _ in range(2):
        assert sorted(torch.cat(list(arrivals(loader))).tolist()) == list(range(16))
    assert len(fake_gpu.streams) == 2
    assert {stream for stream, _ in fake_gpu.copies} == set(fake_gpu.streams)


@pytest.mark.fork
@pytest.mark.parametrize("readers", [{}, {"num_workers": 1}, {"threads": 2}])
def test_a_ready_batch_is_never_held_back_for_the_next(any_gpu, readers, tmp_path):
    class WaitsForTheLoop(Numbers):
        def read(self, index):
            deadline = time.monotonic() + 20
            while index and not (tmp_path / str(index - 1)).exists():
                assert time.monotonic() < deadline, "the loop never got the batch before"
                threading.Event().wait(0.005)
            return index

    config = replace(PREFETCHED, **readers)
    for batch in loadtune.DataLoader(WaitsForTheLoop(4), config=config, device="cuda"):
        (tmp_path / str(batch.item())).touch()
    assert len(list(tmp_path.iterdir())) == 4


def test_doubles_become_floats_on_mps_only():
    class Tracked(torch.Tensor):
        def to(self, target, **_):
            if isinstance(target, torch.dtype):
                return super().to(target)
            if target.type == "mps" and self.dtype == torch.float64:
                raise TypeError("the MPS framework doesn't support float64")
            return self

    batch = [torch.tensor([0.5], dtype=kind).as_subclass(Tracked) for kind in (float, int)]
    for device, kind in (("mps", torch.float32), ("cuda", torch.float64)):
        moved = to_device(batch, torch.device(device))
        assert [part.dtype for part in moved] == [kind, torch.int64]


def test_on_mps_python_floats_arrive():
    # Some machines report it, and cannot allocate on it.
    if devices.installed_gpu() != "mps" or devices.usable_device().type != "mps":
        pytest.skip("needs MPS")
    (batch,) = loadtune.DataLoader([0.5, 1.5], 2, device="mps")
    assert batch.tolist() == [0.5, 1.5]


@pytest.mark.gpu
@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("readers", [{}, {"num_workers": 2}, {"threads": 2}])
def test_on_hardware_prefetched_batches_are_not_overwritten(readers, sealed):
    dataset = [torch.full((2**18,), float(index)) for index in range(64)]
    loader = loadtune.DataLoader(dataset, config=replace(PREFETCHED, **readers), device="cuda")
    if sealed:
        pinned = (Sealed(sample.pin_memory()) for sample in dataset)
        loader = (batch.get() for batch in on_device(pinned))
    busy = torch.rand(4096, 4096, device="cuda")
    sums = []
    for batch in loader:
        busy @ busy
        sums.append(batch.mean())
    assert torch.stack(sums).tolist() == list(range(64))
