"""Random loops get from loadtune's loader exactly what they get from torch's with no workers."""

import random
import threading
import warnings
from functools import cache, partial
from itertools import count, islice

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils import data

import loadtune
from loadtune import Config
from loadtune.system.process.start_methods import start_method
from tests.helpers import draw_all, result_for, seed_all, tune, twin
from tests.live.test_same_batches import LazilyRandom
from tests.passes import SAMPLERS, STREAMS
from tests.probe.helpers import tune_quickly
from tests.samples import Numbers


class Shifted(Numbers):
    shift = 0

    def read(self, index):
        return index + self.shift


class Buckets(data.Sampler):
    """Shuffles with the global generator as soon as it is asked for an iterator, or its length."""

    def __iter__(self):
        return iter(torch.randperm(14).tolist())

    def __len__(self):
        return len(list(iter(self)))


ORDERS = {
    **{
        name: lambda dataset, generator, kind=kind: {
            "batch_sampler": kind(),
            "batch_size": 1,
            "drop_last": False,
        }
        for name, kind in SAMPLERS.items()
    },
    "in turn": lambda dataset, generator: {},
    "shuffled": lambda dataset, generator: {"shuffle": True},
    "generator": lambda dataset, generator: {"shuffle": True, "generator": generator},
    "weighted": lambda dataset, generator: {
        "sampler": data.WeightedRandomSampler([1.0] * 14, 14, generator=generator)
    },
    "distributed": lambda dataset, generator: {"sampler": data.DistributedSampler(dataset, 1, 0)},
    "own": lambda dataset, generator: {"sampler": Buckets()},
}
loaders = st.tuples(st.sampled_from(list(ORDERS)), st.sampled_from([None, 3, 7]), st.booleans())
which = st.integers(0, 1)
steps = st.one_of(
    st.tuples(st.just("epoch"), which),
    st.tuples(st.just("break"), which, st.integers(1, 5)),
    st.tuples(st.just("open"), which),
    st.tuples(st.just("next"), st.integers(0, 3)),
    st.tuples(st.just("zip"), which, which),
    st.tuples(st.just("nest"), which, which),
    st.tuples(st.just("change"), which, st.integers(0, 3)),
    st.tuples(st.just("set_epoch"), which),
    st.tuples(st.just("draw")),
)


def run(make, kinds, script):
    seed_all(0)
    dataset = Shifted(14)
    generator = torch.Generator().manual_seed(1)
    both = [
        make(
            dataset,
            **{"batch_size": size, "drop_last": drops and bool(size)}
            | ORDERS[order](dataset, generator),
        )
        for order, size, drops in kinds
    ]
    return repr([play(both, dataset, script), draw_all(), torch.rand(1, generator=generator)])


def play(both, dataset, script):
    held = []
    seen = []
    for turn, (step, *numbers) in enumerate(script):
        one, other = ([both[number % 2] for number in numbers] + both)[:2]
        if step == "epoch":
            seen += one
        elif step == "break":
            seen += islice(one, numbers[1])
        elif step == "open":
            held.append(iter(one))
        elif step == "next" and held:
            seen.append(next(held[numbers[0] % len(held)], None))
        elif step == "zip":
            seen += zip(one, other, strict=False)
        elif step == "nest":
            seen += [(batch, next(iter(other), None)) for batch in islice(one, 2)]
        elif step == "change":
            for number, batch in enumerate(one):
                seen.append(batch)
                if number == numbers[1]:
                    dataset.shift += 100
        elif step == "set_epoch" and hasattr(one.sampler, "set_epoch"):
            one.sampler.set_epoch(turn)
        seen.append(draw_all() if step == "draw" else None)
    return seen


def added(config):
    """Makes loaders for a user who has no workers, to which loadtune adds `config`."""

    @cache
    def result(batch_size):
        return result_for(Shifted(14), config, batch_size=batch_size)

    def make(dataset, **arguments):
        warnings.filterwarnings("ignore", "loadtune: this result comes from another")
        return result(arguments["batch_size"]).apply(data.DataLoader(dataset, **arguments))

    return make


# Each with the number of random loops that it gets.
WAYS = {
    "live": (loadtune.DataLoader, 15),
    "added workers": (added(Config(num_workers=2)), 10),
    "added persistent workers": (added(Config(num_workers=1, persistent_workers=True)), 8),
    "added threads": (added(Config(threads=2)), 60),
}


@pytest.mark.parametrize("way", WAYS)
def test_any_loop_gets_what_torchs_loader_gives(way):
    make, examples = WAYS[way]

    @settings(max_examples=examples if start_method(None) == "fork" else 2)
    @given(st.tuples(loaders, loaders), st.lists(steps, min_size=2, max_size=6))
    def check(kinds, script):
        # Two open passes over one sampler that rewinds are each other's cursor.
        overlaps = any(step[0] in ("open", "zip", "nest") for step in script)
        assume(way == "live" or not overlaps or not any("rewinds" in kind[0] for kind in kinds))
        assert run(make, kinds, script) == run(data.DataLoader, kinds, script)

    check()


SCRIPT = [("break", 0, 1), ("break", 0, 2), ("epoch", 0), ("draw",), ("break", 0, 5), ("epoch", 0)]


