"""`autotune` as a user calls it. Picks are made on a simulated machine, the rest on this one."""

import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import loadtune
from loadtune.probe.trials.environment import ProbeEnvironment
from loadtune.result import record_of
from loadtune.screen.checks.verdict import Verdict
from simulation.simulated_call import call
from simulation.simulator import World
from tests.helpers import (
    assert_same,
    codes,
    counts_tried,
    flat,
    found,
    loss_of,
    result_for,
    small_model,
    tensors,
    tune,
)
from tests.outside import Journal
from tests.probe.helpers import trials_given, tune_quickly, tune_trying
from tests.samples import FailsAt, Numbers, Stream


def test_small_tensors_get_no_workers_and_the_reason():
    world = World(cores=8, cpu=0.0003, read=0.0, step=0.001, batches=29, epochs=5, plain=True)
    result, _ = call(world, model=nn.Linear(64, 10), num_workers=8)
    assert result.baseline.num_workers == 8
    assert result.loader_kwargs["num_workers"] == 0
    assert result.speedup > 1
    assert "Workers cost more than they save here" in flat(result)
    assert "compile-skipped" in codes(result)


@pytest.mark.fork
def test_every_trial_has_its_figures_and_none_for_a_missing_gpu(one_thread):
    result = tune_trying(
        tensors(256), loadtune.Config(), shuffle=True, model=nn.Linear(8, 3), num_workers=2
    )
    trials = result.to_dict()["trials"]
    assert {trial["phase"] for trial in trials} <= {"search", "confirm"} and len(trials) > 1
    for trial in trials:
        for name in ("wait_seconds", "step_seconds", "cpu_load", "memory_bytes", "job_seconds"):
            assert trial[name] > 0
        assert trial["gpu_idle"] is trial["gpu_utilisation"] is trial["gpu_memory_bytes"] is None
        assert not trial["config"]["pin_memory"]
    assert "GPU idle" not in str(result)


def test_waiting_storage_gets_many_workers():
    world = World(cores=2, cpu=0.001, read=0.128, step=0.0, batches=256, batch_size=16)
    result, _ = call(world, train_step=None)
    assert result.config.num_workers >= 4
    assert {"limit-storage", "limit-startup"} & set(codes(result))
    assert "delivery-only" in codes(result) and "batches arrive" in flat(result)
    assert 0 in counts_tried(result)


def test_a_loader_takes_its_settings_from_a_result():
    result = result_for(Numbers(64), loadtune.Config(num_workers=2), batch_size=16)
    loader = loadtune.DataLoader(Numbers(64), batch_size=16, config=result)
    assert loader.num_workers == 2
    assert torch.cat(list(loader)).tolist() == list(range(64))


def test_waiting_storage_gets_threads_only_when_allowed():
    world = World(cores=2, cpu=0.001, read=0.32, step=0.001, batches=2)
    allowed, _ = call(world, allow=("threads",))
    assert allowed.config.threads > 1
    assert "With torch's own loader" in flat(allowed)
    plain, _ = call(world)
    assert not any(trial.config.threads for trial in record_of(plain).trials)


def test_a_loader_brings_its_own_arguments():
    loader = torch.utils.data.DataLoader(tensors(), batch_size=10, drop_last=True, num_workers=1)
    result = tune_trying(loader)
    assert result.baseline == loadtune.Config(num_workers=1)
    assert result.to_dict()["work"]["epoch_batches"] == 6
    twin = result.apply(loader)
    assert isinstance(twin, loadtune.DataLoader) and twin.sampler is loader.sampler
    assert_same(list(twin), list(torch.utils.data.DataLoader(tensors(), 10, drop_last=True)))


def test_the_assumed_batch_size_and_job_length_are_said():
    with trials_given():
        result = loadtune.autotune(tensors(), max_workers=0)
    assert found(result, "assumed-batch-size").numbers == {"batch_size": 32}
    assert "One epoch was scored" in found(result, "job-length").message


@pytest.fixture
def no_screen(monkeypatch):
    """For tests of the step: the screen finds nothing, and forks nothing."""
    screening = SimpleNamespace(wait=Verdict)
    monkeypatch.setattr(ProbeEnvironment, "start_screen", lambda *_: screening)


@pytest.mark.parametrize(
    "dataset",
    [
        [torch.ones(8)] * 8,
        [(torch.ones(8), 99)] * 8,
        [{"input": torch.ones(8)}] * 8,
    ],
    ids=["tensor", "pair", "keywords"],
)
def test_usual_batches_train_without_a_step(dataset, no_screen):
    model = nn.Linear(8, 2)
    updates = Journal()
    model.weight.register_hook(lambda gradient: updates.append(1))
    tune_quickly(dataset, model=model)
    assert updates


def test_unbatched_samples_reach_the_step_as_they_are(no_screen):
    shapes = Journal()
    tune_quickly(
        [torch.ones(5)] * 6, batch_size=None, train_step=lambda _, x: shapes.append(x.shape)
    )
    assert set(shapes) == {torch.Size([5])}


