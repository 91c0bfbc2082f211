"""What only a trial's workers do, to guard the user's data, is not in the trial's time."""

import multiprocessing
import os
import threading
from multiprocessing import connection

import pytest
import torch

from loadtune import Config
from loadtune.probe.trials import channel
from loadtune.probe.trials.readers import ISOLATING
from loadtune.result import record_of
from loadtune.state.files import audit
from loadtune.system.process.shared_memory import shared_mappings
from simulation.simulated_call import SimulatedReader, call
from simulation.simulator import World
from tests.helpers import needs_arbiter
from tests.outside import Journal
from tests.probe.helpers import trials_given, tune_trying
from tests.samples import Reads

# A tensor this long stays in shared memory when it arrives.
LONG = 100_000


def long_row(index):
    return torch.full((LONG,), float(index))


def file_behind(tensor):
    address = tensor.data_ptr()
    return next((m.path for m in shared_mappings() if 0 <= address - m.start < m.length), None)


def rows_and_files(dataset, **arguments):
    """Each row that a trial's worker delivered, as its distinct values and the file behind it."""
    seen = Journal()

    def step(model, batch):
        seen.append([(row.unique().tolist(), file_behind(row)) for row in batch])

    tune_trying(dataset, train_step=step, num_workers=1, **arguments)
    return [(values, file) for batch in seen.entries for values, file in batch if file]


@needs_arbiter
@pytest.mark.parametrize("arguments", [{}, {"collate_fn": list}], ids=["stacked", "a list"])
def test_batches_travel_in_files_that_the_guard_is_not_asked_about(arguments):
    rows = rows_and_files(Reads(long_row, length=8), **arguments)
    assert {tuple(values) for values, _ in rows} <= {(index,) for index in range(8)}
    assert rows and all(file.startswith("/dev/shm/#") for _, file in rows)


@needs_arbiter
@pytest.mark.fork
def test_where_no_nameless_file_can_be_made_torch_shares_the_batch(monkeypatch):
    monkeypatch.setattr(channel, "_SHARED_FOLDER", "/no/such/folder")
    rows = rows_and_files(Reads(long_row, length=8))
    assert rows and all(file.startswith("/dev/shm/torch_") for _, file in rows)


@needs_arbiter
def test_any_tensor_arrives_as_it_was_sent():
    whole = torch.arange(24.0).reshape(4, 6)
    with torch.inference_mode():
        inferred = torch.ones(3)
    batch = [whole, whole.T, whole[1], whole.bfloat16(), torch.tensor(True), whole[:0], inferred]
    batch.append(torch.ones(2, requires_grad=True))
    expected = [tensor.clone() for tensor in batch]
    arrived = channel.TrialChannel().send(batch).open().batch
    for tensor, wanted in zip(arrived, expected, strict=True):
        assert torch.equal(tensor, wanted) and tensor.dtype == wanted.dtype
        assert tensor.requires_grad == wanted.requires_grad


def test_handing_over_a_tensor_is_not_reported_as_drawing_a_name():
    tokens = []
    ours, theirs = multiprocessing.Pipe()
    answering = threading.Thread(target=connection.answer_challenge, args=(theirs, b"key"))
    with ours, theirs, audit.tokens_reported(tokens.append):
        answering.start()
        connection.deliver_challenge(ours, b"key")
        answering.join()
        drawn = os.urandom(16)
    assert tokens == [drawn.hex()[:6]]


def test_isolating_a_workers_copy_is_not_counted_in_each_epoch(monkeypatch):
    world = World(cores=2, cpu=0.02, read=0.0, step=0.01, batches=12, epochs=10)

    def job_seconds():
        with trials_given():
            trial = record_of(call(world, noise=0.0, num_workers=4)[0]).trials[-1]
        assert trial.config == Config(num_workers=4)
        return trial.job_seconds

    in_training = job_seconds()
    begin = SimulatedReader.begin
    take = SimulatedReader.take

    def begin_after_isolating(reader, requests):
        # Each worker needs 0.1 s of CPU.
        reader.host.sleep(0.1 * reader.config.num_workers / world.cores)
        begin(reader, requests)

    def take_with_note(reader, seconds):
        fetched = take(reader, seconds)
        if reader.config.num_workers:
            fetched.notes[ISOLATING] = 0.1
        return fetched

    monkeypatch.setattr(SimulatedReader, "begin", begin_after_isolating)
    monkeypatch.setattr(SimulatedReader, "take", take_with_note)
    assert job_seconds() == pytest.approx(in_training, rel=0.02)
