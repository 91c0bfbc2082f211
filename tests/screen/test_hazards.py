"""What real datasets do, with real workers."""

import functools
import itertools
import os
import queue
import random
import socket
import sqlite3
import sys
import threading
import time
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

import loadtune
from loadtune import Config
from loadtune.environment import Environment
from simulation import simulator
from simulation.simulated_call import SimulatedProbeEnvironment, SimulatedScreening, call
from simulation.simulator import World
from tests import samples
from tests.helpers import (
    WRITES,
    burn,
    codes,
    counts_tried,
    flat,
    found,
    hazards,
    screen,
    sleep_step,
    tune,
)
from tests.outside import Journal
from tests.probe.helpers import tune_trying
from tests.samples import Numbers, Reads, Stream, Yields


def test_a_shared_file_stays_at_0_and_keeps_its_position(tmp_path):
    dataset = samples.SharedFile(tmp_path / "records.bin", length=16)
    dataset.file.read(5)
    result = tune(dataset, num_workers=4)
    assert counts_tried(result) == {0} and result.config.num_workers == 0
    assert result.speedup is None
    assert (result.findings[0].code, result.findings[0].severity) == ("shared-file", "error")
    assert str(result).startswith("Your settings (4 workers) are not safe")
    assert dataset.file.read() == (tmp_path / "records.bin").read_bytes()[5:]


