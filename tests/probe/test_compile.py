"""One test runs the real compiler. The rest use torch's tracer with a quick backend."""

import functools
import multiprocessing
import os
from dataclasses import replace

import pytest
import torch
from torch import nn

import loadtune
from loadtune import Config
from loadtune.records.record import Pick
from loadtune.result import record_of
from loadtune.search.offline import OfflineSearch
from loadtune.system import torch_internals
from simulation.simulated_call import call
from simulation.simulator import World
from tests.helpers import assert_same, codes, flat, found, state_of, tensors
from tests.probe.helpers import tune_quickly


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Block()
        self.unused = Block()

    def forward(self, x):
        return self.encoder(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 3)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x):
        return self.dropout(self.linear(x)).sin()


@pytest.fixture
def backend(monkeypatch):
    def use(function="eager"):
        monkeypatch.setattr(torch, "compile", functools.partial(real, backend=function))

    real = torch.compile
    torch.compiler.reset()
    use()
    return use


@pytest.mark.slow
def test_the_real_compiler_is_timed_and_the_model_left_eager(capfd):
    model = Net()
    before = state_of(model)
    environment = dict(os.environ)
    result = loadtune.autotune(
        tensors(16), batch_size=8, model=model, try_compile=True, progress=True
    )
    assert "compiling the model" in capfd.readouterr().err
    if "compile-failed" in codes(result) and os.name == "nt":
        pytest.skip("no C++ compiler")
    compilation = record_of(result).compilation
    assert compilation.agrees and min(compilation.seconds, compilation.compiled_step) > 0
    assert "eager and" in flat(result) and "of compiling" in flat(result)
    assert not result.config.compile and not torch_internals.is_compiled(result.apply(model))
    assert_same(state_of(model), before)
    assert dict(os.environ) == environment and multiprocessing.active_children() == []


def test_a_part_that_the_step_calls_is_compiled_and_the_real_run_reuses_it(backend):
    def step(host):
        model.encoder(torch.ones(4, 8)).sum().backward()
        if not torch_internals.is_compiled(model.encoder):
            host.sleep(0.1)

    model = Net()
    keys = list(model.state_dict())
    world = World(cores=4, cpu=0.001, read=0.0, step=0.05, epochs=100)
    result, _ = call(world, on_step=step, model=model)
    assert record_of(result).compilation.modules == ("encoder",)
    assert result.config.compile and result.trainer_kwargs["torch_compile"]
    assert not torch_internals.is_compiled(model.encoder)
    graphs = torch_internals.compile_counts()[0]
    assert result.apply(model) is model and torch_internals.is_compiled(model.encoder)
    model.encoder(torch.ones(4, 8)).sum().backward()
    assert torch_internals.compile_counts()[0] == graphs and list(model.state_dict()) == keys
    with pytest.raises(loadtune.LoadtuneError, match="another model"):
        result.apply(nn.Linear(1, 1))


def test_a_step_that_calls_no_module_compiles_nothing(backend):
    result = tune_quickly(
        tensors(4), model=nn.Linear(8, 1), step=lambda m, b: m.forward(b[0]), try_compile=True
    )
    assert "Nothing was compiled" in found(result, "compile-nothing").message


@pytest.mark.parametrize("make", [Net, lambda: nn.Sequential(nn.Linear(8, 3), nn.ReLU())])
@pytest.mark.slow
def test_compiled_means_that_graphs_run(backend, make):
    runs = []
    backend(lambda graph, inputs: lambda *args: runs.append(1) or graph(*args))
    model = make()
    for _ in range(2):
        # The second call reuses the graphs of the first, and makes none.
        assert record_of(tune_quickly(tensors(4), model=model, try_compile=True)).compilation
    result = tune_quickly(tensors(4), model=model, try_compile=True)
    record = record_of(result)
    loadtune.Result(replace(record, best=Pick(config=Config(compile=True)))).apply(model)
    runs.clear()
    model(torch.ones(4, 8))
    assert runs == [1]


def test_graphs_of_another_model_do_not_count(backend):
    class Untraced(Net):
        run = torch.compiler.disable(Net.forward)

        def forward(self, x):
            return self.run(x)

    tune_quickly(tensors(4), model=Net(), try_compile=True)
    result = tune_quickly(tensors(4), model=Untraced(), try_compile=True)
    assert "compile-nothing" in codes(result) and record_of(result).compilation is None


def test_a_failing_compiler_is_a_finding(backend):
    def missing(graph, inputs):
        raise OSError("no C++ compiler")

    backend(missing)
    model = Net()
    result = tune_quickly(tensors(4), model=model, try_compile=True)
    assert "compile-failed" in codes(result) and not result.config.compile
    assert not torch_internals.is_compiled(model)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_wrong_output_is_never_recommended(backend, dropout, monkeypatch):
    def try_all(search):
        search._experiment.run(search.space.allowed(), "it is allowed")

    monkeypatch.setattr(OfflineSearch, "run", try_all)
    backend(lambda graph, inputs: lambda *args: [out + 1 for out in graph(*args)])
    model = Net()
    model.encoder.dropout.p = dropout
    result = tune_quickly(tensors(4), model=model, try_compile=True, epochs=100_000)
    assert "compile-differs" in codes(result)
    assert {trial.config.compile for trial in record_of(result).trials} == {False}


def test_graph_breaks_and_a_short_last_batch(backend):
    class Breaking(Net):
        def forward(self, x):
            x = x * 2
            torch._dynamo.graph_break()
            return self.encoder(x)

    result = tune_quickly(tensors(10), model=Breaking(), try_compile=True)
    assert "compile-graph-breaks" in codes(result)
    assert "drop_last" in found(result, "compile-short-batch").advice


def test_changing_shapes(backend):
    dataset = [torch.ones(length, 8) for length in range(2, 10)]
    assert "compile-recompiles" in codes(
        tune_quickly(dataset, batch_size=1, model=Net(), try_compile=True)
    )


def test_the_users_own_compiled_model_is_left_alone(backend):
    model = Net()
    model.compile()
    call = torch_internals.compiled_call(model)
    assert "already-compiled" in codes(tune_quickly(tensors(4), model=model, try_compile=True))
    assert torch_internals.compiled_call(model) is call


def test_ctrl_c_ends_a_compile(backend):
    def interrupted(graph, inputs):
        raise KeyboardInterrupt

    backend(interrupted)
    model = Net()
    with pytest.raises(KeyboardInterrupt):
        tune_quickly(tensors(4), model=model, try_compile=True)
    assert not torch_internals.is_compiled(model)
