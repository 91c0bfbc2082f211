import copy
import random
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import loadtune
from loadtune.live.monitors.background_screen import BackgroundScreen
from loadtune.pipeline.events import MoveProposed
from loadtune.pipeline.source import Source, settings_of
from loadtune.probe.arguments import read_data
from loadtune.probe.check import check
from loadtune.records.record import Pick
from loadtune.result import record_of
from loadtune.screen.keys import TrialKeys
from loadtune.screen.screening import Screening, ScreenOptions
from loadtune.search.online import Controller, Move
from loadtune.state.files import seccomp
from loadtune.system.process.start_methods import start_method

# For tests that any pick will do for: on a busy machine, the search may use all of its budget.
BRIEF = 12 if start_method(None) == "fork" else 60
# For datasets that tell a test something through a file.
WRITES = ("writes-files",)

needs_arbiter = pytest.mark.skipif(not seccomp.is_available(), reason="needs seccomp")


def tune(data, **arguments):
    """The budget is a ceiling, so a generous one costs nothing and rides out a busy machine."""
    if not isinstance(data, torch.utils.data.DataLoader) and "batch_sampler" not in arguments:
        arguments.setdefault("batch_size", 4)
    arguments.setdefault("budget", 60)
    return loadtune.autotune(data, progress=False, **arguments)


def screen(dataset, context=None, ignore=(), **arguments):
    loader = torch.utils.data.DataLoader(dataset, **{"batch_size": 4, **arguments})
    source = Source.of(loader, context)
    keys = [] if source.iterable else TrialKeys(loader).for_screen()
    return Screening(source, keys, ScreenOptions(settings_of(loader), ignore), 90).wait()


def checked(dataset, **arguments):
    """As by `loadtune check`."""
    data = read_data(dataset, {"batch_size": 4, "num_workers": 2} | arguments)
    return check(data, (), 60)


def screened(loader):
    """One epoch, and then the verdict of any screen that it began. Returns the batches."""
    batches = list(loader)
    if monitor := getattr(vars(loader).get("_loadtune"), "monitor", None):
        monitor.wait_for_screen()
    return batches


def never_screen(monkeypatch):
    """No live loader begins a screen, so each keeps its settings and has only its own children."""
    monkeypatch.setattr(BackgroundScreen, "begin", lambda *_: None)


def begin_screen(loader):
    """Starts a live loader's screen if a verdict is pending, whether or not that would pay."""
    job = loader._loadtune.monitor.job
    job.screen.begin(job.source)


def finish_screen(loader):
    """Gets a live loader its verdict now. It must have begun an epoch."""
    begin_screen(loader)
    loader._loadtune.monitor.wait_for_screen()


def force_move(loader, config):
    """Moves a live loader to `config` once it has its verdict. Use it with `no_moves`."""
    finish_screen(loader)
    loader._loadtune.supervisor.events.append(MoveProposed(config, "forced"))


def always_propose(monkeypatch, config):
    """Has every controller ask for `config`. Unlike `force_move`, the tuner may still refuse."""

    def decide(controller, current, progress):
        return None if current == config else Move(config, "forced")

    monkeypatch.setattr(Controller, "decide", decide)


def hazards(verdict):
    return {hazard.finding.code for hazard in verdict.hazards}


def codes(result):
    return [finding.code for finding in result.findings]


def found(result, code):
    return {finding.code: finding for finding in result.findings}[code]


def counts_tried(result):
    return {trial["config"]["num_workers"] for trial in result.to_dict()["trials"]}


def flat(report):
    return " ".join(str(report).split())


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw_all():
    return random.random(), float(np.random.randn()), torch.rand(1).item()


def tensors(rows=64):
    generator = torch.Generator().manual_seed(0)
    return torch.utils.data.TensorDataset(
        torch.randn(rows, 8, generator=generator), torch.arange(rows) % 3
    )


def small_model():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 3))


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def sleep_step(seconds):
    return lambda model, batch: time.sleep(seconds)


def state_of(*items):
    return copy.deepcopy([item.state_dict() for item in items])


def assert_same(one, other):
    assert type(one) is type(other)
    if isinstance(one, torch.Tensor):
        assert one.dtype == other.dtype and torch.equal(one, other)
    elif isinstance(one, dict):
        assert list(one) == list(other)
        assert_same(list(one.values()), list(other.values()))
    elif isinstance(one, list | tuple):
        assert len(one) == len(other)
        for pair in zip(one, other, strict=True):
            assert_same(*pair)
    else:
        assert one == other


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def result_for(dataset, config, baseline=None, batch_size=4, ignore=()):
    """As if autotune had chosen `config`, so that a test can have added workers at once."""
    loader = loadtune.DataLoader(dataset, batch_size, ignore=ignore)
    record, pick = record_of(loader.result), Pick(config=config)
    baseline = baseline or loadtune.Config()
    return loadtune.Result(replace(record, mode="probe", baseline=baseline, best=pick, stock=pick))


def twin(dataset, config=None, batch_size=4, ignore=(), **arguments):
    """The user has no workers, and loadtune adds two."""
    loader = torch.utils.data.DataLoader(dataset, batch_size, **arguments)
    config = config or loadtune.Config(num_workers=2)
    return result_for(dataset, config, None, batch_size, ignore).apply(loader)