@pytest.mark.fork
def test_a_zip_and_a_reader_that_seeks_back_are_shared_files(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for index in range(64):
            archive.writestr(str(index), bytes([index]) * 9000)
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert hazards(screen(Reads(lambda i: archive.read(str(i))[0]))) == {"shared-file"}
    with open(tmp_path / "a.zip", "rb", buffering=0) as file:
        tidy = Reads(lambda i: (file.seek(i), file.read(1), file.seek(0))[1][0])
        assert hazards(screen(tidy)) == {"shared-file"}


@pytest.mark.fork
def test_positional_reads_and_memory_maps_are_safe(tmp_path):
    lmdb = pytest.importorskip("lmdb")
    np.arange(64, dtype=np.uint8).tofile(tmp_path / "a")
    mapped = np.memmap(tmp_path / "a", mode="r")
    with open(tmp_path / "a", "rb") as file, lmdb.open(str(tmp_path / "db"), lock=False) as store:
        with store.begin(write=True) as transaction:
            transaction.put(b"k", b"v")

        def read(index):
            with store.begin() as transaction:
                return os.pread(file.fileno(), 1, index), int(mapped[index]), transaction.get(b"k")

        assert hazards(screen(Reads(read))) == set()


@pytest.mark.fork
def test_an_lmdb_with_a_table_of_readers_is_not_forked(tmp_path):
    with pytest.importorskip("lmdb").open(str(tmp_path)) as store:
        assert hazards(screen(Reads(lambda index: store.begin().get(b"k", 0)))) == {
            "shared-connection"
        }


@pytest.mark.fork
def test_a_lazy_handle_allows_workers_and_stays_unopened(tmp_path):
    dataset = samples.SharedFile(tmp_path / "a", lazy=True)
    verdict = screen(dataset)
    assert verdict.hazards == [] and "lazy-handle" in [note.code for note in verdict.notes]
    assert verdict.costs.startup_seconds and dataset.file is None


def test_in_place_changes_never_pile_up():
    data = np.zeros((8, 3))
    allow = ("persistent_workers", "threads")
    result = tune(samples.Mutating(data), epochs=3, max_workers=1, allow=allow)
    assert not data.any()
    assert found(result, "dataset-mutates").severity == "error"
    assert 0 not in counts_tried(result)
    assert result.config.num_workers > 0 and not result.config.persistent_workers


@pytest.mark.fork
def test_in_place_changes_to_a_tensor_leave_only_fresh_workers():
    data = torch.zeros(16, 3)
    (hazard,) = screen(samples.Mutating(data)).hazards
    assert hazard.finding.code == "dataset-mutates" and hazard.harmful and not data.any()
    assert hazard.covers(Config()) and hazard.covers(Config(num_workers=1, persistent_workers=True))
    assert not hazard.covers(Config(num_workers=1))


@pytest.mark.fork
def test_in_place_changes_to_shared_memory_do_not_reach_the_user(tmp_path):
    for data in (
        torch.zeros(16, 3).share_memory_(),
        np.memmap(tmp_path / "a", "f4", "w+", shape=(16, 3)),
    ):
        result = tune(samples.Mutating(data))
        assert not data.any()
        assert "whatever the settings" in found(result, "dataset-mutates").message


@pytest.mark.fork
def test_a_sample_that_depends_on_earlier_reads():
    cursor = itertools.count()
    assert hazards(screen(Reads(lambda index: next(cursor)))) == {"order-dependent"}
    assert next(cursor) == 0


class Caching(Numbers):
    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = super().__getitem__(index)
        return self.cache[index]


def test_a_cache_is_scored_as_it_will_run():
    dataset = Caching(8, wait=0.02)
    dataset.cache = {}
    result = tune_trying(dataset, epochs=500)
    assert dataset.cache == {} and found(result, "dataset-caches").severity == "info"
    trials = result.to_dict()["trials"]
    assert trials
    for trial in trials:
        assert trial["first_epoch_seconds"] >= 8 * 0.02 > trial["later_epoch_seconds"]


def test_a_dataset_that_caches_for_itself_gets_no_workers():
    world = World(cores=4, cpu=0.0002, read=0.08, step=0.0, batches=8, batch_size=4, epochs=500)
    plain, _ = call(world, train_step=None)
    caching, _ = call(replace(world, caches=True), train_step=None)
    assert caching.config.num_workers == 0 < plain.config.num_workers


def test_persistence_is_used_only_when_allowed():
    world = World(cores=4, cpu=0.001, read=0.02, step=0.001, batches=8, epochs=50)
    plain, _ = call(world)
    allowed, _ = call(world, allow=("persistent_workers",))
    assert allowed.config.persistent_workers and not plain.config.persistent_workers


@pytest.mark.parametrize(
    "draw",
    [
        np.random.default_rng(0).random,
        np.random.RandomState(0).rand,
        random.Random(0).random,
        functools.partial(torch.rand, 1, generator=torch.Generator()),
    ],
    ids=["Generator", "RandomState", "Random", "torch"],
)
def test_a_private_generator_is_found(draw):
    assert hazards(screen(samples.PrivateGenerator(draw))) == {"private-generator"}


@pytest.mark.fork
def test_a_private_generator_that_workers_reseed_is_fine():
    generator = random.Random(0)
    dataset = samples.PrivateGenerator(generator.random)
    verdict = screen(dataset, worker_init_fn=lambda _: generator.seed(get_worker_info().seed))
    assert hazards(verdict) == set()


@pytest.mark.parametrize(
    "dataset",
    [
        samples.Augmented(),
        Reads(lambda index: np.random.default_rng().random(3)),
        Reads(lambda index: (index, time.time())),
        pytest.param(Reads(lambda index: os.getpid()), marks=pytest.mark.fork),
        Reads(lambda index: random.Random(index).random()),
        Reads(lambda index: torch.ones(3).to_sparse().to_dense() * float("nan")),
    ],
    ids=["global generators", "unseeded", "clock", "process id", "seeded by index", "nan"],
)
def test_ordinary_randomness_is_no_finding(dataset):
    verdict = screen(dataset)
    assert verdict.hazards == [] and verdict.costs.startup_seconds > 0


def test_a_dataset_that_needs_worker_init_fn_never_gets_0():
    arguments = {"worker_init_fn": samples.set_offset, "num_workers": 1, "max_workers": 1}
    result = tune(samples.NeedsInit(8), **arguments)
    assert "needs-workers" in codes(result)
    assert result.config.num_workers > 0 and 0 not in counts_tried(result)


def test_a_dataset_that_needs_get_worker_info_rules_out_0():
    (hazard,) = screen(Reads(lambda index: get_worker_info().id), num_workers=2).hazards
    assert hazard.finding.code == "needs-workers" and hazard.harmful
    assert hazard.covers(Config()) and not hazard.covers(Config(num_workers=1))


def test_an_unsharded_iterable_leads_the_report():
    result = tune(Stream(12, wait=0.002), num_workers=3)
    assert (result.findings[0].code, result.findings[0].severity) == ("duplicate-samples", "error")
    assert max(counts_tried(result)) <= 1 >= result.config.num_workers


@pytest.mark.parametrize(
    ("make", "harmful"),
    [
        (lambda: random.sample(range(99), 99), True),
        (lambda: ((torch.rand(2), label) for label in itertools.count()), True),
        (lambda: (get_worker_info(), range(5000))[1], True),
        (lambda: (torch.rand(2) for _ in itertools.count()), False),
    ],
    ids=["shuffled", "augmented", "asks but does not shard", "endless noise"],
)
def test_other_ways_of_not_sharding(make, harmful):
    (hazard,) = screen(Yields(make)).hazards
    assert (hazard.finding.code, hazard.max_workers) == ("duplicate-samples", 1)
    assert hazard.harmful is harmful


@pytest.mark.fork
@pytest.mark.slow
def test_workers_stop_at_the_shard_count():
    result = tune(Stream(96, shards=3, wait=0.04))
    assert max(counts_tried(result)) > 1 and result.config.num_workers <= 3
    assert result.to_dict()["work"]["samples"] == 96


@pytest.mark.slow
def test_an_endless_iterable_ends_and_is_only_advised():
    result = tune(Stream(-1, shards=64, wait=0.002), budget=10, steps=5000)
    assert result.config.num_workers <= 1
    assert {"unverified-shards", "too-slow", "budget-spent"} & set(codes(result))


@pytest.mark.fork
def test_few_shards_get_workers_up_to_their_count():
    world = World(cores=8, cpu=0.001, read=0.16, step=0.0, batches=24, batch_size=4, shards=3)
    result, _ = call(world, train_step=None)
    assert result.config.num_workers in (2, 3)
    assert result.to_dict()["work"]["samples"] == 96


@pytest.mark.fork
def test_a_count_that_loses_samples_is_not_recommended():
    def leaky():
        worker = get_worker_info()
        is_shared = worker is not None and worker.num_workers > 1
        return range(worker.id, 6, worker.num_workers) if is_shared else range(8)

    world = World(cores=2, cpu=0.001, read=0.2, step=0.0, batches=4, batch_size=2, shards=2)
    result, _ = call(world, data=Yields(leaky), train_step=None, max_workers=2)
    assert result.config.num_workers <= 1 and "samples-change" in codes(result)


@pytest.mark.fork
def test_a_generator_is_not_consumed():
    numbers = (index for index in range(64))
    result = tune_trying(Yields(lambda: numbers), Config(num_workers=1))
    assert counts_tried(result) == {0} and result.config.num_workers == 0
    assert list(numbers) == list(range(64))


@pytest.mark.fork
def test_a_queue_or_a_pipe_is_refused_untouched():
    waiting = queue.Queue()
    waiting.put(1)
    reader, writer = os.pipe()
    os.write(writer, b"abc")
    for make in (lambda: iter(waiting.get, None), lambda: iter(lambda: os.read(reader, 1), b"")):
        with pytest.raises(loadtune.LoadtuneError, match="uses up"):
            tune(Yields(make))
    assert waiting.get_nowait() == 1 and os.read(reader, 9) == b"abc"
    os.close(reader)
    os.close(writer)


def test_unpicklable_batches_stay_at_0():
    result = tune(Reads(lambda index: threading.Lock(), length=8), collate_fn=list)
    assert "unpicklable-batch" in codes(result) and counts_tried(result) == {0}


def test_data_on_a_device_stays_at_0_unpinned():
    def cuda_in_a_fork(index):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    held = torch.ones(64, device="meta")
    for read in (lambda i: held[i], lambda i: torch.ones(1, device="meta"), cuda_in_a_fork):
        # Stacking meta tensors would import torch's compiler, which takes seconds.
        hazard = screen(Reads(read), collate_fn=list).hazards[0]
        assert (hazard.finding.code, hazard.max_workers) == ("device-data", 0)
        assert hazard.covers(Config(pin_memory=True))


@pytest.mark.fork
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raise", "too many readers"),
        ("die", "exited"),
        pytest.param("hang", "no batch came", marks=pytest.mark.slow),
    ],
)
def test_a_failing_count_loses_its_trial_and_rules_out_those_above(how, words):
    dataset = samples.BreaksInCrowds(how, length=8)
    result = tune_trying(dataset, Config(num_workers=4), batch_size=1, num_workers=3)
    (trial,) = result.to_dict()["trials"]
    assert words in trial["error"] and trial["config"]["num_workers"] == 3
    assert result.config.num_workers <= 2 and "worker-failure" in codes(result)


