"""Which of a pinned loader's settings can be run: on its device, and on its dataset."""

import warnings
import weakref
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from loadtune import levers
from loadtune.levers.lever import Job
from loadtune.live.pinned import Fallback, on_trust
from loadtune.pipeline.source import length_of
from loadtune.records.config import ABOUT, UNCHANGING, Config, label, needs_device, readers, without
from loadtune.records.errors import LoadtuneError
from loadtune.records.record import Pick, Record, Savings
from loadtune.report.wording import errors
from loadtune.result import Result, record_of, was_tuned_on
from loadtune.screen.keys import TrialKeys
from loadtune.screen.screening import Screening, ScreenOptions
from loadtune.state.files.guard import WriteStopped
from loadtune.state.sandbox import WRITES_FILES
from loadtune.system.accelerator import devices
from loadtune.system.rng import may_borrow_rngs

# Rule of thumb: a rehearsal that takes longer has hung.
_REHEARSAL_SECONDS = 60.0


def for_device(given: Result | Config, device: torch.device | None) -> Config:
    """The settings to run. Those that need another device are never dropped in silence."""
    config = given.config if isinstance(given, Result) else given
    has = ["", *["device"] * (device is not None), *["CUDA device"] * devices.has_streams(device)]
    lacking = [
        name for name, about in ABOUT.items() if vars(config)[name] and about.needs not in has
    ]
    if not lacking:
        return config
    pick = record_of(given).without_device if isinstance(given, Result) else None
    pick = pick or Pick(config=without(config, lacking))
    gain = f", {pick.speedup:.2f} times as fast as your settings" if pick.speedup else ""
    needs = min(ABOUT[name].needs for name in lacking)
    warnings.warn(
        f"loadtune: {' and '.join(lacking)} need{'s' * (not lacking[1:])} a {needs}, so this "
        f"loader runs {label(pick.config)}{' (predicted)' if pick.predicted else ''}{gain}. "
        'Pass device="cuda" for all of the settings.',
        stacklevel=3,
    )
    return pick.config


def implied_device(given: Result | Config | None) -> torch.device | None:
    """A result from the CPU finishes its batches there, which moves nothing."""
    if not isinstance(given, Result) or record_of(given).work.device != "cpu":
        return None
    return devices.CPU if needs_device(given.config) else None


def for_dataset(config: Config, result: Result, dataset: Any, allow: tuple[str, ...]) -> Config:
    """What was checked of the tuned dataset, or promised of it, holds for no other."""
    record = record_of(result)
    trusted = [] if UNCHANGING in allow else on_trust(config, record)
    if trusted and not _is_tuned_one(result, dataset):
        config = Fallback.of(record).plain
        warnings.warn(
            f"loadtune: this result was tuned on another dataset, so {' and '.join(trusted)} "
            f"stay{'s' * (not trusted[1:])} off and this loader runs {label(config)}. If this "
            f'one does not change either, give its loadtune.DataLoader allow="{UNCHANGING}".',
            stacklevel=3,
        )
    return _verified(config, record, dataset)


def capped(config: Config, result: Result, dataset: Any, most: int | None) -> Config:
    """A count that the user came with was not loadtune's choice, and stands."""
    own = result.baseline
    if most is None or readers(config) <= most or config.num_workers == own.num_workers > 0:
        return config
    if not most or isinstance(dataset, torch.utils.data.IterableDataset):
        # A stream was checked at no other count.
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
    """Only this very dataset needs no rehearsal of its own."""
    is_same = was_tuned_on(result, dataset) and _is_tuned_one(result, dataset)
    return record_of(result).savings if is_same else None


def _verified(config: Config, record: Record, dataset: Any) -> Config:
    """A stream's samples depend on the worker count, which holds only where it was checked."""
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


def rehearse(loader: Any, job: Job, config: Config, ignore: tuple[str, ...]) -> Savings:
    if (cache_trial := levers.cache_trial_of(config, job)) is None:
        return Savings()
    terms = ScreenOptions(
        Config(), ignore, reads_here=may_borrow_rngs(), cache_trial=cache_trial, only_rehearses=True
    )
    try:
        # The keys are in a cycle, which would keep a dropped loader's workers and cache.
        weak: Any = weakref.proxy(loader)
        with closing(TrialKeys(weak, WRITES_FILES not in ignore)) as sampled:
            keys = sampled.for_screen()
        verdict = Screening(job.source, keys, terms, _REHEARSAL_SECONDS).wait()
        why = (
            verdict.refusal
            or (verdict.stop and verdict.stop.message)
            or "its reading cannot be isolated"
        )
    except LoadtuneError as error:
        return _untried(str(error))
    except WriteStopped as stopped:
        return _untried(stopped.finding.message)
    return verdict.savings or _untried(why)


def _untried(why: str) -> Savings:
    why = f"it could not be tried on a copy of the dataset ({why.rstrip('.')})"
    return Savings(why_not_kept=why, why_not_finished=why)


def fitted(config: Config, job: Job, savings: Savings, fallback: Fallback | None) -> Config:
    """`config` without the levers that do not fit, of which it warns once."""
    if not (misfits := levers.misfits(config, job, savings)):
        return config
    config = without(config, misfits)
    if fallback is not None and any(ABOUT[name].allowed_by for name in misfits):
        # The rest of the settings were chosen to go with a cache.
        config = fallback.plain
    whys = "; ".join(f"{name} is passed over, since {why}" for name, why in misfits.items())
    warnings.warn(f"loadtune: {whys}. This loader runs {label(config)}.", stacklevel=2)
    return config
