"""One file for each lever. A new one is its file, a line here and a `Config` field."""

from typing import Any

import torch

from loadtune.levers.compile import Compile
from loadtune.levers.device_prefetch import DevicePrefetch
from loadtune.levers.gather import Gather
from loadtune.levers.lever import Job
from loadtune.levers.persistent_workers import PersistentWorkers
from loadtune.levers.pin_memory import PinMemory
from loadtune.levers.prefetch_factor import PrefetchFactor
from loadtune.levers.threads import Threads
from loadtune.levers.workers import Workers
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.source import Source
from loadtune.records.config import ABOUT, Config
from loadtune.records.log import log
from loadtune.records.record import Machine, Work
from loadtune.search.space import Space
from loadtune.system import limits

# Each builds on those before it.
LEVERS = (
    *(Workers(), Threads(), Gather(), PrefetchFactor(), PersistentWorkers()),
    *(Compile(), PinMemory(), DevicePrefetch()),
)


def space_for(job: Job, work: Work, machine: Machine, baseline: Config) -> Space:
    """With the levers that fit the job. The user's own settings need no `allow`."""
    fitting = frozenset(lever.field for lever in LEVERS if lever.fits(job))
    unasked = (name for name in fitting if name not in work.allow and not getattr(baseline, name))
    locked = frozenset(name for name in unasked if ABOUT[name].needs_allow)
    log.debug("Levers that fit: %s; not allowed: %s", sorted(fitting), sorted(locked))
    space = Space(work, machine, baseline, LEVERS, fitting - locked, locked)
    space.tensors_hold_descriptors = limits.tensors_hold_descriptors()
    return space


def check_batch(space: Space, batch: Any, device: torch.device | None) -> None:
    """Rules out the levers that would spoil such a batch."""
    hazards = (lever.hazard(batch, device) for lever in LEVERS if lever.field in space.offered)
    space.rule_out(*filter(None, hazards))


def plan_for(source: Source, device: torch.device | None, config: Config) -> Plan:
    plan = Plan(source, config, device)
    for lever in LEVERS:
        plan = lever.install(plan) if getattr(config, lever.field) else plan
    return plan