def test_it_works_from_another_thread():
    results = []
    thread = threading.Thread(
        target=lambda: results.append(tune_trying(Numbers(16), num_workers=1))
    )
    thread.start()
    thread.join()
    assert results[0].to_dict()["trials"]


@trials_given()
def test_progress_is_silent_in_a_pipe_unless_asked(capfd):
    loadtune.autotune(tensors(8), max_workers=0)
    assert capfd.readouterr() == ("", "")
    loadtune.autotune(tensors(8), max_workers=0, progress=True)
    out, err = capfd.readouterr()
    assert out == "" and "trial 1, 0 workers" in err


@pytest.mark.parametrize(
    ("data", "arguments", "words"),
    [
        ([], {}, "empty"),
        (Stream(0), {}, "empty"),
        (42, {}, "int is not a dataset"),
        ((x for x in "ab"), {}, "generator is not a dataset"),
        ("photos/", {}, "not a path"),
        (Numbers, {}, "Pass an instance"),
        ({"train": [1]}, {}, "one of its splits"),
        ([1], {"batch_size": 0}, "batch_size must be"),
        ([1], {"batch_size": -2}, "batch_size must be"),
        ([1], {"budget": 0}, "budget must be"),
        ([1], {"budget": float("nan")}, "budget must be"),
        ([1], {"drop_last": True}, "drop_last=True leaves no batch"),
        (Stream(2), {"drop_last": True}, "drop_last=True leaves no batch"),
        ([1], {"num_workers": -1}, "num_workers must be"),
        ([1], {"epochs": 2, "steps": 2}, "not both"),
        ([1], {"allow": ("thread",)}, "allow takes"),
        ([1], {"num_worker": 2}, "Did you mean num_workers"),
        ([1], {"optimiser": None}, "Did you mean optimizer"),
        ([1], {"device": "abacus"}, "not a device"),
        ([1], {"step": loss_of}, "need a model"),
        ([1], {"try_compile": True}, "needs a model"),
        ([1], {"model": print}, "torch.nn.Module"),
        ([1], {"restore": [3], "train_step": print}, "state_dict"),
        ([1], {"shuffle": True, "sampler": [0]}, "mutually exclusive"),
        ([1], {"distributed": True}, "process group"),
        ([1], {"multiprocessing_context": "thread"}, "multiprocessing_context must be"),
        ([("a", 1, 2)], {"model": nn.Linear(1, 1)}, "def step"),
        (tensors(), {"model": small_model(), "step": lambda m, b: None}, "not a loss"),
        (tensors(), {"model": nn.LazyLinear(3)}, "lazy layers"),
    ],
)
def test_bad_input_gets_one_clear_error(data, arguments, words):
    with pytest.raises(loadtune.LoadtuneError, match=words):
        tune(data, **arguments)


class FocalLoss(nn.Module):
    def forward(self, logits, labels):
        return nn.functional.cross_entropy(logits, labels)


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), FocalLoss(), nn.functional.cross_entropy])
def test_a_loss_function_given_as_the_step_is_shown_the_fix(loss, no_screen):
    with pytest.raises(loadtune.LoadtuneError, match=r"return criterion\(model\(x\), y\)"):
        tune(tensors(), model=small_model(), step=loss)


@pytest.mark.parametrize("returned", [lambda loss: loss, torch.Tensor.item, lambda loss: None])
def test_a_step_that_calls_backward_is_shown_the_fix(returned, no_screen):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = [parameter.clone() for parameter in model.parameters()]

    def step(model, batch):
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        return returned(loss)

    with pytest.raises(loadtune.LoadtuneError, match=r"(?s)calls backward.*train_step=step"):
        tune(tensors(), model=model, step=step, optimizer=optimizer)
    assert all(map(torch.equal, model.parameters(), before))


def test_a_step_may_call_backward_on_a_loss_that_it_does_not_return(no_screen):
    def step(model, batch):
        loss_of(model, batch).backward()
        return loss_of(model, batch)

    result = tune(tensors(), model=small_model(), step=step, max_workers=0)
    assert record_of(result).costs.step > 0


@pytest.mark.parametrize("bad", [0, 5, 39])
def test_a_sample_that_raises_is_named_and_chained(bad):
    with pytest.raises(loadtune.LoadtuneError, match=f"index {bad} raised KeyError") as caught:
        tune(FailsAt(bad, KeyError("label"), length=40))
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("value", "words"), [(None, "index 5 gave None"), (torch.ones(4), r"index 5 gave shape \[4\]")]
)
def test_a_sample_that_will_not_stack_is_named(value, words):
    with pytest.raises(loadtune.LoadtuneError, match=words):
        tune(FailsAt(5, value, length=16))


def test_a_step_that_raises_is_chained():
    with pytest.raises(loadtune.LoadtuneError, match="step raised ZeroDivisionError") as caught:
        tune(tensors(), train_step=lambda model, batch: 1 / 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_the_package_exports_only_its_public_names():
    names = [
        "Config",
        "DataLoader",
        "Finding",
        "LoadtuneError",
        "Result",
        "__version__",
        "autotune",
    ]
    assert dir(loadtune) == names
    assert all(getattr(loadtune, name) for name in names)
