"""channels_last and CUDA graphs for real models, whose steps take simulated time."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import loadtune
from loadtune import Config
from loadtune.levers.compile_mode import mode_for
from loadtune.probe.step.compare import compare_with_eager
from loadtune.records.record import Pick
from loadtune.result import record_of
from loadtune.system import torch_internals
from loadtune.system.model.compiled_modules import compile_options
from simulation.simulated_call import call
from simulation.simulator import World
from tests.helpers import (
    assert_same,
    codes,
    found,
    loss_of,
    small_model,
    state_of,
    tensors,
    tune,
)
from tests.outside import Journal

IMAGES = torch.utils.data.TensorDataset(torch.randn(16, 3, 8, 8), torch.arange(16) % 4)


class Convolves(nn.Module):
    def __init__(self, after=lambda x: x.flatten(1)):
        super().__init__()
        self.convolution = nn.Conv2d(3, 4, 3)
        self.linear = nn.Linear(144, 4)
        self.after = after

    def forward(self, x):
        return self.linear(self.after(self.convolution(x)))


def tune_convolutions(model, optimizer=None, **arguments):
    """The step is real. Its simulated time is 4 times as long without `channels_last`."""

    def step(host):
        loss_of(model, IMAGES[:4]).backward()
        if optimizer is not None:
            optimizer.step()
        if model.convolution.weight.is_contiguous():
            host.sleep(3 * world.step)

    world = World(cores=4, cpu=0.001, read=0.0, step=0.03, epochs=10)
    job = {"model": model, "optimizer": optimizer, "try_compile": False}
    return call(world, on_step=step, **job, **arguments)[0]


def test_channels_last_is_chosen_where_allowed_and_the_model_is_left_as_it_was():
    model = Convolves()
    optimizer = torch.optim.Adam(model.parameters())
    loss_of(model, IMAGES[:4]).backward()
    optimizer.step()

    def memory():
        weight = model.convolution.weight
        held = (weight, weight.grad, optimizer.state[weight]["exp_avg"])
        return [weight.data_ptr(), *(tensor.stride() for tensor in held)]

    before = state_of(model, optimizer)
    places = memory()
    unasked = tune_convolutions(model, optimizer)
    result = tune_convolutions(model, optimizer, allow="channels_last")
    assert_same(state_of(model, optimizer), before)
    assert memory() == places and record_of(result).layout.agrees
    assert (
        not unasked.config.channels_last and found(unasked, "layout-would-help").numbers["gain"] > 2
    )
    assert result.config.channels_last and result.apply(model) is model
    assert model.convolution.weight.is_contiguous(memory_format=torch.channels_last)
    assert_same(state_of(model), before[:1])


def test_a_model_that_cannot_take_channels_last():
    model = Convolves(lambda x: x.view(len(x), -1))
    result = tune_convolutions(model, allow="channels_last")
    assert "layout-failed" in codes(result) and not result.config.channels_last
    assert model.convolution.weight.is_contiguous()


def test_a_model_whose_output_depends_on_strides_does_not_get_it():
    model = Convolves(lambda x: x.as_strided((len(x), 144), (144, 1)))
    result = tune_convolutions(model, allow="channels_last")
    assert record_of(result).layout.agrees is False and not result.config.channels_last


def agreement_with(changed):
    model = nn.Linear(8, 3)
    calls = {model: lambda x: changed(torch_internals.call_eagerly(model, x), model)}
    answer = compare_with_eager(calls, lambda: model(torch.randn(4, 8)))
    assert model.weight.grad is None
    return tuple(answer)


def test_gradients_are_compared_alone_and_accumulated():
    def overwrites(output, model):
        model.zero_grad()
        return output

    def refuses_to_add(output, model):
        if model.weight.grad is not None:
            raise RuntimeError("accessing tensor output of CUDAGraphs that has been overwritten")
        return output

    assert agreement_with(lambda output, _: output) == (True, True)
    assert agreement_with(lambda output, _: 2 * output - output.detach())[0] is False
    assert agreement_with(overwrites)[0] is False
    assert agreement_with(refuses_to_add) == (True, False)


@pytest.mark.parametrize("allow", [(), ("cuda_graphs",)])
def test_a_launch_bound_step_gets_graphs_where_allowed(monkeypatch, allow):
    asked = Journal()
    model = small_model()

    def step(host):
        loss_of(model, tensors(4).tensors).backward()
        if not torch_internals.is_compiled(model):
            host.work(0.06)

    def noted_options(mode):
        asked.append(compile_options(mode))
        return asked[-1]

    # The stand-in for CUDA has its own torch.compile, which makes no graph that dynamo knows of.
    monkeypatch.setattr("loadtune.system.model.compiled_modules.compile_options", noted_options)
    monkeypatch.setattr("loadtune.probe.step.compile.has_graphs", lambda module: True)
    world = World(cores=4, cpu=0.001, read=0.0, step=0.02, busy=0.004, batches=2000)
    result, _ = call(world, on_step=step, model=model, allow=allow, try_compile=bool(allow))
    if not allow:
        assert 'allow=("cuda_graphs",)' in found(result, "limit-launch").advice
        return
    assert result.config.compile_mode == "cudagraphs"
    assert asked.entries == [{"backend": "cudagraphs", "dynamic": False}]
    assert "overwrites the outputs" in found(result, "cuda-graphs").message
    assert not torch_internals.is_compiled(model)
    record = record_of(result)
    assert mode_for(record.costs, replace(record.work, steps=10**6)) == "reduce-overhead"
    pick = Pick(config=Config(compile=True, compile_mode="reduce-overhead"))
    given = []
    monkeypatch.setattr(torch, "compile", lambda call, **options: given.append(options) or call)
    loadtune.Result(replace(record, best=pick)).apply(model)
    assert given == [{"mode": "reduce-overhead"}]


@pytest.mark.gpu
def test_on_hardware_graphs_agree_with_eager_and_the_model_is_kept():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(40))).cuda()
    before = state_of(model)
    job = {"model": model, "step": loss_of, "allow": "cuda_graphs", "try_compile": True}
    result = tune(tensors(66), steps=20_000, **job)
    compilation = record_of(result).compilation
    assert compilation and compilation.mode == "cudagraphs" and compilation.agrees, result
    assert "cuda-graphs" in codes(result) and not torch_internals.is_compiled(model)
    assert_same(state_of(model), before)
