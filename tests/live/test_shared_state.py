"""Work leaves the user's process only while nothing flows between it and the loop."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import loadtune
from loadtune import Config
from loadtune.state.graph.walk import Graph
from loadtune.state.watch import StateWatch
from tests import stateful
from tests.helpers import always_propose, codes, finish_screen, found, hazards, screen, tune, twin
from tests.live.test_same_batches import Scripted, steered
from tests.samples import Numbers, Reads
from tests.stateful import CHANGES, HARMLESS, PILING, Uses, Writes


def run(loader, change=lambda: None, at=2, epochs=1):
    """Whether a worker made each sample, and the samples."""
    batches = []
    for _ in range(epochs):
        for batch in loader:
            batches.append(batch)
            if len(batches) == at:
                change()
    rows = torch.cat(batches)
    return rows[:, 0].bool().tolist(), rows[:, 1:].tolist()


@pytest.fixture(autouse=True)
def fresh_globals(monkeypatch):
    monkeypatch.setattr(stateful, "NOTES", [])
    monkeypatch.setattr(stateful, "READS", 0)


@pytest.mark.fork
@pytest.mark.parametrize("what", CHANGES)
def test_a_change_by_the_loop_reaches_the_very_next_batch(what):
    def samples(make):
        with pytest.MonkeyPatch.context() as patch:
            loader = make(dataset := Uses(length=24))
            return loader, run(loader, lambda: CHANGES[what](dataset, patch))

    loader, (in_worker, ours) = samples(partial(twin, config=Config(num_workers=1)))
    assert ours == samples(lambda dataset: DataLoader(dataset, 4))[1][1]
    # A change to one sample's data is seen when that sample is due.
    assert sum(in_worker) == (16 if what == "one value of a large array" else 8)
    assert "The loop changes" in found(loader.result, "shared-state").message


def test_threads_and_a_batch_copied_ahead_see_the_change_too(fake_gpu, monkeypatch):
    def sizes(loader):
        return [row[0] for row in run(loader, lambda: setattr(loader.dataset, "size", 2))[1]]

    monkeypatch.setattr("loadtune.pipeline.switching.SwitchingTransport.is_ready", lambda _: True)
    ahead = Config(threads=2, pin_memory=True, device_prefetch=True)
    with pytest.warns(UserWarning, match="needs a CUDA device"):
        result = twin(Uses(length=24), ahead).result
    loader = result.apply(DataLoader(Uses(length=24), 4), device="cuda")
    assert sizes(loader) == sizes(twin(Uses(length=24), Config(threads=2))) == [1] * 8 + [2] * 16
    assert len(fake_gpu.copies) == 7, "one batch was copied ahead, and dropped"


@pytest.mark.fork
@pytest.mark.parametrize("persistent", [False, True])
def test_what_reading_does_not_use_or_gets_anew_each_epoch_keeps_the_workers(persistent):
    dataset = Uses(length=16)
    loader = twin(dataset, Config(num_workers=2, persistent_workers=persistent))

    def unrelated():
        dataset.options.step += 1
        stateful.labels = object()
        dataset.losses, dataset.table["size"] = [0.5], int(1.0)

    def after_the_last_batch():
        dataset.size += 1

    for size, change, at in ((1, unrelated, 2), (1, after_the_last_batch, 4), (2, unrelated, 1)):
        in_worker, samples = run(loader, change, at)
        assert all(in_worker) and {row[0] for row in samples} == {size}


def test_a_global_that_a_spawned_worker_would_miss(monkeypatch):
    monkeypatch.setattr(stateful, "SCALE", 7)
    loader = twin(Uses(length=8), Config(num_workers=1))
    loader._loadtune_context = "spawn"
    assert {row[11] for row in run(loader)[1]} == {7}
    assert "SCALE" in found(loader.result, "shared-state").message


@pytest.mark.fork
@pytest.mark.parametrize("rarely", [False, True], ids=["always", "once"])
@pytest.mark.parametrize("how", PILING)
def test_what_reading_piles_up_is_all_there_for_the_loop(how, rarely):
    expected = Writes(how, rarely)
    run(DataLoader(expected, 4))
    state = expected.state()
    stateful.NOTES, stateful.READS = [], 0
    in_worker, _ = run(twin(dataset := Writes(how, rarely), Config(num_workers=1)))
    assert dataset.state() == state
    assert sum(in_worker) == (20 if rarely else 0)


@pytest.mark.fork
@pytest.mark.parametrize("rarely", [False, True], ids=["always", "once"])
@pytest.mark.parametrize("how", HARMLESS)
def test_scratch_set_up_and_caches_keep_the_workers(how, rarely):
    # A buffer that one sample alone writes cannot be told from a note about that sample.
    is_doubtful = rarely and how == "reuses_buffer"
    in_worker, samples = run(twin(Writes(how, rarely), Config(num_workers=1)))
    assert all(in_worker) != is_doubtful and samples == run(DataLoader(Writes(how, rarely), 4))[1]


@pytest.mark.fork
def test_a_cache_of_whole_samples_keeps_the_workers():
    cache = {}
    loader = twin(Reads(lambda index: cache.setdefault(index, torch.ones(2)), length=16))
    assert len(list(loader)) == 4 and cache == {} and codes(loader.result) == []


@pytest.mark.fork
def test_a_rare_count_is_seen_beside_scratch_in_one_dict():
    notes = {"last": 0, "corrupt": 0}

    def read(index):
        notes["last"] = index
        notes["corrupt"] += index == 21
        return index

    assert len(list(twin(Reads(read, length=32)))) == 8 and notes["corrupt"] == 1


@pytest.mark.fork
@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_a_batch_in_a_reused_buffer_is_not_made_ahead(make):
    buffer = make((4, 32))

    def collate(samples):
        buffer[:, 0] = torch.tensor(samples)
        return buffer[: len(samples)]

    assert hazards(screen(Numbers(4), collate_fn=lambda s: collate((s * 4)[:4]))) == {
        "shared-state"
    }
    seen = [batch[:, 0].tolist() for batch in twin(Numbers(16), collate_fn=collate)]
    assert np.ravel(seen).tolist() == list(range(16))


@pytest.mark.fork
def test_a_collate_fn_may_keep_its_last_batch():
    def collate(samples):
        nonlocal last
        return (last := torch.tensor(samples))

    last, loader = None, twin(Numbers(16), collate_fn=collate)
    assert len(list(loader)) == 4 and last is None and codes(loader.result) == []


class Quiet(Writes):
    def read(self, index):
        return super().read(index)[1:]


@pytest.mark.fork
@pytest.mark.parametrize("how", ["counts", "notes_by_key", "marks", "keeps_last_draw", "caches"])
def test_the_screen_tells_them_apart_too(how):
    verdict = screen(Quiet(how))
    assert hazards(verdict) == ({"shared-state"} if how in PILING else set())
    assert verdict.traits.caches == (how == "caches")
    assert not any(hazard.harmful for hazard in verdict.hazards)


@pytest.mark.fork
def test_a_collate_fn_is_screened_like_the_dataset():
    sizes, generator = [], np.random.default_rng(0)

    def whole_batches_only(samples):
        sizes.append(np.reshape(samples, (2, 32)).shape)

    assert hazards(screen(Numbers(), batch_size=64, collate_fn=whole_batches_only)) == {
        "shared-state"
    }
    mixed = screen(Numbers(), collate_fn=lambda samples: generator.permutation(samples))
    assert hazards(mixed) == {"private-generator"} and sizes == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrap", [torch.jit.script, partial(torch.compile, backend="eager")])
def test_the_weights_of_a_wrapped_model_are_watched(wrap):
    model = torch.nn.Linear(1, 1)
    watch = StateWatch(Graph({"model": wrap(model)}))
    assert watch.changes() == []
    model.weight.data += 1
    assert watch.changes()


class Labelled(Numbers):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.model = torch.nn.Linear(1, 1)

    def read(self, index):
        return self.model(torch.ones(1)).detach()


@pytest.mark.fork
def test_a_dataset_that_uses_the_model_is_never_moved(monkeypatch):
    dataset = Labelled(length=24, wait=0.004)
    result = tune(dataset, model=dataset.model, epochs=50)
    assert result.config.num_workers == 0
    assert found(result, "shared-state").severity == "warning"
    always_propose(monkeypatch, Config(num_workers=2))
    loader = loadtune.DataLoader(dataset, 4)
    # No move is made before the verdict, so one more epoch follows it.
    for _ in range(2):
        for labels in loader:
            assert torch.equal(labels[0], dataset.read(0))
            dataset.model.bias.data += 1
        finish_screen(loader)
    assert "shared-state" in codes(loader.result)
    assert len(loader.result.to_dict()["choices"]) == 1


@pytest.mark.fork
def test_workers_that_the_user_asked_for_miss_a_change_as_torchs_do(no_moves):
    for arguments in ({"num_workers": 2}, {"config": Config(num_workers=2)}):
        dataset = Uses(length=32)
        batches = iter(loadtune.DataLoader(dataset, 2, **arguments))
        dataset.size = 2
        in_worker, samples = run(batches)
        assert all(in_worker) and {row[0] for row in samples} == {1}


@pytest.mark.fork
def test_the_user_has_the_last_word():
    dataset = Writes("counts")
    assert all(run(twin(dataset, ignore="shared-state"))[0]) and dataset.count == 0


class Curriculum(torch.utils.data.Sampler):
    level = 0

    def __iter__(self):
        for self.turn in range(40):
            yield self.level


@pytest.mark.fork
def test_a_sampler_that_the_loop_feeds_goes_back_to_being_read_on_demand():
    sampler, seen = Curriculum(), []
    loader = twin(Reads(lambda index: index), batch_size=1, sampler=sampler)
    assert len(list(loader)) == 40 and "shared-state" not in codes(loader.result)
    for batch in loader:
        seen.append(batch.item() == sampler.level)
        sampler.level += 1
    assert all(seen[8:]) and "sampler" in found(loader.result, "shared-state").message


@pytest.mark.fork
def test_workers_started_in_mid_epoch_get_other_seeds():
    dataset = Reads(lambda index: torch.utils.data.get_worker_info().seed)
    script = Scripted({8: Config(num_workers=2), 24: Config(num_workers=1)}, Config(num_workers=1))
    with steered(script):
        assert len(set(loadtune.DataLoader(dataset, None))) == 4
