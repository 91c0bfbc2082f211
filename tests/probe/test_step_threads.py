"""A step with several threads beside workers, on a simulated machine."""

import pytest
import torch

from simulation.simulated_call import call
from simulation.simulator import World
from tests.helpers import found
from tests.outside import Journal

WORLD = World(cores=4, cpu=0.24, read=0.0, step=0.02)


@pytest.fixture
def four_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("fewer_help", "advice"), [(True, "Call {call}:"), (False, "{call} does not help")]
)
def test_a_thread_count_is_advised_only_if_its_trial_won(four_threads, fewer_help, advice):
    counts = Journal()

    def on_step(host):
        threads = torch.get_num_threads()
        counts.append(threads)
        host.cpu_seconds += threads * WORLD.step
        if host.workers and (threads == 4 or not fewer_help):
            host.sleep(5 * WORLD.step)

    result, _ = call(WORLD, noise=0.0, on_step=on_step, budget=60)
    fewer = max(1, WORLD.cores - result.config.num_workers)
    expected = advice.format(call=f"torch.set_num_threads({fewer})")
    assert found(result, "step-crowded").advice.startswith(expected)
    assert set(counts.entries) == {4, fewer} and torch.get_num_threads() == 4