def test_after_a_failing_count_the_search_goes_lower_and_still_picks_workers(monkeypatch):
    monkeypatch.setattr(simulator, "fits", lambda world, config: config.num_workers <= 2)
    world = World(cores=2, cpu=0.001, read=0.16, step=0.0, batches=24, batch_size=4)
    result, _ = call(world, train_step=None)
    counts = [t["config"]["num_workers"] for t in result.to_dict()["trials"] if t["error"]]
    assert len(counts) > 1 and counts == sorted(set(counts), reverse=True)
    assert 1 <= result.config.num_workers <= 2 and "worker-failure" in codes(result)


@pytest.mark.parametrize("batches", [1, 3])
def test_workers_stop_at_the_batch_count(batches):
    result, _ = call(World(cores=8, cpu=0.001, read=0.08, step=0.001, batches=batches))
    assert max(counts_tried(result)) <= batches


def search_under_limit(monkeypatch, limit, value):
    """A simulated search that wants many workers, under this machine's limits with one changed."""
    monkeypatch.setattr(f"loadtune.system.limits.{limit}", lambda: value)
    monkeypatch.setattr(SimulatedProbeEnvironment, "machine", Environment.machine)
    world = World(cores=2, cpu=0.001, read=0.08, step=0.001, batch_bytes=2**20, worker_memory=0)
    result, _ = call(world)
    return result


