"""Batches on their way to a GPU. A test with `any_gpu` runs on the stand-in and on hardware."""

import contextlib
import multiprocessing
import threading
import time

import pytest
import torch
from torch.utils.data import TensorDataset

import loadtune
from loadtune import Config
from loadtune.cache.samples.transforms import lookup_table
from loadtune.pipeline.device import CopyStream, ToDevice
from simulation.fake_gpu import POOLED_STREAMS
from tests.helpers import force_move, tensors
from tests.pipeline.test_device import CUDA, PREFETCHED, SECOND_GPU, AlwaysReady, Sealed
from tests.pipelines import loader_for
from tests.samples import Numbers, Reads

# About 30 ms.
LONG_KERNEL = 50_000_000


def keep_busy():
    torch.cuda._sleep(LONG_KERNEL)


def test_the_stand_in_copies_late_as_hardware_does(any_gpu):
    for pins, arrives in ((False, 8), (True, 0)):
        ones = torch.ones(8).pin_memory() if pins else torch.ones(8)
        torch.ones(8).to("cuda").sum()
        keep_busy()
        moved = ones.to("cuda", non_blocking=True)
        ones.zero_()
        assert moved.is_cuda and moved.sum().item() == arrives


class OwnPinning:
    """As in torch's manual: it can be pinned, and the loop moves its parts."""

    def __init__(self, samples):
        self.numbers = torch.tensor(samples)

    def pin_memory(self):
        self.numbers = self.numbers.pin_memory()
        return self


def add_a_worker(loader):
    """Moves a live loader to one worker, with pinning if its tuner has that on offer."""
    pins = "pin_memory" in loader._loadtune.monitor.job.space.offered
    force_move(loader, Config(num_workers=1, pin_memory=pins))


@pytest.mark.fork
@pytest.mark.parametrize("arguments", [{}, {"device": "cuda", "collate_fn": OwnPinning}])
def test_a_loop_that_did_not_ask_for_pinning_may_write_to_a_batch_it_has_sent(
    any_gpu, no_moves, arguments
):
    loader = loadtune.DataLoader(Numbers(32), 4, **arguments)
    sums = []

    def step(batch):
        numbers = getattr(batch, "numbers", batch)
        expected = numbers.sum().item()
        torch.cuda._sleep(LONG_KERNEL // 10)
        sums.append((numbers.to("cuda", non_blocking=True), expected))
        numbers.zero_()

    for batch in loader:
        step(batch)
    add_a_worker(loader)
    for batch in loader:
        step(batch)
    assert loader.result.config.num_workers == 1
    assert all(moved.sum().item() == expected for moved, expected in sums)


@pytest.mark.fork
def test_a_live_loader_pins_what_it_moves_itself(any_gpu, no_moves):
    loader = loadtune.DataLoader(Numbers(32), 4, device="cuda")
    assert torch.cat(list(loader)).tolist() == list(range(32))
    add_a_worker(loader)
    assert torch.cat(list(loader)).tolist() == list(range(32))
    assert loader.result.config.pin_memory


@pytest.mark.fork
def test_pinning_does_not_spoil_a_graph_that_the_loop_captures(any_gpu):
    pinned = threading.Semaphore(0)
    is_capturing = multiprocessing.Event()

    def read(index):
        assert index == 0 or is_capturing.wait(60)
        return index

    def pin(batch):
        # Larger than any block that torch has kept, so that pinning allocates.
        result = real_pin(torch.zeros(2**21 << int(batch), dtype=torch.uint8))
        pinned.release()
        return result

    real_pin = torch.Tensor.pin_memory
    config = Config(num_workers=1, prefetch_factor=4, pin_memory=True)
    weights = torch.ones(4, device="cuda") * 2
    torch._C._host_emptyCache()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "pin_memory", pin)
        batches = iter(loadtune.DataLoader(Reads(read, length=6), config=config, device="cuda"))
        next(batches)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            weights * 2
            while pinned.acquire(blocking=False):
                pass
            is_capturing.set()
            assert pinned.acquire(timeout=60)
        assert len(list(batches)) == 5


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(16))


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("dataset", [Numbers(16), Rows()], ids=["map-style", "iterable"])
def test_a_collate_fn_may_refill_one_pinned_buffer(any_gpu, dataset, pin_memory):
    buffer = torch.zeros(4, dtype=torch.int64).pin_memory()
    loader = loadtune.DataLoader(
        dataset,
        4,
        collate_fn=lambda samples: buffer.copy_(torch.tensor(samples)),
        config=Config(pin_memory=pin_memory),
        device="cuda",
    )
    for _ in range(2):
        batches = [(batch, keep_busy())[0] for batch in loader]
        assert torch.cat(batches).tolist() == list(range(16))


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Sealed], ids=["tensor", "sealed"])
def test_a_script_that_gets_our_stream_from_the_pool_cannot_reuse_a_batch(any_gpu, wrap):
    size = 2**18
    batches = (wrap(torch.full((size,), float(number)).pin_memory()) for number in range(4))
    streams = [torch.cuda.Stream() for _ in range(POOLED_STREAMS)]
    means = []
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.full((size,), -1.0, device="cuda").mean()
    for fetched in ToDevice(AlwaysReady(batches), CopyStream(CUDA)):
        keep_busy()
        means.append((fetched.batch.get() if wrap is Sealed else fetched.batch).mean())
        fetched.batch = None
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.full((size,), -1.0, device="cuda")
    assert torch.stack(means).tolist() == [0, 1, 2, 3]


