"""When compiling can pay."""

from dataclasses import replace

import pytest

from loadtune.levers.compile import why_compile_cannot_pay
from loadtune.records.record import Compilation, Costs
from loadtune.search.advisor import Advisor
from loadtune.search.model.cost_model import CostModel
from simulation.simulated_trials import space_for
from simulation.simulator import World

CPU_BOUND = World(cores=8, cpu=0.2, read=0.0, step=0.01)
STEP_BOUND = World(cores=8, cpu=0.0005, read=0.0, step=0.1)


def model_for(world, compilation=None):
    space = space_for(world, also=["compile"] if compilation else [])
    costs = Costs(batch_cpu=world.cpu, batch_wait=world.read, step=world.step, step_cpu=0.0)
    return space, CostModel(costs, space, compilation)


def test_compile_is_skipped_only_where_it_cannot_pay():
    assert why_compile_cannot_pay(*model_for(STEP_BOUND)) is None
    assert (
        "cannot pay before"
        in why_compile_cannot_pay(*model_for(replace(STEP_BOUND, batches=9))).message
    )
    assert (
        "could not feed"
        in why_compile_cannot_pay(*model_for(replace(CPU_BOUND, epochs=50))).message
    )


@pytest.mark.parametrize(("epochs", "compiles", "workers"), [(1, False, 2), (100, True, 5)])
def test_compile_wins_on_a_long_job_with_workers_for_the_faster_step(epochs, compiles, workers):
    compilation = Compilation(seconds=60, eager_step=0.1, compiled_step=0.04)
    world = World(cores=16, cpu=0.16, read=0, step=0.1, epochs=epochs)
    first = Advisor(*model_for(world, compilation)).worth_trying(lambda config: True)
    assert (first.compile, first.num_workers) == (compiles, workers)
    assert compilation.break_even_steps in (1000, 1001)
