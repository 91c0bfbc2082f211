"""What the step reaches is put back. What could not be is refused before it happens."""

import collections
import copy
import itertools
import os
import queue
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import loadtune
from tests.helpers import (
    WRITES,
    assert_same,
    loss_of,
    small_model,
    state_of,
    tensors,
)
from tests.outside import Journal
from tests.probe.helpers import tune_quickly

STEPS = 0


def tune_with(extra, **arguments):
    """The step also calls `extra`, with its loss."""
    calls = Journal()

    def step(model, batch):
        loss = loss_of(model, batch)
        extra(loss.detach())
        calls.append(None)
        return loss

    arguments.setdefault("model", small_model())
    tune_quickly(tensors(), step=step, **arguments)
    assert len(calls) > 0


def test_all_that_it_changes_comes_back():
    model = small_model()
    average = torch.optim.swa_utils.AveragedModel(model)
    shadow = {name: value.clone() for name, value in model.state_dict().items()}
    meter = SimpleNamespace(total=0.0, recent=collections.deque([1.0], 3), bins=np.zeros(4))
    losses = [0.5]
    count = itertools.count(7)
    frame = pd.DataFrame({"loss": [0.5]})
    generator = torch.Generator().manual_seed(0)
    local_steps = 0

    def extra(loss):
        global STEPS
        nonlocal local_steps
        STEPS += 1
        local_steps += 1
        average.update_parameters(model)
        shadow["0.weight"].lerp_(model[0].weight.detach() + 1, 0.5)
        losses.append(loss.item())
        meter.total += loss.item()
        meter.best = next(count)
        meter.recent.append(torch.rand(1, generator=generator))
        meter.bins[0] += 1
        frame.loc[len(frame)] = loss.item()

    def state():
        plain = STEPS, local_steps, losses, frame.loss.tolist(), sorted(vars(meter)), meter.total
        rest = list(meter.recent), meter.bins.tolist(), generator.get_state(), repr(count)
        return copy.deepcopy([plain, rest, shadow, state_of(model, average)])

    before = state()
    tune_with(extra, model=model)
    assert_same(state(), before)


def test_a_step_that_is_a_method_leaves_its_trainer_as_it_was():
    class Trainer:
        def __init__(self):
            self.model = small_model()
            self.steps = 0
            self.history = {"loss": []}
            self.optimizer = torch.optim.Adam(self.model.parameters())

        def train_step(self, model, batch):
            loss = loss_of(model, batch)
            loss.backward()
            self.optimizer.step()
            self.steps += 1
            self.history["loss"].append(loss.item())

    trainer = Trainer()
    before = state_of(trainer.model, trainer.optimizer)
    tune_quickly(tensors(), model=trainer.model, train_step=trainer.train_step)
    assert (trainer.steps, trainer.history) == (0, {"loss": []})
    assert_same(state_of(trainer.model, trainer.optimizer), before)


def test_an_iterator_or_a_queue_is_refused_before_it_is_used():
    unlabelled = (index for index in range(9))
    results = queue.Queue()
    with pytest.raises(loadtune.LoadtuneError, match="use up items of the iterator unlabelled"):
        tune_with(lambda _: next(unlabelled))
    with pytest.raises(loadtune.LoadtuneError, match="change results"):
        tune_with(lambda loss: results.put(loss))
    assert next(unlabelled) == 0 and results.empty()
    results.put(1)
    assert results.get() == 1


def test_a_new_file_is_deleted_and_a_log_is_cut_back(tmp_path):
    (tmp_path / "log").write_text("earlier\n")

    def extra(loss):
        torch.save(loss, tmp_path / "last.pt")
        with open(tmp_path / "log", "a") as log:
            log.write(f"{loss}\n")

    tune_with(extra)
    assert [path.name for path in tmp_path.iterdir()] == ["log"]
    assert (tmp_path / "log").read_text() == "earlier\n"


@pytest.mark.parametrize("change", [lambda path: torch.save(1, path), lambda path: path.unlink()])
def test_a_checkpoint_is_neither_overwritten_nor_deleted(change, tmp_path):
    (tmp_path / "best.pt").write_text("weights")
    with pytest.raises(loadtune.LoadtuneError, match=r"best\.pt.*writes-files"):
        tune_with(lambda _: change(tmp_path / "best.pt"))
    assert (tmp_path / "best.pt").read_text() == "weights"


def write_by_command(path):
    subprocess.run([sys.executable, "-Sc", f"open({path!r}, 'x')"], check=True)


def test_a_step_may_delete_what_its_command_wrote_beside_a_temporary_file():
    outputs = Journal()

    def assemble_once(loss):
        if not outputs:
            with tempfile.NamedTemporaryFile(suffix=".ptx") as source:
                outputs.append(f"{source.name}.o")
                write_by_command(outputs[0])
            os.remove(outputs[0])

    tune_with(assemble_once)
    assert not os.path.exists(outputs[0])


def test_a_step_may_delete_a_temporary_folder_that_its_command_wrote_in():
    folders = Journal()

    def compile_a_header(loss):
        if not folders:
            with tempfile.TemporaryDirectory() as folder:
                folders.append(folder)
                write_by_command(os.path.join(folder, "header.i"))

    tune_with(compile_a_header)
    assert not os.path.exists(folders[0])


def test_an_older_temporary_file_is_not_deleted():
    with tempfile.NamedTemporaryFile() as older:
        path = older.name
        with pytest.raises(loadtune.LoadtuneError, match="would delete"):
            tune_with(lambda _: os.remove(path))
        assert os.path.exists(path)


def test_unless_the_user_says_so(tmp_path):
    (tmp_path / "status").write_text("idle")
    tune_with(lambda _: (tmp_path / "status").write_text("busy"), ignore=WRITES)
    assert (tmp_path / "status").read_text() == "busy"


def test_an_optimizer_that_no_walk_reaches_is_still_refused():
    model = small_model()
    hidden = Journal()
    hidden.append(torch.optim.Adam(model.parameters()))
    with pytest.raises(loadtune.LoadtuneError, match=r"optimizer \(Adam\) that loadtune"):
        tune_quickly(tensors(), model=model, train_step=lambda *_: hidden[0].step())
    assert not hidden[0].state
