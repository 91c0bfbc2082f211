"""Which of a loader's fixed settings can be run: on its device, and on its dataset."""

import warnings
import weakref
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from loadtune import levers
from loadtune.levers.lever import Job
from loadtune.live.environment import LiveEnvironment
from loadtune.live.options import Fallback, Options, levers_on_trust
from loadtune.live.planner import Planner
from loadtune.live.supervisor import Supervisor
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source, length_of
from loadtune.records.config import (
    FIELD_TRAITS,
    UNCHANGING,
    Config,
    label,
    needs_device,
    readers,
    without,
)
from loadtune.records.errors import LoadtuneError
from loadtune.records.record import Pick, Record, Savings
from loadtune.report.wording import errors
from loadtune.result import Result, record_of, was_tuned_on
from loadtune.screen.copies import run_on_copies
from loadtune.screen.keys import TrialKeys
from loadtune.state.files.guard import WriteStopped
from loadtune.state.sandbox import WRITES_FILES
from loadtune.system.accelerator import devices

# Rule of thumb: a cache trial that takes longer has hung.
_TRIAL_SECONDS = 60.0


def for_device(given: Result | Config, device: torch.device | None) -> Config:
    """The settings that can run on `device`. It warns of any that need another."""
    config = given.config if isinstance(given, Result) else given
    needs_met = [""]
    if device is not None:
        needs_met.append("device")
    if devices.has_cuda_streams(device):
        needs_met.append("CUDA device")
    on = [name for name in FIELD_TRAITS if getattr(config, name)]
    lacking = [name for name in on if FIELD_TRAITS[name].needs not in needs_met]
    if not lacking:
        return config
    pick = record_of(given).without_device if isinstance(given, Result) else None
    pick = pick or Pick(config=without(config, lacking))
    verb = "needs" if len(lacking) == 1 else "need"
    needed = min(FIELD_TRAITS[name].needs for name in lacking)
    outcome = label(pick.config)
    if pick.predicted:
        outcome += " (predicted)"
    if pick.speedup:
        outcome += f", {pick.speedup:.2f} times as fast as your settings"
    warnings.warn(
        f"loadtune: {' and '.join(lacking)} {verb} a {needed}, so this loader runs {outcome}. "
        'Pass device="cuda" for all of the settings.',
        stacklevel=3,
    )
    return pick.config


def implied_device(given: Result | Config | None) -> torch.device | None:
    """The CPU, for a result that was tuned there and whose settings need a device."""
    if not isinstance(given, Result) or record_of(given).work.device != "cpu":
        return None
    return devices.CPU if needs_device(given.config) else None


def for_dataset(config: Config, result: Result, dataset: Any, allow: tuple[str, ...]) -> Config:
    """The settings that can run on `dataset`. What holds for the tuned one holds for no other."""
    record = record_of(result)
    trusted = [] if UNCHANGING in allow else levers_on_trust(config, record)
    if trusted and not _is_tuned_one(result, dataset):
        config = Fallback.of(record).plain
        verb = "stays" if len(trusted) == 1 else "stay"
        warnings.warn(
            f"loadtune: this result was tuned on another dataset, so {' and '.join(trusted)} "
            f"{verb} off and this loader runs {label(config)}. If this "
            f'one does not change either, give its loadtune.DataLoader allow="{UNCHANGING}".',
            stacklevel=3,
        )
    return _verified(config, record, dataset)


def capped(config: Config, result: Result, dataset: Any, most: int | None) -> Config:
    """`config` with at most `most` readers. A count that the user came with stands."""
    own = result.baseline
    if most is None or readers(config) <= most or config.num_workers == own.num_workers > 0:
        return config
    if not most or isinstance(dataset, torch.utils.data.IterableDataset):
        # It was checked at no other count.
        return own if readers(own) <= most or not errors(record_of(result)) else Config()
    if config.num_workers:
        return replace(config, num_workers=most)
    return replace(config, threads=most)


def _is_tuned_one(result: Result, dataset: Any) -> bool:
    work = record_of(result).work
    is_alike = work.dataset == type(dataset).__qualname__
    is_alike = is_alike and (work.iterable or length_of(dataset) == work.samples)
    return is_alike and was_tuned_on(result, dataset) is not False


