"""A map-style epoch is saved, and carried on in a loader that is made anew."""

import functools
import io
import itertools
import json
import pickle
import random
import time
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

import loadtune
from loadtune import Config, LoadtuneError
from loadtune.system.rng import RngState
from simulation import simulated_job
from simulation.simulator import World
from tests.conftest import FIXTURE, python
from tests.helpers import seed_all
from tests.samples import Augmented, Numbers, Reads

pytestmark = pytest.mark.filterwarnings("error:loadtune")

SAMPLES = 22


class Shuffles:
    """Draws as it goes, from the global generators."""

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        left = list(range(SAMPLES))
        while left:
            yield left.pop(random.randrange(len(left)) * int(np.random.rand() < 0.9))


class HasGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __iter__(self):
        for _ in range(SAMPLES):
            yield int(self.rng.integers(SAMPLES))


class KnowsItsPlace:
    """As torchdata's samplers do. Nothing but its state tells its order."""

    def __init__(self):
        self.passes = 0
        self.given = 0
        self.start = 0
        self.work = 0

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.given = self.start
        self.start = 0
        for index in random.Random(self.passes).sample(range(SAMPLES), SAMPLES)[self.given :]:
            self.given += 1
            self.work += 1
            yield index
        self.passes += 1
        self.given = 0

    def state_dict(self):
        return {"passes": self.passes, "given": self.given}

    def load_state_dict(self, state):
        self.passes = state["passes"]
        self.start = state["given"]
        self.given = self.start


class KnowsItsEpoch(KnowsItsPlace):
    def state_dict(self):
        return {"passes": self.passes, "given": 0}


def generator():
    return torch.Generator().manual_seed(5)


ORDERS = {
    "in order": dict,
    "shuffled": lambda: {"shuffle": True},
    "with a generator": lambda: {"shuffle": True, "generator": generator()},
    "dropping the last": lambda: {"shuffle": True, "generator": generator(), "drop_last": True},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1] * SAMPLES, SAMPLES)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(SAMPLES), 1, 0)},
    "own shuffle": lambda: {"sampler": Shuffles()},
    "own generator": lambda: {"sampler": HasGenerator()},
    "own place": lambda: {"sampler": KnowsItsPlace()},
    "own epoch": lambda: {"sampler": KnowsItsEpoch()},
    "batch sampler": lambda: {
        "batch_size": 1,
        "batch_sampler": data.BatchSampler(Shuffles(), 4, False),
    },
}


def loader_for(order="shuffled", workers=0, dataset=None, **arguments):
    arguments = {"batch_size": 4, "config": Config(num_workers=workers)} | arguments
    return loadtune.DataLoader(dataset or Augmented(SAMPLES), **arguments | ORDERS[order]())


def joined(batches):
    return list(itertools.chain.from_iterable(batches))


