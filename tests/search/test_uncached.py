"""A cache that is allowed but not used gets a finding, with advice that fits the cause."""

from dataclasses import replace

import pytest
import torch

import loadtune
from loadtune import Config, levers
from loadtune.levers.lever import Job
from loadtune.pipeline.source import Source
from loadtune.records.findings import Hazard, finding
from loadtune.records.record import Machine, Savings, Work
from loadtune.result import record_of
from loadtune.search.explain.notes import cache_finding
from tests.helpers import flat, tensors
from tests.samples import Numbers

PLACE = "[bold]<i>data.py:7: x = y[/i] < 1"
FITS = Savings(plain=0.01, miss=0.01, hit=0.001, kept_bytes=2**20, place=PLACE)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


def space_for(dataset=None, savings=FITS, **work):
    source = Source.of(torch.utils.data.DataLoader(dataset or Numbers(8), 4))
    work = {
        "iterable": source.iterable,
        "epochs": 10,
        "epoch_batches": 2,
        "allow": ("sample_cache",),
    } | work
    machine = Machine(cores=2, host_cores=2, start_method="fork", memory_free_bytes=2**34)
    space = levers.space_for(Job(source), Work(dataset="Any", **work), machine, Config())
    space.update_facts(savings=savings)
    return space


def ruled_out():
    space = space_for()
    space.rule_out(Hazard(finding("order-dependent", "Samples drift."), max_workers=0))
    return space


def misfit(cause):
    return space_for(savings=Savings(why_not_kept="of this", cause=cause, place=PLACE))


@pytest.mark.parametrize(
    ("make", "message", "advice"),
    [
        (lambda: misfit("draws"), "of this", "Move that random call"),
        (lambda: misfit("output"), "of this", "last step"),
        (lambda: misfit("neighbours"), "of this", "collate_fn"),
        (ruled_out, "[order-dependent] rules it out", "Fix that first"),
        (lambda: space_for(epochs=1), "only one epoch", "Nothing"),
        (lambda: space_for(epochs=None), "one epoch was scored", "Pass epochs"),
        (lambda: space_for(max_cache=1000), "no room", "max_cache"),
        (space_for, "would not make this job faster", "Nothing"),
    ],
)
def test_each_cause_has_its_own_words(make, message, advice):
    note = cache_finding(make(), 0.0)
    assert note.code == "not-cached" and message in note.message and PLACE in note.message
    assert advice in note.advice


def test_a_dataset_that_does_not_fit_is_told_so_before_anything_is_tried():
    stream = cache_finding(space_for(Stream(), None), None)
    assert "has no index" in stream.message and "def __iter__" in stream.message
    assert cache_finding(space_for(tensors(), None), None).advice == "Nothing to do."


def test_nothing_is_said_while_the_choice_is_open_or_if_it_was_not_allowed():
    assert cache_finding(space_for(), None) is None
    assert cache_finding(space_for(Stream(), allow=()), 0.0) is None


def test_the_users_line_stays_text(tmp_path):
    record = record_of(loadtune.DataLoader(Numbers(8), 4).result)
    result = loadtune.Result(replace(record, findings=(cache_finding(misfit("draws"), 0.0),)))
    assert PLACE in flat(result)
    assert "[bold]&lt;i&gt;data.py:7" in result._repr_html_()
