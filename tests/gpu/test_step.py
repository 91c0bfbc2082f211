"""The user's step on a GPU. A test with `any_gpu` runs on the stand-in and on hardware."""

import copy
import queue
import threading
from dataclasses import replace

import pytest
import torch
from torch import nn

import loadtune
from loadtune import Config
from loadtune.probe.step import no_collectives
from loadtune.records.record import Compilation
from loadtune.result import record_of
from loadtune.system import torch_internals
from loadtune.system.snapshot import Snapshot
from tests.helpers import BRIEF, assert_same, loss_of, result_for, state_of, tensors, tune
from tests.outside import Journal
from tests.probe.helpers import tune_quickly


def backward_with(hook):
    weight = torch.ones(2).to("cuda").requires_grad_()
    weight.register_hook(lambda gradient: hook() and None)
    (weight * 2).sum().backward()


def test_backward_runs_on_another_thread(any_gpu):
    threads = []
    backward_with(lambda: threads.append(threading.get_ident()))
    assert len(threads) == 1 and threads != [threading.get_ident()]


def tune_with_hook(hook):
    model = nn.Linear(8, 3).to("cuda")
    model.weight.register_post_accumulate_grad_hook(lambda weight: hook())
    return tune_quickly(tensors(), model=model, step=loss_of)


def test_an_unknown_optimizer_is_stopped_in_a_gradient_hook_too(any_gpu):
    hidden = Journal()
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    hidden.append(torch.optim.SGD([weight], 0.1))
    with pytest.raises(loadtune.LoadtuneError, match="uses an optimizer"):
        tune_with_hook(lambda: hidden[0].step())
    assert weight.tolist() == [1, 1]


def test_a_gradient_hook_cannot_overwrite_a_file(any_gpu, tmp_path):
    (path := tmp_path / "norms.txt").write_text("kept")
    with pytest.raises(loadtune.LoadtuneError, match="would write"):
        tune_with_hook(lambda: path.write_text("lost") and None)
    assert path.read_text() == "kept"


def test_a_gradient_hook_cannot_fill_a_queue(any_gpu):
    norms = queue.Queue()
    with pytest.raises(loadtune.LoadtuneError, match="other threads or processes share"):
        tune_with_hook(lambda: norms.put(1))
    assert norms.empty()


def test_what_a_gradient_hook_gathers_is_put_back(any_gpu):
    norms = []
    calls = Journal()
    tune_with_hook(lambda: norms.append(calls.append(None)))
    assert len(calls) > 0 and norms == []


def test_a_collective_in_backward_stays_on_this_rank(any_gpu, monkeypatch):
    class Group:
        reached = False

        def size(self):
            return 2

        def allreduce(self, tensors):
            self.reached = True

    monkeypatch.setattr(torch.distributed, "ProcessGroup", Group, raising=False)
    snapshot = Snapshot()
    group = Group()
    no_collectives.keep_to_this_rank([], snapshot)
    backward_with(lambda: group.allreduce([torch.ones(1)]))
    snapshot.restore()
    assert not group.reached


def graphs_result(modules, mode):
    record = record_of(result_for(tensors(), Config(compile=True, compile_mode=mode)))
    compilation = Compilation(seconds=1, eager_step=1, compiled_step=1, modules=modules, mode=mode)
    return loadtune.Result(replace(record, compilation=compilation))


def test_a_trainer_is_not_told_to_make_graphs_of_its_own():
    assert not any("compile" in name for name in graphs_result(("",), "cudagraphs").trainer_kwargs)


@pytest.mark.parametrize("mode", ["cudagraphs", "reduce-overhead"])
@pytest.mark.parametrize("modules", [("",), ("0", "1")], ids=["whole", "parts"])
@pytest.mark.parametrize(("batches", "set_to_none"), [(2, True), (1, False)])
def test_with_graphs_gradients_outlive_a_step_and_a_batch_may_be_short(
    any_gpu, mode, modules, batches, set_to_none, request
):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for number, inputs in enumerate(data, 1):
            (model[1](model[0](inputs)) if modules[0] else model(inputs)).square().mean().backward()
            if number % batches == 0:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
        return [parameter.detach().cpu() for parameter in model.parameters()]

    torch.compiler.reset()
    # For a GPU, torch compiles in processes that it keeps until exit.
    request.addfinalizer(torch_internals.shut_down_compile_workers)
    data = [torch.randn(rows, 8).to("cuda") for rows in (4, 4, 4, 2) * 4]
    eager = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    graphed = graphs_result(modules, mode).apply(copy.deepcopy(eager).to("cuda"))
    torch.testing.assert_close(train(graphed), train(eager.to("cuda")), rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_on_hardware_a_model_that_was_never_compiled_can_be(mode, monkeypatch, tmp_path):
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr("loadtune.probe.faster_step.mode_for", lambda *_: mode)
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 3)).cuda()
    job = {"model": model, "step": loss_of, "allow": "cuda_graphs", "try_compile": True}
    result = tune(tensors(66), budget=BRIEF, **job)
    compilation = record_of(result).compilation
    assert compilation and compilation.agrees and compilation.mode == mode, result


@pytest.mark.examples
def test_a_lightning_module_is_timed_where_its_trainer_will_put_it(any_gpu):
    lightning = pytest.importorskip("lightning")
    seen = Journal()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 3)
            self.register_buffer("shift", torch.ones(3))

        def training_step(self, batch, number):
            seen.append(self.device.type)
            return nn.functional.cross_entropy(self.layer(batch[0]) + self.shift, batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    before = state_of(module)
    for device, expected in ((None, "cuda"), ("cpu", "cpu")):
        result = tune(tensors(), model=module, device=device, try_compile=False, budget=BRIEF)
        assert record_of(result).work.device.startswith(expected) and seen[-1] == expected
        assert module.device.type == "cpu" and module.shift.is_cpu and module.layer.weight.is_cpu
        assert_same(state_of(module), before)


@pytest.mark.examples
def test_a_trainer_with_several_gpus_is_timed_as_it_trains(any_gpu, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    seen = Journal()

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            seen.append((type(model), len(inputs["x"])))
            return getattr(model, "module", model)(inputs["x"].to(weight.device)).sum()

    # Only the count is pretended: Accelerate cannot run on the stand-in.
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=4,
        use_cpu=True,
        optim="sgd",
        remove_unused_columns=False,
    )
    rows = [{"x": torch.ones(8)}] * 32
    trainer = Trainer(nn.Linear(8, 1), arguments, train_dataset=rows)
    weight = trainer.model.to("cuda").weight
    loadtune.autotune(trainer, budget=BRIEF, progress=False)
    assert set(seen.entries) == {(nn.DataParallel, 8)}