def stored(state):
    """As a checkpoint holds it, and as torch.load allows by default."""
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(loader, start=0, epochs=3):
    """Yields each batch with what the loop draws for it, and then None as each epoch ends."""
    for epoch in range(start, epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            yield epoch, (batch.tolist(), torch.rand(1).item(), random.random())
        yield epoch + 1, None


def job_with_restarts(order, workers, stops):
    """The job is killed `stops[i]` events into run i, just after a checkpoint."""
    seed_all(0)
    events = []
    epoch = 0
    checkpoint = None
    for run, stop in enumerate([*stops, None]):
        loader = loader_for(order, workers[run % len(workers)])
        if checkpoint is not None:
            seed_all(run)
            loader.load_state_dict(checkpoint[0])
            checkpoint[1].restore()
        training = train(loader, epoch)
        for reached, event in itertools.islice(training, stop):
            epoch = reached
            if event is not None:
                events.append(event)
                epoch = len(events) // per_epoch(order)
        checkpoint = stored(loader.state_dict()), RngState()
        training.close()
    return events


@functools.cache
def whole_job(order):
    return job_with_restarts(order, [0], [])


def per_epoch(order):
    return 5 if order == "dropping the last" else 6


@pytest.mark.parametrize("order", ORDERS)
def test_a_job_that_is_resumed_anywhere_has_the_same_batches_and_draws(order):
    whole = whole_job(order)
    assert len(whole) == 3 * per_epoch(order)
    for stop in range(2 * per_epoch(order) + 3):
        assert job_with_restarts(order, [0], [stop]) == whole, stop


@settings(max_examples=60)
@given(st.sampled_from(list(ORDERS)), st.lists(st.integers(0, 7), max_size=5))
def test_a_resumed_loader_can_be_saved_again(order, stops):
    assert job_with_restarts(order, [0], stops) == whole_job(order)


@pytest.mark.parametrize("order", ["shuffled", "with a generator", "own generator", "own place"])
def test_the_worker_count_may_change_at_each_resume(order):
    assert job_with_restarts(order, [2, 0, 1, 0], [2, 7, 3]) == whole_job(order)


def saved_after(batches, loader):
    had = iter(loader)
    seen = [next(had).tolist() for _ in range(batches)]
    state = stored(loader.state_dict())
    return state, seen, [batch.tolist() for batch in had]


def rest_of(loader, state):
    loader.load_state_dict(state)
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("arguments", [{"config": None}, {"config": None, "num_workers": 1}])
def test_a_live_loader_resumes_too(arguments):
    state, _, rest = saved_after(2, loader_for(**arguments))
    assert rest_of(loader_for(config=None), state) == rest


def test_samples_that_the_loop_has_had_are_not_read():
    reads = []
    dataset = Reads(lambda index: reads.append(index) or index, length=SAMPLES)
    state, _, rest = saved_after(4, loader_for(dataset=dataset))
    reads.clear()
    assert rest_of(loader_for(dataset=dataset), state) == rest
    assert reads == joined(rest)


def test_a_sampler_that_knows_its_place_is_not_run_from_its_start():
    state, _, rest = saved_after(5, loader_for("own place"))
    loader = loader_for("own place")
    assert rest_of(loader, state) == rest
    assert loader.sampler.work <= 4 + 2


def test_under_threads_the_remaining_samples_are_the_same():
    threads = {"dataset": Numbers(SAMPLES), "config": Config(threads=2)}
    state, _, rest = saved_after(2, loader_for(**threads))
    assert rest_of(loader_for(**threads), state) == rest


def test_batches_that_come_out_of_order_are_neither_lost_nor_repeated(tmp_path):
    def read(index):
        while index == 0 and not (tmp_path / "saved").exists():
            time.sleep(0.005)
        return index

    arguments = {"dataset": Reads(read, length=SAMPLES), "in_order": False}
    loader = loader_for("in order", 2, **arguments)
    batches = iter(loader)
    seen = [next(batches).tolist() for _ in range(2)]
    state = stored(loader.state_dict())
    (tmp_path / "saved").touch()
    loader.close()
    rest = rest_of(loader_for("in order", 0, **arguments), state)
    assert rest[0] == [0, 1, 2, 3]
    assert sorted(joined(seen + rest)) == list(range(SAMPLES))


def test_a_look_at_one_batch_inside_an_epoch_does_not_lose_the_place():
    loader = loader_for("in order", dataset=Numbers(SAMPLES))
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    next(iter(loader))
    rest = rest_of(loader_for("in order", dataset=Numbers(SAMPLES)), loader.state_dict())
    assert rest == [batch.tolist() for batch in batches]


def test_an_iterator_that_is_dropped_unused_does_not_use_up_the_state():
    state, _, rest = saved_after(2, loader_for())
    loader = loader_for()
    loader.load_state_dict(state)
    iter(loader)
    assert [batch.tolist() for batch in loader] == rest


def test_nor_does_it_change_the_epoch_after_one_that_was_saved_at_its_end():
    whole = loader_for("with a generator")
    state, _, _ = saved_after(6, whole)
    loader = loader_for("with a generator")
    loader.load_state_dict(state)
    iter(loader)
    for _ in range(2):
        assert torch.equal(torch.cat(list(loader)), torch.cat(list(whole)))


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_loop_that_stops_at_len_has_the_same_later_epochs(epochs):
    def make():
        return loader_for("with a generator", dataset=Numbers(24))

    whole = make()
    for _ in range(epochs):
        batches = iter(whole)
        assert len(list(itertools.islice(batches, 6))) == 6
    if epochs == 1:
        del batches
    assert rest_of(make(), whole.state_dict()) == [batch.tolist() for batch in whole]


def test_a_loop_that_goes_on_to_a_later_epoch_gets_all_of_it():
    state, _, _ = saved_after(2, loader_for("distributed"))
    loader = loader_for("distributed", dataset=Numbers(SAMPLES))
    loader.load_state_dict(state)
    loader.sampler.set_epoch(1)
    assert torch.cat(list(loader)).tolist() == list(loader.sampler)


class Unsized:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(24), 24))


