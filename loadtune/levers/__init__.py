"""One file for each lever. A new one is its file, a line here and a `Config` field."""

from typing import Any

import torch

from loadtune.cache.decode import decoding
from loadtune.cache.disk import choosing
from loadtune.cache.samples.trials.trial import CacheTrial
from loadtune.cache.store import budget
from loadtune.cache.store.entries import Lookups
from loadtune.levers.across_epochs import AcrossEpochs
from loadtune.levers.channels_last import ChannelsLast
from loadtune.levers.compile import Compile
from loadtune.levers.compile_mode import CompileMode
from loadtune.levers.decode_cache import DecodeCaching
from loadtune.levers.device_prefetch import DevicePrefetch
from loadtune.levers.fast_kernels import FastKernels
from loadtune.levers.finish_on_device import FinishOnDevice
from loadtune.levers.gather import Gather
from loadtune.levers.lever import Job
from loadtune.levers.persistent_workers import PersistentWorkers
from loadtune.levers.pin_memory import PinMemory
from loadtune.levers.prefetch_factor import PrefetchFactor
from loadtune.levers.resident import Resident
from loadtune.levers.reuse_buffers import ReuseBuffers
from loadtune.levers.sample_cache import SampleCache
from loadtune.levers.threads import Threads
from loadtune.levers.workers import Workers
from loadtune.pipeline.forecast import can_guess
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.samplers import inner_sampler
from loadtune.pipeline.source import Source
from loadtune.records.config import Config, is_allowed
from loadtune.records.log import log
from loadtune.records.record import Machine, Savings, Work
from loadtune.search.space import Space
from loadtune.system import limits, torch_internals

# Each builds on those before it.
LEVERS = (
    Workers(),
    Threads(),
    Gather(),
    PrefetchFactor(),
    PersistentWorkers(),
    ChannelsLast(),
    Compile(),
    CompileMode(),
    PinMemory(),
    DevicePrefetch(),
    Resident(),
    FinishOnDevice(),
    AcrossEpochs(),
    SampleCache(),
    ReuseBuffers(),
    DecodeCaching(),
    FastKernels(),
)


def job_of(
    loader: torch.utils.data.DataLoader[Any],
    source: Source,
    trains_on: torch.device | None,
    delivers_to: torch.device | None,
) -> Job:
    sampler = torch_internals.index_sampler(loader)
    is_sharded = type(inner_sampler(sampler)) is torch.utils.data.DistributedSampler
    return Job(source, trains_on, delivers_to, can_guess(sampler, loader.generator), is_sharded)


def space_for(job: Job, work: Work, machine: Machine, baseline: Config) -> Space:
    """The space of the levers that fit the job. The user's own settings need no `allow`."""
    fitting = frozenset(lever.field for lever in LEVERS if lever.fits(job))
    unfit = [lever for lever in LEVERS if lever.field not in fitting]
    locked = frozenset(
        n for n in fitting if not (is_allowed(n, work.allow) or getattr(baseline, n))
    )
    log.debug("Speed-ups that fit: %s; not allowed: %s", sorted(fitting), sorted(locked))
    space = Space(work, machine, baseline, LEVERS, fitting - locked, locked)
    space.update_facts(misfits={lever.field: why for lever in unfit if (why := lever.why_not(job))})
    space.update_room(
        tensors_hold_descriptors=limits.tensors_hold_descriptors(),
        claimed_bytes=budget.claimed(),
        decode_bytes=decoding.default_size(),
        cache_sharers=budget.sharers(job.is_sharded),
    )
    note_disk_room(space)
    return space


def note_disk_room(space: Space) -> None:
    """Tells `space` how much its disk cache may take, or how much one could."""
    folder = space.work.cache_dir or choosing.suggested_folder()
    size = choosing.disk_room(folder, space.work.max_disk)
    space.update_room(disk_folder=folder, disk_bytes=size)


def cache_trial_for(space: Space) -> CacheTrial | None:
    """The cache trial for the levers on offer, and to advise on those that are not allowed."""
    work = space.work
    is_offered = SampleCache.field in space.offered
    has_epochs = work.epoch_count > 1 or not (work.epochs or work.steps)
    caches = has_epochs and (is_offered or SampleCache.field in space.locked)
    finishes = FinishOnDevice.field in space.offered
    return CacheTrial(caches, finishes, is_offered) if caches or finishes else None


def cache_trial_of(config: Config, job: Job) -> CacheTrial | None:
    """The cache trial that `config` needs, if any."""
    caches = config.sample_cache > 0 and SampleCache().fits(job)
    finishes = config.finish_on_device and FinishOnDevice().fits(job)
    return CacheTrial(caches, finishes) if caches or finishes else None


def misfits(config: Config, job: Job, savings: Savings) -> dict[str, str]:
    """The levers in `config` that must be passed over, each with the reason."""
    on = (lever for lever in LEVERS if getattr(config, lever.field))
    whys = {each.field: each.why_not(job) or each.why_not_with(config, savings) for each in on}
    return {name: why for name, why in whys.items() if why}


def check_batch(space: Space, batch: Any, device: torch.device | None) -> None:
    """Rules out the levers that would spoil such a batch."""
    hazards = (lever.hazard(batch, device) for lever in LEVERS if lever.field in space.offered)
    space.rule_out(*filter(None, hazards))


def note_step_draws(space: Space) -> None:
    """Withdraws reading across epochs: a step that draws on the CPU hides the next one's seed."""
    space.withdraw(AcrossEpochs.field)


def cache_lookups(resources: LoaderResources) -> Lookups:
    """The hits and misses of all of a loader's caches."""
    each = [lever.lookups(resources) for lever in LEVERS]
    return Lookups(sum(one.hits for one in each), sum(one.misses for one in each))


def plan_for(
    source: Source,
    device: torch.device | None,
    config: Config,
    resources: LoaderResources | None = None,
) -> Plan:
    plan = Plan(source, config, device, resources=resources or LoaderResources())
    for lever in LEVERS:
        if lever.is_on(plan):
            plan = lever.install(plan)
    return plan