@pytest.mark.fork
def test_python_records_limit_the_worker_count(monkeypatch):
    records = [{"path": f"{index:0200}"} for index in range(200_000)]
    verdict = screen(Reads(lambda index: len(records[index]), length=2000))
    assert 60e6 < verdict.costs.python_bytes < 150e6
    # With no measured size for a worker, the records alone set the limit.
    verdict.costs.worker_bytes = 0
    assert max(counts_tried(search_under_limit(monkeypatch, "memory_free", 330 * 2**20))) > 3
    monkeypatch.setattr(SimulatedScreening, "wait", lambda _: verdict)
    result = search_under_limit(monkeypatch, "memory_free", 330 * 2**20)
    assert "memory-limit" in codes(result) and 1 <= max(counts_tried(result)) <= 3


@pytest.mark.fork
@pytest.mark.parametrize(
    ("limit", "value", "code", "flag"),
    [
        ("shm_free", 7 * 2**20, "shm-limit", "--shm-size"),
        ("descriptors_free", 45, "descriptor-limit", "ulimit -n"),
    ],
)
def test_what_would_not_fit_is_skipped_with_the_flag(monkeypatch, limit, value, code, flag):
    result = search_under_limit(monkeypatch, limit, value)
    assert flag in found(result, code).advice
    assert 1 <= max(counts_tried(result)) <= 4 and "not tried" in flat(result)


@pytest.mark.fork
def test_a_child_that_deadlocks_is_named_with_its_line():
    lock = threading.Lock()
    with lock:
        result = tune(Reads(lambda index: lock.acquire()))
    assert result.config == result.baseline and result.speedup is None
    assert "hangs at test_hazards.py:" in found(result, "workers-fail").message
    assert "too-slow" not in codes(result)


def test_a_hundred_million_samples_are_never_listed(monkeypatch):
    monkeypatch.setattr(torch, "randperm", None)
    dataset = Numbers(100_000_000)
    assert counts_tried(tune_trying(dataset, shuffle=True, train_step=sleep_step(0.002)))


def test_library_threads_are_named():
    def read(index):
        helper = threading.Thread(target=burn, args=(0.02,))
        helper.start()
        helper.join()
        return index

    assert "library-threads" in [note.code for note in screen(Reads(read)).notes]


def bind_to_one_core(worker):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


@pytest.mark.skipif(
    sys.platform != "linux" or os.cpu_count() < 2, reason="binds to one of two cores"
)
def test_workers_bound_to_one_core_are_named():
    verdict = screen(Numbers(), worker_init_fn=bind_to_one_core)
    assert "workers-one-core" in [note.code for note in verdict.notes]


def slow_the_first_time(folder, seconds):
    """Like storage with a cache that every process shares."""

    def read(index):
        marker = folder / str(index)
        if not marker.exists():
            time.sleep(seconds)
            marker.touch()
        return index

    return read


def test_trials_read_fresh_indices(tmp_path):
    seen = Journal()
    read = slow_the_first_time(tmp_path, 0.002)
    dataset = Reads(read, length=1_000_000)
    steps = {"train_step": lambda _, batch: (seen.append(batch), time.sleep(0.002))}
    tune_trying(dataset, Config(num_workers=1), shuffle=True, ignore=WRITES, **steps)
    # The step alone is timed on a few batches again and again; trials come after that.
    distinct = list({id(batch): batch for batch in seen}.values())
    indices = torch.cat(distinct).tolist()
    assert len(indices) == len(set(indices)) > 6 * 4