class CountsItsOwnEpochs(Unsized):
    def __iter__(self):
        yield from super().__iter__()
        self.epoch += 1


def with_epochs(kind):
    sampler = data.DistributedSampler(range(24), 1, 0) if kind == "distributed" else kind()
    return loadtune.DataLoader(Numbers(24), 4, sampler=sampler, config=Config())


@pytest.mark.parametrize("saves", [1, 2])
@pytest.mark.parametrize("epoch", [0, 2])
@pytest.mark.parametrize("kind", ["distributed", Unsized])
def test_a_loop_that_comes_back_to_a_finished_epoch_gets_none_of_it(kind, epoch, saves):
    first = with_epochs(kind)
    first.sampler.set_epoch(epoch)
    state, _, _ = saved_after(6, first)
    for _ in range(saves):
        loader = with_epochs(kind)
        loader.load_state_dict(state)
        state = stored(loader.state_dict())
    loader.sampler.set_epoch(epoch)
    assert list(loader) == [] and "set_epoch" not in vars(loader.sampler)
    for each in (first, loader):
        each.sampler.set_epoch(epoch + 1)
    assert torch.equal(torch.cat(list(loader)), torch.cat(list(first)))


@pytest.mark.parametrize("kind", ["distributed", Unsized, CountsItsOwnEpochs])
def test_a_loop_that_never_sets_the_epoch_gets_the_next(kind):
    first = with_epochs(kind)
    list(first)
    state, _, _ = saved_after(6, first)
    loader = with_epochs(kind)
    assert rest_of(loader, state) == [batch.tolist() for batch in first]
    assert "set_epoch" not in vars(loader.sampler)


def test_an_epoch_that_is_set_after_iter_is_given_whole():
    first = with_epochs("distributed")
    first.sampler.set_epoch(2)
    loader = with_epochs("distributed")
    loader.load_state_dict(saved_after(6, first)[0])
    batches = iter(loader)
    loader.sampler.set_epoch(3)
    assert torch.cat(list(batches)).tolist() == list(loader.sampler)


class Curriculum(Numbers):
    level = 0

    def read(self, index):
        return index + self.level

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


def test_a_datasets_own_state_is_used():
    dataset = Curriculum(SAMPLES)
    dataset.level = 100
    state, _, rest = saved_after(2, loader_for(dataset=dataset))
    assert rest_of(loader_for(workers=1, dataset=Curriculum(SAMPLES)), state) == rest


def on_rank(monkeypatch, rank, **arguments):
    monkeypatch.setattr("loadtune.live.resume.checkpoint.own_rank", lambda: rank)
    seed_all(rank)
    return loadtune.DataLoader(Numbers(48), 4, config=Config(), **arguments)


def test_any_rank_can_load_one_ranks_state(monkeypatch):
    samplers = [data.DistributedSampler(range(48), 2, rank) for rank in (0, 1, 1)]
    for sampler in samplers[:2]:
        sampler.set_epoch(3)
    state, _, _ = saved_after(2, on_rank(monkeypatch, 0, sampler=samplers[0]))
    rest = rest_of(on_rank(monkeypatch, 1, sampler=samplers[2]), state)
    assert joined(rest) == list(samplers[1])[8:]


