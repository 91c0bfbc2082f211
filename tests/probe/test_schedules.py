"""A probe takes more steps than a schedule of fixed length has, and leaves it as it was."""

import pytest
import torch
from torch.optim import lr_scheduler

from tests.helpers import loss_of, small_model, tensors
from tests.outside import Journal
from tests.probe.helpers import tune_quickly


class Table:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.rates = [0.1, 0.05, 0.02, 0.01]

    def step(self):
        self.optimizer.param_groups[0]["lr"] = self.rates.pop(0)

    def state_dict(self):
        return {"rates": self.rates}

    def load_state_dict(self, state):
        self.rates = state["rates"]


SCHEDULES = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=4),
    "warm-up": lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.01, total_iters=2),
    "a list": lambda optimizer: lr_scheduler.LambdaLR(
        optimizer, lambda step: [1, 2, 3, 2, 1][step]
    ),
    "the user's own": Table,
}


@pytest.mark.parametrize(
    ("name", "listed"), [*((name, True) for name in SCHEDULES), ("one cycle", False)]
)
def test_the_schedule_then_runs_as_if_untouched(name, listed):
    def rates(tuned):
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        schedule = SCHEDULES[name](optimizer)
        seen = Journal()

        def train_step(model, batch):
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            seen.append(optimizer.param_groups[0]["lr"])

        if tuned:
            steps = {
                "train_step": train_step,
                "optimizer": optimizer,
                "restore": [schedule] if listed else [],
            }
            tune_quickly(tensors(8), model=model, **steps)
            assert len(seen) > 4 and max(seen) <= 0.1
        for _ in range(4):
            train_step(model, tensors(8).tensors)
        return seen[-4:]

    assert rates(tuned=True) == rates(tuned=False)
