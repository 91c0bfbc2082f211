"""An iterable dataset's epoch is saved, and carried on in a loader that is made anew."""

import itertools
import json

import datasets
import pytest
import torch

import loadtune
from loadtune import Config
from tests.conftest import FIXTURE
from tests.live.test_resume import joined, rest_of, saved_after, stored
from tests.samples import Stream

pytestmark = pytest.mark.filterwarnings("error:loadtune")


class Bookmarked(torch.utils.data.IterableDataset):
    """Its shards are uneven, and each pass has other numbers."""

    def __init__(self, log=None):
        self.passes, self.given, self.log = 0, 0, log

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        own = [n for n in range(21) if not info or (n > 6) % info.num_workers == info.id]
        for number in own[self.given :]:
            self.given += 1
            if self.log:
                with open(self.log, "a") as file:
                    file.write(f"{number}\n")
            yield number + 100 * self.passes
        self.passes, self.given = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "given": self.given}

    def load_state_dict(self, state):
        self.passes, self.given = state["passes"], state["given"]


def hugging_face_stream():
    rows = datasets.Dataset.from_dict({"n": list(range(21))})
    return rows.to_iterable_dataset(num_shards=2).map(lambda row: {"n": row["n"] + 1})


def numbers(rows):
    return torch.tensor([row["n"] if isinstance(row, dict) else row for row in rows])


def loader_for(dataset, workers=0, persistent=False, **arguments):
    config = Config(num_workers=workers, persistent_workers=persistent)
    return loadtune.DataLoader(dataset, 3, collate_fn=numbers, **{"config": config} | arguments)


def two_epochs(make, stops):
    seen, state, epoch = [], {}, 0

    def train(loader, start):
        for number in range(start, 2):
            yield from ((number, batch.tolist()) for batch in loader)
            yield number + 1, None

    for stop in [*stops, None]:
        (loader := make()).load_state_dict(state)
        training = train(loader, epoch)
        for reached, batch in itertools.islice(training, stop):
            seen += [batch] if batch else []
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
    for stops in ([], [1, 2, 3], [6], [8], [9], [10], [7, 0, 4]):
        assert two_epochs(lambda: loader_for(make(), 2, persistent), stops) == whole, stops


def test_what_the_loop_has_had_is_not_read_again(tmp_path):
    state, _, rest = saved_after(3, loader_for(Bookmarked(), 2, config=None, num_workers=2))
    assert rest_of(loader_for(Bookmarked(tmp_path / "log"), 2), state) == rest
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == sorted(joined(rest))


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


def test_a_state_of_format_1_opens():
    kept = json.loads(FIXTURE.with_name("loader_state_1.json").read_text())["iterable"]
    assert rest_of(loader_for(Bookmarked(), 2), kept["state"]) == kept["rest"]