def known_savings(result: Result, dataset: Any) -> Savings | None:
    """What the result's cache trial found, if that was on this very dataset."""
    is_same = was_tuned_on(result, dataset) and _is_tuned_one(result, dataset)
    return record_of(result).savings if is_same else None


def _verified(config: Config, record: Record, dataset: Any) -> Config:
    """`config`, without any workers that were not checked on this iterable dataset."""
    work = record.work
    own = record.baseline.num_workers
    if not isinstance(dataset, torch.utils.data.IterableDataset) or config.num_workers <= own:
        return config
    is_same = work.iterable and work.dataset == type(dataset).__qualname__
    if is_same and record.mode == "probe" and length_of(dataset) in (None, work.samples):
        return config
    warnings.warn(
        f"loadtune: this result did not check that {label(config)} give the same samples of this "
        f"iterable dataset, so it runs with num_workers={own}. Run loadtune.autotune on it.",
        stacklevel=4,
    )
    return replace(config, num_workers=own)


def supervise_fixed(
    loader: DataLoader[Any],
    options: Options,
    environment: LiveEnvironment,
    resources: LoaderResources,
) -> Supervisor:
    """Makes the supervisor for a loader's fixed settings, less the levers that do not fit."""
    assert options.fixed is not None
    source = Source.of(loader)
    fallback = options.fallback
    job = levers.job_of(loader, source, options.device, options.device)
    savings = resources.savings or _try_cache(loader, job, options.fixed, options.ignore)
    resources.savings = savings
    resources.is_sharded = job.is_sharded
    config = _without_misfits(options.fixed, job, savings, fallback)
    if fallback is None or not _moves_reading(config, fallback.asked, source):
        return Supervisor(config, config, Planner(environment, options, config, resources))
    planner = Planner(environment, options, fallback.asked, resources)
    is_safe = fallback.asked != fallback.unsafe
    supervisor = Supervisor(config, fallback.asked if is_safe else config, planner)
    supervisor.history.slowest = fallback.batch_seconds
    return supervisor


def _moves_reading(config: Config, asked: Config, source: Source) -> bool:
    """Whether samples may be read elsewhere, or less often, than under the user's settings."""
    drops_workers = asked.num_workers > 0 and not source.iterable
    return bool(readers(config) or config.sample_cache or drops_workers)


def _try_cache(
    loader: DataLoader[Any], job: Job, config: Config, ignore: tuple[str, ...]
) -> Savings:
    """Runs the cache trial that `config` needs, on copies of the dataset."""
    trial = levers.cache_trial_of(config, job)
    if trial is None:
        return Savings()
    try:
        # The keys are in a cycle, which would keep a dropped loader's workers and cache.
        with closing(TrialKeys(weakref.proxy(loader), WRITES_FILES not in ignore)) as sampled:
            keys = sampled.for_screen()
        savings = run_on_copies(
            lambda run: trial(run, keys, None, _TRIAL_SECONDS),
            job.source,
            keys,
            ignore,
            _TRIAL_SECONDS,
        )
    except LoadtuneError as error:
        return _untried(str(error))
    except WriteStopped as stopped:
        return _untried(stopped.finding.message)
    assert savings is not None
    return savings


def _untried(why: str) -> Savings:
    why = f"it could not be tried on a copy of the dataset ({why.rstrip('.')})"
    return Savings(why_not_kept=why, why_not_finished=why)


def _without_misfits(
    config: Config, job: Job, savings: Savings, fallback: Fallback | None
) -> Config:
    """`config` without the levers that do not fit, of which it warns once."""
    misfits = levers.misfits(config, job, savings)
    if not misfits:
        return config
    config = without(config, misfits)
    if fallback is not None and any(FIELD_TRAITS[name].allowed_by for name in misfits):
        # The rest of the settings were chosen to go with a cache.
        config = fallback.plain
    whys = "; ".join(f"{name} is passed over, since {why}" for name, why in misfits.items())
    warnings.warn(f"loadtune: {whys}. This loader runs {label(config)}.", stacklevel=2)
    return config
