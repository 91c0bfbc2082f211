"""An iterable dataset's epoch is saved, and carried on in a loader that is made anew."""

import itertools
import json
import math
import random
import warnings

import datasets
import pytest
import torch

import loadtune
from loadtune import Config
from loadtune.system.rng import RngState
from tests.conftest import FIXTURE
from tests.helpers import draw_all, seed_all
from tests.live.test_resume import joined, rest_of, saved_after, stored
from tests.passes import ROWS, SHUFFLED, STREAMS
from tests.samples import Stream

pytestmark = pytest.mark.filterwarnings("error:loadtune")


class Bookmarked(torch.utils.data.IterableDataset):
    """Its shards are uneven, and each pass has other numbers."""

    def __init__(self, log=None):
        self.passes = 0
        self.given = 0
        self.log = log

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        own = [n for n in range(21) if not info or (n > 6) % info.num_workers == info.id]
        for number in own[self.given :]:
            self.given += 1
            if self.log:
                with open(self.log, "a") as file:
                    file.write(f"{number}\n")
            yield number + 100 * self.passes
        self.passes += 1
        self.given = 0

    def state_dict(self):
        return {"passes": self.passes, "given": self.given}

    def load_state_dict(self, state):
        self.passes = state["passes"]
        self.given = state["given"]


def hugging_face_stream():
    rows = datasets.Dataset.from_dict({"n": list(range(21))})
    return rows.to_iterable_dataset(num_shards=2).map(lambda row: {"n": row["n"] + 1})


def numbers(rows):
    return torch.tensor([row["n"] if isinstance(row, dict) else row for row in rows])


def loader_for(dataset, workers=0, persistent=False, **arguments):
    config = Config(num_workers=workers, persistent_workers=persistent)
    return loadtune.DataLoader(dataset, 3, collate_fn=numbers, **{"config": config} | arguments)


def two_epochs(make, stops):
    seen = []
    state = {}
    epoch = 0

    def train(loader, start):
        for number in range(start, 2):
            yield from ((number, batch.tolist()) for batch in loader)
            yield number + 1, None

    for stop in [*stops, None]:
        loader = make()
        loader.load_state_dict(state)
        training = train(loader, epoch)
        for reached, batch in itertools.islice(training, stop):
            if batch:
                seen.append(batch)
            epoch = max(reached, len(joined(seen)) // 21)
        state = stored(loader.state_dict())
        loader.close()
    return seen


@pytest.mark.parametrize("make", [Bookmarked, hugging_face_stream])
def test_with_no_workers_it_resumes_anywhere_through_its_own_state(make):
    stock = torch.utils.data.DataLoader(make(), 3, collate_fn=numbers)
    whole = [batch.tolist() for _ in range(2) for batch in stock]
    for stops in [*([stop] for stop in range(12)), [2, 0, 3, 3, 1]]:
        assert two_epochs(lambda: loader_for(make()), stops) == whole, stops


@pytest.mark.fork
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("make", [Bookmarked, hugging_face_stream])
def test_each_worker_resumes_through_its_own_state(make, persistent):
    arguments = {"num_workers": 2, "persistent_workers": persistent, "collate_fn": numbers}
    stock = torch.utils.data.DataLoader(make(), 3, **arguments)
    whole = [batch.tolist() for _ in range(2) for batch in stock]
    del stock
    # An epoch has 8 batches, and its end is the ninth event. An uneven shard runs out after 6.
    for stops in ([1, 2, 3, 2], [9], [7, 0, 3, 1]):
        assert two_epochs(lambda: loader_for(make(), 2, persistent), stops) == whole, stops


def test_only_each_workers_last_batch_is_read_again(tmp_path):
    state, seen, rest = saved_after(3, loader_for(Bookmarked(), 2, config=None, num_workers=2))
    assert rest_of(loader_for(Bookmarked(tmp_path / "log"), 2), state) == rest
    read = sorted(map(int, (tmp_path / "log").read_text().split()))
    assert read == sorted(joined(seen[1:] + rest))


@pytest.mark.parametrize("workers", [0, 2])
def test_with_no_state_of_its_own_it_is_skipped_with_a_warning(workers):
    state, _, rest = saved_after(3, loader_for(Stream(21, shards=2), workers))
    with pytest.warns(UserWarning, match="first 3 batches were read again and skipped"):
        assert rest_of(loader_for(Stream(21, shards=2), workers), state) == rest


def test_at_another_count_the_epoch_ends_with_the_count_that_decided_its_order():
    state, _, rest = saved_after(3, loader_for(Bookmarked(), 2))
    loader = loader_for(Bookmarked(), 0)
    with pytest.warns(UserWarning, match="ends with 2 and the next has 0"):
        assert rest_of(loader, state) == rest
    assert torch.cat(list(loader)).tolist() == list(range(21))


def test_a_state_after_the_last_batch_starts_the_next_epoch():
    state, seen, _ = saved_after(7, loader_for(Stream(21)))
    assert rest_of(loader_for(Stream(21)), state) == seen


RESUMABLE = {name: make for name, make in STREAMS.items() if name != "carries on"} | SHUFFLED


def stream_job(make, workers, stops, restores=True):
    """Two epochs, whose loop draws too. It is killed `stops[i]` batches into run i."""
    warnings.filterwarnings("ignore", "loadtune: to resume this iterable dataset, its first")
    seed_all(0)
    seen = []
    epoch = 0
    checkpoint = None
    for run, stop in enumerate([*stops, None]):
        loader = loader_for(make(), workers, persistent=workers > 0)
        if checkpoint is not None:
            seed_all(100 + run)
            loader.load_state_dict(checkpoint[0])
            if restores:
                checkpoint[1].restore()
        passes = (batch for _ in range(epoch, 2) for batch in loader)
        for batch in itertools.islice(passes, stop):
            seen.append((batch.tolist(), draw_all()))
        epoch = sum(len(batch) for batch, _ in seen) // ROWS
        checkpoint = stored(loader.state_dict()), RngState()
        loader.close()
    return seen


@pytest.mark.parametrize("name", RESUMABLE)
def test_any_stream_resumes_anywhere_with_the_same_batches_and_draws(name):
    whole = stream_job(RESUMABLE[name], 0, [])
    assert sorted(joined(batch for batch, _ in whole)) == sorted([*range(ROWS)] * 2)
    for stops in [*([stop] for stop in range(10)), [1, 0, 1, 2, 3]]:
        assert stream_job(RESUMABLE[name], 0, stops) == whole, stops


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.fork)])
@pytest.mark.parametrize("name", RESUMABLE)
def test_each_sample_comes_once_even_if_no_generator_is_restored(name, workers):
    seen = joined(batch for batch, _ in stream_job(RESUMABLE[name], workers, [3, 1, 4], False))
    assert sorted(seen[:ROWS]) == sorted(seen[ROWS:]) == list(range(ROWS))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.fork)])
