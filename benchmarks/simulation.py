"""The search on large simulated machines, and the simulator against real runs."""

import random
import time
from statistics import fmean, median
from unittest import mock

import torch

from benchmarks import timing
from benchmarks.timing import Workload, print_head, print_row
from loadtune import Config
from loadtune.search import proposer
from loadtune.system.machine import allowed_cores
from simulation import simulator
from simulation.simulated_call import call, worse_regret
from simulation.simulated_trials import optuna_alone, random_search

_MACHINES = 200
_TRIALS = 12
_REPEATS = 10
# The search may be fitted to lower seeds, such as those that the tests hold it to.
_FIRST_SEED = 9000


class TimedSamples(torch.utils.data.Dataset):
    """Each sample sleeps for `wait` seconds, and then spins for `cpu`."""

    def __init__(self, cpu: float, wait: float) -> None:
        self.cpu = cpu
        self.wait = wait

    def __len__(self) -> int:
        return 40

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.wait)
        until = time.thread_time() + self.cpu
        while time.thread_time() < until:
            pass
        return torch.zeros(1)


def run() -> None:
    _measured_jobs()
    long_jobs()
    print_head(
        f"Whole calls on {_MACHINES} simulated machines of each kind, from seed {_FIRST_SEED}",
        *("Machines", "Budget", "Within 5% of the best", "Worst ÷ best"),
        *("The same, where memory is no limit", "Tuning, s: median, most"),
        *("Most with batches up to 1 s", "Trials, mean"),
    )
    seeds = range(_FIRST_SEED, _FIRST_SEED + _MACHINES)
    plain = {seed: simulator.random_world(seed) for seed in seeds}
    _whole_calls("No GPU", plain, 30)
    _whole_calls("GPU", {seed: simulator.random_gpu_world(seed) for seed in seeds}, 30)
    light = {seed: simulator.random_gpu_world(seed, heaviest=1.0) for seed in seeds}
    _whole_calls("GPU, batches up to 1 s", light, 5)
    for name, make in (
        ("A cliff", simulator.cliff_world),
        ("Thrashing", simulator.thrashing_world),
    ):
        odd = {seed: make(seed) for seed in seeds}
        _whole_calls(name, odd, 30)
        with mock.patch.object(proposer.Proposer, "where_model_is_wrong", return_value=None):
            _whole_calls(f"{name}, the cost model alone", odd, 30)
        with mock.patch.object(proposer, "suggest_count", _any_of):
            _whole_calls(f"{name}, at random in place of TPE", odd, 30)
    for name, search in (("Optuna's TPE alone", optuna_alone), ("random search", random_search)):
        regrets = [simulator.regret(w, search(w, seed, _TRIALS)) for seed, w in plain.items()]
        print_row(f"No GPU, {name}", f"{_TRIALS} trials", *_hits_and_worst(regrets), "", "", "", "")
    _check_against_real_runs()


def _any_of(seconds: dict[int, float], counts: list[int]) -> int:
    return random.Random(str(seconds)).choice(counts)


def _hits_and_worst(regrets: list[float]) -> tuple[str, str]:
    hits = [regret for regret in regrets if regret <= 1.05]
    return f"{len(hits) / len(regrets):.1%}", f"{max(regrets):.2f}"


def _whole_calls(name: str, worlds: dict[int, simulator.World], budget: float) -> None:
    regrets = []
    regrets_with_room = []
    seconds = []
    seconds_if_light = []
    trials = []
    for seed, world in worlds.items():
        result, took = call(world, seed, budget=budget)
        regret = worse_regret(world, result)
        regrets.append(regret)
        if all(finding.code != "memory-limit" for finding in result.findings):
            regrets_with_room.append(regret)
        seconds.append(took)
        if world.cpu + world.read <= 1:
            seconds_if_light.append(took)
        trials.append(len([t for t in result.to_dict()["trials"] if t["phase"] != "sample"]))
    print_row(
        name,
        f"{budget} s",
        *_hits_and_worst(regrets),
        ", ".join(_hits_and_worst(regrets_with_room)),
        f"{median(seconds):.1f}, {max(seconds):.1f}",
        f"{max(seconds_if_light):.1f}",
        f"{fmean(trials):.2f}",
    )


def _measured_jobs() -> None:
    print_head(
        f"The five jobs on a simulated GPU with 16 cores: the worst of {_REPEATS} calls",
        *("Job", "Best stock, s", "Pick or loader_kwargs ÷ best", "Tuning, s", "With budget=5"),
    )
    for name, world in simulator.MEASURED_JOBS.items():
        full, hurried = ([call(world, s, budget=b) for s in range(_REPEATS)] for b in (30, 5))
        worst = [max(worse_regret(world, result) for result, _ in c) for c in (full, hurried)]
        print_row(
            *(name, f"{simulator.best_stock_seconds(world):.1f}", f"{worst[0]:.2f}"),
            *(f"{max(took for _, took in full):.1f}", f"{worst[1]:.2f}"),
        )


def long_jobs() -> None:
    print_head(
        f"Many epochs on a simulated GPU with 16 cores: the worst of {_REPEATS} calls",
        *("Job", "Epochs", "Best stock, s", "Tuning, s", "Best stock ÷ ours"),
    )
    for name, world in simulator.LONG_JOBS.items():
        calls = [call(world, seed, allow="sample_cache") for seed in range(_REPEATS)]
        stock = simulator.best_kept_seconds(world)
        tuning = max(took for _, took in calls)
        ours = max(simulator.job_seconds(world, result.config) for result, _ in calls)
        print_row(name, world.epochs, f"{stock:.1f}", f"{tuning:.1f}", f"{stock / ours:.2f}")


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
        work = Workload(TimedSamples(cpu, wait), 1, sleep=0.01, arguments={"batch_size": 1})
        world = simulator.World(
            len(allowed_cores()), cpu, wait, step=0.01, batches=40, launch=launch
        )
        ratios = [
            simulator.job_seconds(world, config) / timing.train(work, timing.stock(work, config), 1)
            for config in (Config(num_workers=count) for count in counts)
        ]
        name = f"{cpu * 1000:g} ms CPU, {wait * 1000:g} ms wait"
        print_row(name, *(f"{ratio:.2f}" for ratio in ratios))