def test_ranks_that_differ_only_in_their_seeds_do_not_all_read_the_same(monkeypatch):
    state, _, rest = saved_after(2, on_rank(monkeypatch, 0, shuffle=True))
    other = rest_of(on_rank(monkeypatch, 1, shuffle=True), state)
    assert len(other) == len(rest) and other != rest


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state, "the number of samples was 22, and is 24"),
        (lambda state: {"_num_yielded": 2}, "not saved by a loadtune.DataLoader"),
        (lambda state: state | {"format_version": 99}, "upgrade loadtune"),
        (lambda state: state | {"epochs": "one"}, "damaged"),
    ],
)
def test_a_state_that_does_not_fit_warns_and_the_epoch_starts_afresh(change, cause):
    state, _, _ = saved_after(2, loader_for())
    loader = loader_for(dataset=Numbers(24))
    with pytest.warns(UserWarning, match=cause):
        loader.load_state_dict(change(state))
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(24))


def test_a_sampler_that_cannot_give_its_order_again_is_found_out():
    class Unrepeatable:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(400), 400))

    def make():
        return loadtune.DataLoader(Numbers(400), 8, sampler=Unrepeatable(), config=Config())

    state, _, _ = saved_after(2, make())
    with pytest.warns(UserWarning, match="does not give the order"):
        assert sorted(joined(rest_of(make(), state))) == list(range(400))


def test_an_empty_state_is_that_of_a_loader_that_had_none():
    assert len(rest_of(loader_for(), {})) == 6


def test_what_is_no_state_at_all_is_refused():
    with pytest.raises(LoadtuneError, match="not a str"):
        loader_for().load_state_dict("checkpoint.pt")


def test_saving_never_raises():
    dataset = Curriculum(SAMPLES)
    dataset.state_dict = lambda: 1 / 0
    state = loader_for(dataset=dataset).state_dict()
    with pytest.warns(UserWarning, match="saving it had failed .ZeroDivisionError"):
        assert len(rest_of(loader_for(), state)) == 6


def test_saving_and_loading_draw_nothing():
    seed_all(0)
    loader = loader_for("own shuffle")
    batches = iter(loader)
    next(batches)
    before = pickle.dumps((torch.get_rng_state().tolist(), random.getstate()))
    resumed = loader_for("own shuffle")
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert len(list(resumed)) == 5
    assert pickle.dumps((torch.get_rng_state().tolist(), random.getstate())) == before


@pytest.mark.slow
def test_keys_that_are_text_resume_in_another_process(script, tmp_path):
    path = script("""
        import json, sys, loadtune
        names = {f"file-{n}": n for n in range(8)}
        loader = loadtune.DataLoader(names, 2, sampler=list(names), config=loadtune.Config())
        loader.load_state_dict(json.loads(sys.argv[1]))
        print(next(iter(loader)).tolist(), json.dumps(loader.state_dict()), sep="\\n")
    """)
    state = python(path, "{}", env={"PYTHONHASHSEED": "1"}).stdout.splitlines()[1]
    done = python(path, state, env={"PYTHONHASHSEED": "2"})
    assert (done.stdout.splitlines()[0], done.stderr) == ("[2, 3]", "")


def tuned_from(state):
    """Runs a simulated job that waits for its data. Gives its first move, and its last state."""
    states = []

    def loop(job):
        loader = job.loader()
        loader.load_state_dict(state)
        for batch in itertools.islice(loader, 200):
            job.step(batch)
        states.append(stored(loader.state_dict()))

    world = World(cores=8, cpu=0.05, read=0.0, step=0.01, batches=2000)
    _, first_move, *_ = simulated_job.run(world, loop).result.to_dict()["choices"]
    return first_move, states[0]


def test_the_state_keeps_what_tuning_has_learnt_for_the_same_kind_of_machine():
    move, state = tuned_from({})
    assert move["config"]["num_workers"] and "earlier loader" not in move["reason"]
    move, _ = tuned_from(state)
    assert "earlier loader" in move["reason"]
    elsewhere = json.loads(state["tuning"]) | {"setting": "another machine"}
    move, _ = tuned_from(state | {"tuning": json.dumps(elsewhere)})
    assert "earlier loader" not in move["reason"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_of_each_format_opens(version):
    kept = json.loads(FIXTURE.with_name(f"loader_state_{version}.json").read_text())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rest = rest_of(loader_for("with a generator", config=None), kept["map-style"]["state"])
    assert np.allclose(joined(rest), joined(kept["map-style"]["rest"]), rtol=0, atol=1e-6)
