"""Whatever `autotune` touches is as it was, however the call ends."""

import logging
import multiprocessing
import os
import signal
import threading
import warnings

import psutil
import pytest
import torch
from torch import nn

import loadtune
from loadtune import Config
from tests.helpers import (
    assert_same,
    codes,
    draw_all,
    loss_of,
    seed_all,
    small_model,
    state_of,
    tensors,
    tune,
)
from tests.outside import Journal
from tests.probe.helpers import trials_given, tune_quickly, tune_trying
from tests.samples import Augmented, Numbers


def train(model, optimizer, loader):
    for batch in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


def test_training_afterwards_is_bit_identical():
    def run(tuned):
        seed_all(0)
        model = small_model()
        generator = torch.Generator().manual_seed(1)
        optimizer = torch.optim.Adam(model.parameters())
        rows = list(tensors())
        loader = torch.utils.data.DataLoader(rows, 8, shuffle=True, generator=generator)
        train(model, optimizer, loader)
        if tuned:
            tune_trying(
                loader, Config(num_workers=1), model=model, step=loss_of, optimizer=optimizer
            )
        gradients = [parameter.grad.clone() for parameter in model.parameters()]
        train(model, optimizer, loader)
        return state_of(model, optimizer), gradients, draw_all()

    assert_same(run(tuned=True), run(tuned=False))


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
@trials_given()
def test_model_and_process_come_back(ending):
    model = small_model().eval()
    steps = Journal()
    model[2].train()
    model.register_buffer("seen", torch.zeros(1), persistent=False)
    model.history = []
    optimizer = torch.optim.AdamW(model.parameters())

    def step(model, batch):
        model.seen = model.seen + 1
        model.history.append(draw_all())
        os.environ["LOADTUNE_TEST"] = "set"
        warnings.simplefilter("ignore", BytesWarning)
        logging.getLogger().setLevel(5)
        torch.set_num_threads(1)
        steps.append(1)
        if ending and len(steps) == 5:
            raise ending
        return loss_of(model, batch)

    def observe():
        return (
            state_of(model, optimizer),
            [(part.training, len(part._forward_pre_hooks)) for part in model.modules()],
            [(id(p), p.data_ptr(), p.grad) for p in model.parameters()],
            (model.seen.item(), list(model.history)),
            (dict(os.environ), list(warnings.filters), logging.getLogger().level),
            (torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)),
            signal.getsignal(signal.SIGINT),
        )

    seed_all(3)
    expected_draws = draw_all()
    before = observe()
    seed_all(3)
    if ending is None:
        tune_quickly(tensors(), model=model, step=step, optimizer=optimizer)
    else:
        with pytest.raises(loadtune.LoadtuneError if ending is ValueError else ending):
            tune_quickly(tensors(), model=model, step=step, optimizer=optimizer)
    assert len(steps) >= 5
    assert draw_all() == expected_draws
    assert_same(observe(), before)


def test_mixed_precision_with_a_scheduler():
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    average = torch.optim.swa_utils.AveragedModel(model)

    def train_step(model, batch):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        average.update_parameters(model)

    train_step(model, tensors()[:8])
    parts = (model, optimizer, scheduler, scaler, average)
    before = state_of(*parts)
    tune_quickly(
        tensors(), model=model, train_step=train_step, optimizer=optimizer, restore=parts[2:]
    )
    assert_same(state_of(*parts), before)


@pytest.mark.parametrize("listed", [True, False])
def test_a_gan_with_two_optimizers(listed):
    maker = nn.Linear(2, 8)
    critic = small_model()
    first, second = (torch.optim.Adam(part.parameters()) for part in (maker, critic))

    def train_step(_, batch):
        for optimizer, sign in ((first, 1), (second, -1)):
            (sign * critic(maker(torch.randn(4, 2))).mean()).backward()
            optimizer.step()

    before = state_of(maker, critic, first, second)
    arguments = {"model": maker, "train_step": train_step, "optimizer": first}
    tune_quickly(tensors(), restore=[critic, second] if listed else [], **arguments)
    assert_same(state_of(maker, critic, first, second), before)
    assert all(parameter.grad is None for parameter in critic.parameters())


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_tied_weights_and_weight_norm():
    tied = nn.Linear(8, 8)
    other = nn.Linear(8, 8)
    other.weight = tied.weight
    old_style = nn.utils.weight_norm(nn.Linear(8, 8))
    model = nn.Sequential(
        tied, other, old_style, nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3))
    )
    before = state_of(model)
    derived = old_style.weight
    tune_quickly(tensors(), model=model)
    assert_same(state_of(model), before)
    assert other.weight is tied.weight and old_style.weight is derived


def test_a_sampler_with_its_own_keys_and_state():
    class Rotating:
        def __init__(self):
            self.epoch = 0
            self.generator = torch.Generator().manual_seed(0)

        def __iter__(self):
            self.epoch += 1
            return (f"key{i}" for i in torch.randperm(12, generator=self.generator).tolist())

    sampler = Rotating()
    seen = Journal()
    dataset = {f"key{i}": i for i in range(12)}
    tune_trying(dataset, sampler=sampler, train_step=lambda _, batch: seen.append(batch))
    assert set(torch.cat(seen.entries).tolist()) == set(range(12))
    assert sampler.epoch == 0 and list(sampler) == list(Rotating())


def test_a_sampler_that_is_an_iterator_is_not_used_up():
    batches = ([index] for index in range(8))
    with pytest.raises(loadtune.LoadtuneError, match="uses up"):
        tune(Numbers(), batch_sampler=batches)
    assert next(batches) == [0]


@pytest.mark.fork
def test_ctrl_c_in_a_trial_leaves_no_child_and_keeps_finished_trials():
    def press_once_workers_run(model, batch):
        if len(multiprocessing.active_children()) > 1:
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as caught:
        tune_trying(Augmented(16), Config(num_workers=2), train_step=press_once_workers_run)
    assert multiprocessing.active_children() == []
    partial = caught.value._loadtune_result
    assert "interrupted" in codes(partial) and partial.to_dict()["trials"]


@pytest.mark.fork
def test_repeated_calls_hold_on_to_nothing():
    def resources():
        for thread in threading.enumerate():
            if thread.name == "QueueFeederThread":
                thread.join(10)
        return threading.active_count(), psutil.Process().num_fds()

    tune_trying(Numbers(8), Config(), num_workers=1)
    threads, descriptors = resources()
    for _ in range(2):
        tune_trying(Numbers(8), Config(), num_workers=1)
    threads_after, descriptors_after = resources()
    assert threads_after <= threads and descriptors_after <= descriptors
