"""Monitors a loader that must run exactly as it is, for `loadtune run`."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from loadtune import levers
from loadtune.levers.lever import Job
from loadtune.live.environment import LiveEnvironment
from loadtune.live.iterator import EpochIterator
from loadtune.live.monitors.background_screen import BackgroundScreen
from loadtune.live.monitors.job import JobState
from loadtune.live.monitors.monitor import EpochTimer
from loadtune.live.monitors.passive import PassiveMonitor, advice_space
from loadtune.live.options import Options
from loadtune.live.resume.progress import EpochProgress
from loadtune.measure.loop_stats import LoopCounter
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source, settings_of
from loadtune.pipeline.subclasses import custom_loader_finding
from loadtune.pipeline.transport import StockTransport
from loadtune.screen.keys import spread_keys
from loadtune.screen.screening import ScreenOptions
from loadtune.search.space import Space
from loadtune.system import torch_internals
from loadtune.system.process import fork
from loadtune.worker_gains import gains_trial


def start_watching(loader: DataLoader[Any], options: Options) -> PassiveMonitor:
    """Makes the monitor for `loader`, and for any like it that the same line makes later."""
    environment = LiveEnvironment()
    source = Source.of(loader)
    keys = spread_keys(loader)
    survey = options.survey(loader, source, environment)
    space = advice_space(source, survey)
    screen_options = ScreenOptions(space.baseline, options.ignore)
    tunable = None
    if custom_loader_finding(loader) is None:
        tunable = levers.space_for(levers.job_of(loader, source, None, None), *survey)
        screen_options = screen_options._replace(
            cache_trial=levers.cache_trial_for(tunable), gains_trial=gains_trial
        )
    screen = BackgroundScreen(environment, screen_options, keys)
    job = JobState(source, space, screen, LoaderResources())
    # A spawned screen would import the script again, and repeat whatever that prints.
    screens = fork.can_isolate(source.method) and (source.iterable or bool(keys))
    monitor = PassiveMonitor("watch", job, screens, tunable)
    job.attempt(monitor.screen_first)
    return monitor


def watch_epoch(
    monitor: PassiveMonitor, loader: DataLoader[Any], stock_iter: Callable[[], Iterator[Any]]
) -> EpochIterator:
    """Starts torch's own iterator with `stock_iter`, and times it."""
    source = Source.of(loader)
    config = settings_of(loader)
    timer = EpochTimer(monitor, source)
    with monitor.costs.starting(loader, source.method):
        stock = stock_iter()
    stage = timer.meter.around(StockTransport(stock, config))
    monitor.epoch_started(timer, config, torch_internals.worker_pids(stock))
    return EpochIterator(stage, stock, timer, EpochProgress(), LoopCounter())


def untimed_space(loader: DataLoader[Any], options: Options, environment: LiveEnvironment) -> Space:
    """The loader's work, machine and settings, for the record of one that nothing has timed."""
    source = Source.of(loader)
    return levers.space_for(Job(source), *options.survey(loader, source, environment))