@pytest.mark.fork
def test_copying_ahead_to_another_gpu_opens_no_context_on_the_first(fake_gpu):
    config = Config(**vars(PREFETCHED) | {"num_workers": 1})
    for batch in loadtune.DataLoader(Numbers(8), 2, config=config, device=SECOND_GPU):
        assert batch.device == SECOND_GPU
        time.sleep(0.05)
    assert len(fake_gpu.streams) == 2 and fake_gpu.contexts == {1}


@pytest.fixture
def cuda_by_default(any_gpu):
    """Gives a context in which new tensors are on the GPU."""
    return torch.device("cuda") if any_gpu is None else any_gpu.memory.as_default()


@pytest.mark.fork
@pytest.mark.parametrize("config", [None, Config(), Config(num_workers=1)])
def test_a_cuda_generator_shuffles_as_it_does_for_torch(cuda_by_default, config):
    def order(kind, **arguments):
        generator = torch.Generator("cuda").manual_seed(0)
        loader = kind(dataset, 4, shuffle=True, generator=generator, **arguments)
        return [batch.tolist() for _ in range(2) for (batch,) in loader]

    dataset = TensorDataset(torch.arange(14))
    with cuda_by_default:
        assert order(loadtune.DataLoader, config=config) == order(torch.utils.data.DataLoader)


def rows_on_gpu():
    """`gather` takes no subclass of Tensor, which the stand-in's are."""
    return torch.arange(8).to("cuda").as_subclass(torch.Tensor)


def test_gathering_gpu_tensors_takes_a_negative_row_and_raises_for_a_missing_one(any_gpu):
    dataset = TensorDataset(rows_on_gpu())
    batches = iter(
        loadtune.DataLoader(dataset, 2, sampler=[1, -1, 2, 8], config=Config(gather=True))
    )
    assert next(batches)[0].tolist() == [1, 7]
    with pytest.raises(IndexError):
        next(batches)
    assert torch.ones(2).to("cuda").sum().item() == 2, "the device can still be used"


def test_gathering_gpu_tensors_does_not_wait_for_the_step(any_gpu):
    dataset = TensorDataset(rows_on_gpu(), rows_on_gpu())
    batches = iter(loadtune.DataLoader(dataset, 2, config=Config(gather=True)))
    next(batches)
    torch.cuda._sleep(20 * LONG_KERNEL)
    stepped = torch.cuda.current_stream().record_event()
    batch = next(batches)
    assert not stepped.query()
    assert [part.tolist() for part in batch] == [[2, 3], [2, 3]]


def test_blocks_that_torch_has_cached_leave_room_for_resident_tensors(any_gpu, monkeypatch):
    def on_a_small_gpu(device=None):
        return capacity - torch.cuda.memory_reserved(), capacity

    dataset = tensors(2**20)
    torch.cuda.empty_cache()
    capacity = torch.cuda.memory_reserved() + 2**27
    monkeypatch.setattr(torch.cuda, "mem_get_info", on_a_small_gpu)
    # A trial's copy, say. Less than twice the dataset is then free by the driver's count.
    torch.empty(2**26, dtype=torch.uint8, device="cuda")
    allocated = torch.cuda.memory_allocated()
    loader = loader_for(dataset, Config(resident=True), device="cuda", shuffle=False)
    with contextlib.closing(loader):
        batches = iter(loader)
        for _ in range(5):
            next(batches)
        assert torch.cuda.memory_allocated() >= allocated + dataset.tensors[0].nbytes


def test_bytes_are_looked_up_on_the_device(any_gpu, monkeypatch):
    monkeypatch.setattr(lookup_table, "_look_up_with_numpy", None)
    lookup_table._table_on.cache_clear()
    values = (torch.arange(256) / 255).numpy().tobytes()
    pixels = torch.arange(32, dtype=torch.uint8).view(2, 1, 4, 4)
    finished = lookup_table.Uint8Image(pixels.pin_memory(), [values] * 2, ["float32"] * 2).to(CUDA)
    lookup_table._table_on.cache_clear()
    assert finished.is_cuda and torch.equal(finished.cpu(), pixels / 255)