@pytest.mark.fork
@pytest.mark.parametrize("visible", [True, False], ids=["socket object", "bare descriptor"])
def test_a_connection_stays_at_0_and_still_works(visible):
    ours, theirs = socket.socketpair()
    server = threading.Thread(
        target=lambda: [theirs.send(b) for b in iter(lambda: theirs.recv(1), b"")]
    )
    server.start()
    descriptor = ours.fileno()

    def ask(index):
        return os.write(descriptor, bytes([index])) and os.read(descriptor, 1)[0]

    dataset = Reads(ask, length=16)
    dataset.connection = ours if visible else None
    try:
        result = tune(dataset)
        assert "shared-connection" in codes(result) and counts_tried(result) == {0}
        assert [dataset[index] for index in range(16)] == list(range(16))
    finally:
        ours.close()
        server.join()
        theirs.close()


@pytest.mark.fork
def test_a_database_opened_in_the_constructor():
    database = sqlite3.connect(":memory:")
    dataset = Reads(lambda index: database.execute("select ?", (index,)).fetchone()[0], length=8)
    result = tune(dataset)
    assert "shared-connection" in codes(result) and counts_tried(result) == {0}
    assert dataset[3] == 3
    database.close()


class Lossy:
    def __init__(self, items):
        self.values = torch.tensor(items)
        self.extra = 1

    def __getstate__(self):
        return {"values": self.values}


def test_a_batch_that_changes_on_its_way_is_ruled_out():
    assert hazards(screen(Numbers(), collate_fn=Lossy)) == {"batch-changes"}


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_a_sparse_batch_arrives_whole_and_is_no_finding():
    sparse = Reads(lambda index: torch.eye(3).to_sparse(), length=4)
    assert hazards(screen(sparse, collate_fn=torch.stack)) == set()
    (batch,) = loadtune.DataLoader(sparse, 4, num_workers=1, collate_fn=torch.stack)
    assert torch.equal(batch.to_dense(), torch.eye(3).expand(4, 3, 3))


def test_a_loader_subclass_is_never_replaced():
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    loader = stateful.StatefulDataLoader(Numbers(8), batch_size=4)
    result = tune_trying(loader, max_workers=0)
    assert "worker count" in found(result, "custom-loader").advice
    with pytest.raises(loadtune.LoadtuneError, match="num_workers=0"):
        result.apply(loader)


@pytest.mark.filterwarnings("ignore")
def test_exotic_samples_pass_the_screen():
    def read(index):
        return {
            "half": torch.ones(2, dtype=torch.bfloat16),
            "float8": torch.ones(2).to(torch.float8_e4m3fn),
            "complex": torch.ones(2, dtype=torch.complex64).conj(),
            "dates": np.array(["2020-01-01"], dtype="datetime64[D]"),
            "objects": np.array([None, "a"], dtype=object),
            "nothing": torch.ones(0, 3),
        }

    verdict = screen(Reads(read), collate_fn=len)
    assert verdict.refusal is None and verdict.hazards == [] and verdict.costs.startup_seconds


@pytest.mark.fork
@pytest.mark.slow
def test_a_warm_later_epoch_pays_for_start_up_once(tmp_path):
    read = slow_the_first_time(tmp_path, 0.02)
    dataset = Reads(read, length=1_000_000)
    result = tune(dataset, shuffle=True, epochs=2, train_step=sleep_step(0.02), ignore=WRITES)
    trials = [t for t in result.to_dict()["trials"] if t["later_epoch_seconds"]]
    assert not any(trial["whole_epoch"] for trial in trials)
    # Timed apart. With enough workers both run at the step's pace, so either may be the shorter.
    assert all(t["later_epoch_seconds"] != t["first_epoch_seconds"] for t in trials)
    steps = 250_000 * 0.02
    assert min(t["later_epoch_seconds"] for t in trials if t["config"]["num_workers"]) < 10 * steps


@pytest.mark.fork
def test_a_dataset_too_large_to_copy_gets_no_thread_trial(monkeypatch):
    monkeypatch.setattr("loadtune.screen.checks.static.array_bytes", lambda nodes: 2**60)
    result = tune_trying(Numbers(8), Config(threads=2), allow=("threads",))
    assert "too-large-to-copy" in codes(result) and result.speedup
    assert not any(trial["config"]["threads"] for trial in result.to_dict()["trials"])
