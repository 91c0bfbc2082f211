"""What the supervisor makes of each event. No batch is read here."""

import gc
import weakref

import pytest
import torch

from loadtune import Config
from loadtune.live.environment import LiveEnvironment
from loadtune.live.options import Options
from loadtune.live.planner import Planner
from loadtune.live.supervisor import Supervisor
from loadtune.live.tuning_monitor import start_tuning
from loadtune.pipeline.events import (
    CacheStopped,
    MoveProposed,
    ReaderFailed,
    ScreenEnded,
    TimingFailed,
)
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source
from loadtune.records.findings import Hazard, finding, stay_in_process
from tests.samples import Numbers

NONE, ONE, TWO = (Config(num_workers=count) for count in range(3))
CACHED = Config(num_workers=2, sample_cache=2**20)
SHARED = stay_in_process(finding("shared-state", "The loop changes it."))
HARM = Hazard(finding("shared-file", "A file is shared."), max_workers=0)
NO_ROOM = CacheStopped(finding("cache-stopped", "There is no room.", cause="no-room"))


def fixed(config, asked=NONE, fallback=None, ignore=()):
    planner = Planner(LiveEnvironment(), Options(config, ignore=ignore), asked, LoaderResources())
    return Supervisor(config, fallback or asked, planner)


def tuned(workers=0):
    loader = torch.utils.data.DataLoader(Numbers(), 4, num_workers=workers)
    return start_tuning(loader, Source.of(loader), Options(), LiveEnvironment()).supervisor


def after(supervisor, *events):
    supervisor.events.extend(events)
    return supervisor.settings()


def codes(supervisor):
    return [note.code for note in supervisor.notes]


def test_fixed_settings_fall_back_for_good_at_a_hazard_that_is_not_ignored():
    supervisor = fixed(TWO)
    assert after(supervisor, SHARED).config == NONE and codes(supervisor) == ["shared-state"]
    assert after(fixed(TWO, ignore=("shared-state",)), SHARED).config == TWO


def test_fixed_settings_stay_if_the_hazard_does_not_cover_them():
    shallow = Hazard(SHARED.finding, max_in_flight=4, harmful=False)
    assert after(fixed(ONE, asked=TWO), shallow).config == ONE


def test_fixed_settings_get_a_second_chance_after_a_failure():
    supervisor, failure = fixed(TWO), ReaderFailed(TWO, "a worker died")
    assert after(supervisor, failure).config == TWO and codes(supervisor) == ["fell-back"]
    assert after(supervisor, failure).config == NONE


def test_harm_lowers_the_count_of_the_users_own_workers():
    assert after(fixed(TWO, asked=TWO), HARM)[:2] == (NONE, NONE)


@pytest.mark.parametrize(
    ("asked", "fallback", "expected"),
    [(NONE, NONE, NONE), (NONE, CACHED, TWO), (CACHED, CACHED, CACHED)],
    ids=["a result", "a result whose baseline was unsafe", "the user's own config"],
)
def test_a_stopped_cache_ends_only_the_settings_that_loadtune_chose(asked, fallback, expected):
    with pytest.warns(UserWarning, match="no room.*goes on with no cache"):
        assert after(fixed(CACHED, asked, fallback), NO_ROOM).config == expected


def test_a_proposal_is_taken_unless_a_hazard_came_first():
    supervisor = tuned()
    assert after(supervisor, MoveProposed(TWO, "faster"))[:2] == (TWO, NONE)
    assert [choice.reason for choice in supervisor.choices] == ["your settings", "faster"]
    assert after(tuned(), SHARED, MoveProposed(TWO, "faster")).config == NONE


@pytest.mark.parametrize("event", [SHARED, ReaderFailed(TWO, "a worker died"), TimingFailed()])
def test_tuned_settings_fall_back_at_once_and_keep_their_queued_batches(event):
    settings = after(tuned(), MoveProposed(TWO, "faster"), event)
    assert (settings.config, settings.discards) == (NONE, 0)


def test_a_verdict_of_harm_replaces_the_fallback_and_discards_queued_batches():
    supervisor = tuned(workers=2)
    supervisor.tuner.rule_out(HARM)
    settings = after(supervisor, ScreenEnded())
    assert (settings.config, settings.fallback, settings.discards) == (NONE, NONE, 1)


def test_only_the_newest_epoch_follows_a_move():
    supervisor = tuned()
    older, newer = (supervisor.start_epoch(supervisor.tuner.job.source) for _ in range(2))
    supervisor.events.append(MoveProposed(TWO, "faster"))
    assert (older.settings().config, newer.settings().config) == (NONE, TWO)


@pytest.mark.parametrize("make", [lambda: fixed(TWO), tuned], ids=["fixed", "tuned"])
def test_an_older_epoch_still_falls_back(make):
    supervisor = make()
    after(supervisor, MoveProposed(TWO, "faster"))
    older, _ = (supervisor.start_epoch(None) for _ in range(2))
    assert older.settings().config == TWO
    supervisor.events.append(SHARED)
    assert older.settings().config == NONE


def test_nothing_that_it_owns_keeps_it_alive():
    supervisor = tuned()
    after(supervisor, MoveProposed(TWO, "faster"))
    plan = supervisor.plan(supervisor.tuner.job.source, TWO)
    dropped = weakref.ref(supervisor)
    gc.disable()
    try:
        del supervisor
        assert dropped() is None and plan.reader_hooks
    finally:
        gc.enable()
