"""A step on the CPU beside workers: whether it is faster with fewer threads of its own.

torch's threads meet at the end of each operation. With a worker on every core, one of them is
queueing for its turn, and the rest wait for a whole time slice.
"""

import math
from dataclasses import replace

import torch

from loadtune.probe import all_ranks
from loadtune.probe.probe import Probe
from loadtune.records import units
from loadtune.records.config import label
from loadtune.search.explain.notes import crowded_finding
from loadtune.search.model.statistics import NOISY


def try_fewer_threads(probe: Probe) -> None:
    if (tuning := probe.tuning) is None:
        return
    model = tuning.model
    best = tuning.picks()[0].config
    own = torch.get_num_threads()
    config = next((c for c in tuning.advisor.ranking() if c.num_workers), best)
    config = best if best.num_workers else config
    if (item := crowded_finding(model, config)) is None:
        return
    fewer = max(1, math.floor(model.machine.cores) - config.num_workers)
    ends = max(probe.ranks.exchange(probe.budget.elapsed())) + 2 * model.trial_seconds(config)
    if not all(probe.ranks.exchange(fewer < own)) or ends > probe.budget.usable:
        return
    probe.progress.show(f"timing the step with {units.count(fewer, 'thread')}")
    torch.set_num_threads(fewer)
    try:
        trial = all_ranks.slowest_trial(probe.ranks, probe.runner.measure([config], model)[0])
    finally:
        torch.set_num_threads(own)
    if trial.job_seconds is None:
        return
    gain = model.predict(best) / trial.job_seconds
    call = f"torch.set_num_threads({fewer})"
    seen = f"in a trial with {label(config)}, the step took {units.seconds(trial.step_seconds)}"
    if gain > 1 + NOISY:
        advice = f"Call {call}: {seen}, and the job was {gain:.2f} times as fast."
    elif config == best:
        advice = f"{call} does not help: {seen}, but the job was no faster."
    else:
        return
    numbers = item.numbers | {"threads": float(fewer), "gain": gain}
    probe.findings.append(replace(item, advice=advice, numbers=numbers))
