"""The search on large simulated machines, and the simulator against real runs."""

import time
from statistics import median

import torch

from benchmarks import timing
from benchmarks.timing import print_head, print_row
from benchmarks.workloads import Workload
from loadtune import Config
from loadtune.system.machine import allowed_cores
from tests import simulator

_MACHINES, _TRIALS = 200, 12


class Costly(torch.utils.data.Dataset):
    def __init__(self, cpu: float, wait: float) -> None:
        self.cpu, self.wait = cpu, wait

    def __len__(self) -> int:
        return 40

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.wait)
        until = time.thread_time() + self.cpu
        while time.thread_time() < until:
            pass
        return torch.zeros(1)


def run() -> None:
    # The tests hold the search to the first seeds, so it has been fitted to them. Not so the rest.
    for first in (0, 1000):
        _compare_searches(first)
    _check_against_real_runs()


def _compare_searches(first: int) -> None:
    worlds = [simulator.random_world(first + seed) for seed in range(_MACHINES)]
    tunings = [simulator.tune(world, seed) for seed, world in enumerate(worlds)]
    searches = {
        "loadtune": [tuning.picks()[0].config for tuning in tunings],
        "Optuna's TPE alone": [simulator.optuna_alone(w, s, _TRIALS) for s, w in enumerate(worlds)],
        "Random search": [simulator.random_search(w, s, _TRIALS) for s, w in enumerate(worlds)],
    }
    print_head(
        f"{_MACHINES} simulated machines, from seed {first}",
        "Search",
        "Within 5% of the best",
        "Worst ÷ best",
    )
    for name, picks in searches.items():
        regrets = list(map(simulator.regret, worlds, picks))
        print_row(name, f"{sum(r <= 1.05 for r in regrets) / _MACHINES:.1%}", f"{max(regrets):.2f}")
    counts = [len(tuning.trials) for tuning in tunings]
    print(
        f"\nloadtune's trials, confirming included: median {median(counts):g}, most {max(counts)}."
    )


def _check_against_real_runs() -> None:
    counts = (0, 1, 2, 8)
    print_head(
        "Simulated ÷ real job time (sleep stands in for the step and storage)",
        *("Per batch", *(f"{count} workers" for count in counts)),
    )
    # What a fork costs depends on the size of this process, so it is measured on an empty job.
    empty = Workload([0] * 4, 1, sleep=0.0, arguments={"batch_size": 1})
    launch = timing.train(empty, timing.stock(empty, Config(num_workers=4)), 3) / 12
    for cpu, wait in ((0.03, 0.0), (0.002, 0.04), (0.015, 0.015)):
        work = Workload(Costly(cpu, wait), 1, sleep=0.01, arguments={"batch_size": 1})
        world = simulator.World(
            len(allowed_cores()), cpu, wait, step=0.01, batches=40, launch=launch
        )
        ratios = [
            simulator.job_seconds(world, config) / timing.train(work, timing.stock(work, config), 1)
            for config in (Config(num_workers=count) for count in counts)
        ]
        name = f"{cpu * 1000:g} ms CPU, {wait * 1000:g} ms wait"
        print_row(name, *(f"{ratio:.2f}" for ratio in ratios))