def test_a_hugging_face_shuffle_buffer_is_made_again(workers):
    def make():
        rows = datasets.Dataset.from_dict({"n": list(range(60))}).to_iterable_dataset(num_shards=4)
        return loader_for(rows.shuffle(seed=1, buffer_size=8), workers)

    for had in (5, 19):
        state, seen, rest = saved_after(had, make())
        loader = make()
        assert rest_of(loader, state) == rest
        assert [batch.tolist() for batch in loader] == seen + rest


def test_a_stream_draws_as_under_torch_until_the_loop_draws_from_the_same_generator():
    def batches(kind):
        seed_all(0)
        loader = kind(SHUFFLED["buffer on random"](), 3)
        return [(batch.tolist(), torch.rand(1).item()) for _ in range(2) for batch in loader]

    assert batches(loadtune.DataLoader) == batches(torch.utils.data.DataLoader)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_opened", [False, True])
def test_a_streams_state_is_saved_before_its_first_batch(workers, is_opened):
    dataset = Bookmarked()
    dataset.passes = 2
    loader = loader_for(dataset, workers)
    batches = iter(loader) if is_opened else loader
    state = stored(loader.state_dict())
    assert rest_of(loader_for(Bookmarked(), workers), state) == [b.tolist() for b in batches]


def test_a_state_in_the_iterator_spares_reading_again():
    state, _, rest = saved_after(3, loader_for(STREAMS["state in its iterator"]()))
    dataset = STREAMS["state in its iterator"]()
    assert rest_of(loader_for(dataset), state) == rest and dataset.reads == 3 + len(joined(rest))


def test_noise_that_cannot_be_made_again_is_no_reason_to_distrust_a_state(tmp_path):
    def make(log=None):
        def collate(rows):
            return {"n": torch.tensor(rows), "noise": random.SystemRandom().random()}

        return loadtune.DataLoader(Bookmarked(log), 3, collate_fn=collate, config=Config())

    first = make()
    batches = iter(first)
    assert len(list(itertools.islice(batches, 4))) == 4
    second = make(tmp_path / "log")
    second.load_state_dict(first.state_dict())
    assert joined(batch["n"].tolist() for batch in second) == list(range(12, 21))
    assert min(map(int, (tmp_path / "log").read_text().split())) == 9


def test_a_stream_that_has_changed_is_found_out():
    class Reversed(Bookmarked):
        def __iter__(self):
            return (50 - number for number in super().__iter__())

    state, _, rest = saved_after(3, loader_for(Bookmarked()))
    with pytest.warns(UserWarning, match="did not give the batch that it gave before"):
        assert len(rest_of(loader_for(Reversed()), state)) == len(rest)


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("size", [3, 4])
def test_a_stream_that_was_saved_at_its_last_batch_does_not_give_that_epoch_again(epoch, size):
    def make():
        return loadtune.DataLoader(hugging_face_stream(), size, collate_fn=numbers, config=Config())

    first = make()
    first.dataset.set_epoch(epoch)
    state, seen, _ = saved_after(math.ceil(21 / size), first)
    second = make()
    second.load_state_dict(state)
    second.dataset.set_epoch(epoch)
    assert list(second) == []
    second.dataset.set_epoch(epoch + 1)
    assert len(list(second)) == len(seen)


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_of_each_format_opens(version):
    kept = json.loads(FIXTURE.with_name(f"loader_state_{version}.json").read_text())["iterable"]
    assert rest_of(loader_for(Bookmarked(), 2), kept["state"]) == kept["rest"]
