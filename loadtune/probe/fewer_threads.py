"""The last trial: whether a step on the CPU is faster beside workers with fewer threads.

torch's threads meet at the end of each operation. With a worker on every core, one of them is
queueing for its turn, and the rest wait for a whole time slice.
"""

import math

import torch

from loadtune.probe.probe import Probe
from loadtune.probe.trials.runner import TrialRunner
from loadtune.records import units
from loadtune.records.config import Config, label
from loadtune.records.findings import with_cause
from loadtune.records.record import Trial
from loadtune.search.explain.notes import crowded_finding
from loadtune.search.model.statistics import NOISY
from loadtune.search.offline import OfflineSearch


def try_fewer_threads(probe: Probe, runner: TrialRunner, tuning: OfflineSearch) -> None:
    """If workers have slowed the step, tries it with fewer threads, and advises by the outcome."""
    model = tuning.model
    best = tuning.picks()[0].config
    config = best
    if not best.num_workers:
        config = next((each for each in tuning.advisor.ranking() if each.num_workers), best)
    crowded = crowded_finding(model, config)
    if crowded is None:
        return
    threads = max(1, math.floor(model.machine.cores) - config.num_workers)
    has_time = probe.budget.elapsed() + 2 * model.trial_seconds(config) <= probe.budget.usable
    if not probe.ranks.all_true(has_time and threads < torch.get_num_threads()):
        return
    probe.progress.show(f"timing the step with {units.count(threads, 'thread')}")
    trial = probe.ranks.slowest_trial(_measure_with_threads(runner, config, threads))
    if trial.job_seconds is None:
        return
    gain = model.predict(best) / trial.job_seconds
    helps = gain > 1 + NOISY
    if helps or config == best:
        cause = "threads-help" if helps else "threads-do-not-help"
        fill = {"config": label(config), "step": units.seconds(trial.step_seconds)}
        probe.findings.append(with_cause(crowded, cause, fill=fill, threads=threads, gain=gain))


def _measure_with_threads(runner: TrialRunner, config: Config, threads: int) -> Trial:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return runner.measure([config])[0]
    finally:
        torch.set_num_threads(before)
