"""A space caches its candidates, so every change to it must show in them."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import loadtune
from loadtune import Config
from loadtune.records.findings import finding, stay_in_process
from loadtune.records.record import Trial
from simulation.simulated_trials import space_for
from simulation.simulator import MIB, World

WORLD = World(cores=8, cpu=0.1, read=0.0, step=0.01, epochs=3, memory=2000 * MIB)
HAZARD = stay_in_process(finding("shared-state", "The loop changes the dataset."))
FAILURE = Trial(config=Config(num_workers=4), error="it died")


def most_workers(space):
    return max(config.num_workers for config in space.allowed())


@pytest.mark.parametrize(
    ("change", "most"),
    [
        (lambda space: space.set_work(replace(space.work, max_workers=5)), 5),
        (lambda space: space.set_machine(replace(space.machine, memory_free_bytes=250 * MIB)), 2),
        (lambda space: space.update_room(most_readers=6), 6),
        (lambda space: space.update_facts(worker_bytes=600 * MIB), 3),
        (lambda space: space.withdraw("num_workers"), 0),
        (lambda space: space.rule_out(HAZARD), 0),
        (lambda space: space.limit_to_shards(7), 7),
        (lambda space: space.learn(FAILURE), 3),
    ],
    ids=["work", "machine", "room", "facts", "withdraw", "rule_out", "shards", "failure"],
)
def test_a_change_narrows_candidates_that_were_cached(change, most):
    space = space_for(WORLD)
    assert most_workers(space) > 8
    change(space)
    assert most_workers(space) == most


def test_a_retracted_hazard_and_an_offered_lever_widen_them():
    space = space_for(WORLD)
    space.rule_out(HAZARD)
    assert most_workers(space) == 0
    space.retract(HAZARD)
    assert most_workers(space) > 8
    assert not any(config.persistent_workers for config in space.allowed())
    space.offer("persistent_workers")
    assert any(config.persistent_workers for config in space.allowed())


def test_a_change_that_changes_nothing_keeps_the_cache():
    space = space_for(WORLD)
    before = space.candidates()
    space.update_facts(worker_bytes=WORLD.worker_memory)
    space.update_room(most_readers=None)
    space.withdraw("threads")
    assert space.candidates() is before


def test_no_module_assigns_to_a_space_behind_its_cache():
    assignment = re.compile(r"(?<![a-z])space\.\w+ [-+|&]?= ")
    assert assignment.search("self._space.offered -= names")
    sources = Path(loadtune.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if assignment.search(path.read_text("utf-8"))] == []