@pytest.mark.parametrize("way", ["live", "added threads"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_each_kind_of_sampler_is_opened_once_a_pass_and_loses_nothing_at_a_break(name, way):
    kinds = [(name, 1, False)] * 2
    assert run(WAYS[way][0], kinds, SCRIPT) == run(data.DataLoader, kinds, SCRIPT)


@pytest.mark.parametrize("name", SAMPLERS)
def test_only_a_sampler_that_carries_its_place_over_is_kept_in_step(name):
    loader = loadtune.DataLoader(Numbers(14), batch_sampler=SAMPLERS[name]())
    list(loader)
    causes = [finding.message for finding in loader.result.findings]
    assert any("keeps its place" in cause for cause in causes) == ("carries on" in name)


def test_tuning_takes_nothing_from_a_generator_that_a_sampler_holds():
    sampler = SAMPLERS["carries on in a generator"]()
    with pytest.raises(loadtune.LoadtuneError, match="use up items"):
        tune(Numbers(14), batch_sampler=sampler)
    assert next(iter(sampler)) == [0, 1]


def run_streams(make, kinds, script):
    seed_all(0)
    both = [
        make(STREAMS[name](), size, drop_last=drops and bool(size)) for name, size, drops in kinds
    ]
    return repr([play(both, Shifted(), script), draw_all()])


streams = st.tuples(st.sampled_from(list(STREAMS)), st.sampled_from([None, 3, 7]), st.booleans())


@settings(max_examples=100)
@given(st.tuples(streams, streams), st.lists(steps, min_size=2, max_size=6))
def test_any_loop_over_a_stream_gets_what_torchs_loader_gives(kinds, script):
    assert run_streams(loadtune.DataLoader, kinds, script) == run_streams(
        data.DataLoader, kinds, script
    )


@pytest.mark.fork
@pytest.mark.parametrize("name", STREAMS)
def test_each_kind_of_stream_is_opened_once_a_pass_in_workers_too(name):
    def passes(kind, **arguments):
        loader = kind(STREAMS[name](), 3, **arguments)
        return [batch.tolist() for _ in range(2) for batch in loader]

    config = Config(num_workers=2, persistent_workers=True)
    expected = passes(data.DataLoader, num_workers=2, persistent_workers=True)
    assert passes(loadtune.DataLoader, config=config) == expected


@pytest.mark.parametrize("config", [Config(), Config(threads=2)], ids=["on demand", "read ahead"])
def test_a_break_takes_back_the_draws_that_were_made_ahead(config):
    def run(make):
        generator = torch.Generator().manual_seed(0)
        sampler = data.RandomSampler(range(99), True, 10**100, generator)
        loader = make(range(99), 16, sampler=sampler)
        return [batch.tolist() for _ in range(3) for batch in islice(loader, 3)]

    assert run(partial(loadtune.DataLoader, config=config)) == run(data.DataLoader)


def test_a_break_does_not_take_back_what_the_loop_drew_from_the_samplers_generator():
    def run(make):
        generator = torch.Generator().manual_seed(0)
        sampler = data.WeightedRandomSampler([1.0] * 99, 99, generator=generator)
        loader = make(range(99), 2, sampler=sampler)
        seen = []
        for _ in range(3):
            batches = iter(loader)
            seen += [next(batches), torch.rand(2, generator=generator), *islice(batches, 3)]
            del batches
        return torch.cat(seen).tolist()

    assert run(partial(loadtune.DataLoader, config=Config(threads=2))) == run(data.DataLoader)


def test_a_sampler_too_long_for_len_can_be_tuned():
    sampler = data.RandomSampler(range(64), True, 10**100)
    assert len(list(islice(loadtune.DataLoader(range(64), 4, sampler=sampler), 40))) == 40
    assert tune_quickly(range(64), sampler=sampler, steps=100).speedup


@pytest.mark.fork
def test_a_sampler_is_read_no_further_than_the_workers_need():
    drawn = count()
    sampler = (next(drawn) for _ in range(10**9))
    batches = iter(
        loadtune.DataLoader(Numbers(), None, sampler=sampler, config=Config(num_workers=2))
    )
    assert repr(drawn) == "count(0)"
    next(batches)
    assert next(drawn) == 2 * 2 + 1


class Endless:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


def allowed_configs(loader):
    """Lists the settings that a live loader may move to, once it has given a batch."""
    next(iter(loader))
    allowed = list(loader._loadtune.monitor.job.space.allowed())
    loader.close()
    return allowed


def test_epochs_cut_from_an_endless_sampler_keep_the_users_depth():
    class MultiEpochs(loadtune.DataLoader):
        def __len__(self):
            return 6

    batches = Endless(data.BatchSampler(data.DistributedSampler(range(24), 1, 0), 4, False))
    for own in (0, 1):
        loader = MultiEpochs(Numbers(24), batch_sampler=batches, num_workers=own)
        depths = (c.num_workers * (c.prefetch_factor or 0) for c in allowed_configs(loader))
        assert max(depths) == 2 * own


def test_the_users_persistent_workers_are_never_traded_for_fresh_ones():
    loader = loadtune.DataLoader(Numbers(), 2, num_workers=1, persistent_workers=True)
    with_workers = [config for config in allowed_configs(loader) if config.num_workers]
    assert len(with_workers) > 5 and all(config.persistent_workers for config in with_workers)
    assert twin(Numbers(), num_workers=1, persistent_workers=True).persistent_workers


@pytest.mark.parametrize("sampler", [None, LazilyRandom()], ids=["plain", "own"])
def test_from_a_background_thread_no_global_generator_is_set(sampler, monkeypatch):
    calls = []
    seen = []
    for name in ("setstate", "seed"):
        monkeypatch.setattr(random, name, calls.append)
    loader = loadtune.DataLoader(Numbers(30, wait=0.002), 3, sampler=sampler)
    thread = threading.Thread(target=lambda: seen.extend(loader))
    thread.start()
    thread.join()
    assert len(seen) == 10 and calls == []
