"""When a transport calls its reader's hooks, and what it does with their answers."""

import numpy as np
import pytest
import torch

import loadtune
from loadtune import Config
from loadtune.pipeline.hooks import Action, ReaderHook
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.readers.session import PersistentReader
from loadtune.pipeline.source import Source
from loadtune.pipeline.transport import Timeouts, Transport
from loadtune.state.watch import StateWatch
from tests.helpers import burn, twin
from tests.samples import Stream

NEW_READER = ["on_reader_start", "before_requests"]


class Answers(ReaderHook):
    """Notes each call, and gives each of `actions` once."""

    def __init__(self, **actions):
        self.actions, self.calls = actions, []

    def answer(self, name):
        self.calls.append(name)
        return self.actions.pop(name, Action.CONTINUE)

    def on_epoch_start(self, requests):
        return self.answer("on_epoch_start")

    def on_keys_released(self, requests):
        return self.answer("on_keys_released")

    def on_reader_start(self):
        self.answer("on_reader_start")
        return ()

    def before_requests(self):
        self.answer("before_requests")

    def on_batch(self, fetched, requests):
        return self.answer("on_batch")

    def on_reader_close(self):
        self.answer("on_reader_close")


@pytest.mark.parametrize(
    ("actions", "calls"),
    [
        ({}, [*NEW_READER, "on_keys_released"]),
        ({"on_epoch_start": Action.WAIT}, ["on_keys_released", *NEW_READER]),
        (
            {"on_keys_released": Action.RESTART},
            [*NEW_READER, "on_keys_released", "on_reader_close", *NEW_READER],
        ),
        (
            {"on_batch": Action.RESTART},
            [*NEW_READER, "on_keys_released", "on_batch", "on_reader_close", *NEW_READER],
        ),
    ],
    ids=["plain", "waits", "restarts at the first keys", "restarts at a batch"],
)
def test_every_batch_comes_once_whatever_a_hook_asks_for(actions, calls):
    hook, keys = Answers(**actions), Keys([[0, 1], [2, 3]])
    source = Source.of(torch.utils.data.DataLoader(range(4), 2))
    plan = Plan(source, Config(), reader_hooks=(hook,))
    transport = Transport(keys, plan, Timeouts(), PersistentReader())
    keys.is_held = True
    transport.start()
    keys.is_held = False
    assert [fetched.batch.tolist() for fetched in transport] == [[0, 1], [2, 3]]
    transport.close()
    assert hook.calls == ["on_epoch_start", *calls, "on_batch", "on_batch", "on_reader_close"]


class Table(torch.utils.data.Dataset):
    def __init__(self):
        self.values = np.zeros(16, dtype=np.int64)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        burn(0.002)
        return torch.tensor(self.values[index])


@pytest.mark.fork
def test_workers_that_restart_for_a_change_serve_no_stale_cache(monkeypatch):
    changes = StateWatch.changes

    def never_due(watch, paced=False):
        """As for a large array, which a paced look leaves out soon after a whole one."""
        return [] if paced else changes(watch)

    monkeypatch.setattr(StateWatch, "changes", never_due)
    dataset = Table()
    cached = Config(num_workers=1, persistent_workers=True, sample_cache=2**20)
    loader = twin(dataset, cached)
    assert sum(batch.sum() for batch in loader) == 0
    batches = iter(loader)
    dataset.values += 1
    with pytest.warns(UserWarning, match="The loop has changed dataset.values"):
        assert sum(batch.sum() for batch in batches) == 16


@pytest.mark.fork
def test_an_iterables_own_workers_send_views_as_torchs_do():
    def views(samples):
        table = torch.arange(100).view(10, 10)
        return table[:, 0], table[0]

    config = Config(num_workers=1)
    column, row = next(iter(loadtune.DataLoader(Stream(4), 4, collate_fn=views, config=config)))
    assert column.stride() == (10,) and column.data_ptr() == row.data_ptr()


def test_the_user_may_set_the_workers_of_an_iterable_with_a_config():
    loader = loadtune.DataLoader(Stream(8), 4, config=Config(num_workers=2))
    loader.num_workers = 0
    assert torch.cat(list(loader)).tolist() == list(range(8))
