"""The second phase: making a batch, copying it and the step are each timed alone."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch

from loadtune import levers
from loadtune.measure.calls import time_calls
from loadtune.measure.gpu_timing import busy_seconds
from loadtune.pipeline.device import to_device
from loadtune.pipeline.source import count_batches
from loadtune.pipeline.stage import FetchedBatch
from loadtune.probe.probe import Probe
from loadtune.probe.step.runner import StepRunner
from loadtune.probe.trials.errors import no_batch_error
from loadtune.probe.trials.loader import TrialLoader
from loadtune.probe.trials.readers import FetchMode
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.records.findings import Finding, finding, stay_where_read
from loadtune.records.log import log
from loadtune.records.record import Costs
from loadtune.screen.epoch_counter import EpochCounter
from loadtune.screen.narrowing import note_batch
from loadtune.search.model.cost_model import CostModel
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import changed_by_loop
from loadtune.state.values.summary import bytes_of
from loadtune.state.watch import StateWatch
from loadtune.system import torch_internals
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter
from loadtune.system.process.workers import OutOfTime

# Rule of thumb: these are first guesses, which trials correct, so together they take a third of a
# second and hold no more batches than a loader would.
_MOST_BATCHES = 6
_MOST_BYTES = 256 * 2**20
_READING_SECONDS = 0.1
_WARM_UP_SECONDS = 0.05
_STEPPING_SECONDS = 0.15
_COPYING_SECONDS = 0.02
# The share of the budget for counting the epochs of an iterable dataset.
_COUNTING_SHARE = 0.3


class TimedBatches(NamedTuple):
    """A few real batches, how they were read, and their costs on this rank."""

    batches: list[Any]
    fetch_mode: FetchMode
    costs: Costs


def measure_costs(probe: Probe, loader: TrialLoader) -> TimedBatches | None:
    """Times a few batches on this rank. Returns None if it was stopped, or ran out of time."""
    probe.progress.show("timing a batch and the step, each alone")
    with loader.stopping_at_a_write(), suppress(OutOfTime):
        if loader.quickest_fetch_mode() == FetchMode.EXCERPTS:
            # An excerpt repeats samples, which the collate_fn or the step may refuse.
            with suppress(LoadtuneError):
                return _time_batches(probe, loader, FetchMode.EXCERPTS)
        return _time_batches(probe, loader, FetchMode.BATCHES)
    return None


def count_epoch(probe: Probe, loader: TrialLoader) -> EpochCounter:
    """Learns an iterable dataset's length, if it has none. Returns the counter, for later use."""
    space = probe.space
    budget = probe.budget
    config = loader.simplest if space.objection(space.baseline) else space.baseline
    seconds = _COUNTING_SHARE * budget.seconds
    counter = EpochCounter(
        loader.source,
        loader.verdict,
        config.num_workers,
        seconds,
        budget.deadline,
        space.work.ignore,
    )
    if space.work.epoch_batches is None:
        probe.progress.show("counting the samples in an epoch")
        if samples := counter.samples():
            batches = count_batches(loader.source, samples) or None
            space.set_work(replace(space.work, samples=samples, epoch_batches=batches))
    return counter


def joint_cost_model(
    probe: Probe, own: TimedBatches | None, stopped: Finding | None
) -> CostModel | None:
    """A model of the slowest rank's costs. None if any rank was stopped, or ran out of time."""
    ranks = probe.ranks
    ranks.agree_on_space(probe.space)
    costs = ranks.worst(None if own is None else own.costs, _seconds_for_a_batch)
    if ranks.all_findings(stopped):
        return None
    if costs is None:
        budget = probe.budget.seconds
        message = f"A few samples and one step took longer than the budget of {budget:g} s."
        probe.findings.append(finding("too-slow", message, cause="budget", budget=4 * budget))
        return None
    log.debug("Each timed alone: %s", costs)
    return CostModel(costs, probe.space)


def _seconds_for_a_batch(costs: Costs) -> float:
    return costs.batch_cpu + costs.batch_wait + (costs.step or 0.0)


def _time_batches(probe: Probe, loader: TrialLoader, fetch_mode: FetchMode) -> TimedBatches:
    """Reads a few batches and trains on them. What that shows to be harmful is ruled out."""
    space = probe.space
    fetched = _read_a_few(loader, fetch_mode)
    batches = [each.batch for each in fetched]
    largest = max(batches, key=bytes_of)
    note_batch(space, largest)
    levers.check_batch(space, largest, probe.steps.device)
    # The first batch also warms the caches and the allocator.
    warm = fetched[1:] or fetched
    costs = Costs(
        batch_cpu=fmean(each.cost.cpu for each in warm),
        batch_wait=fmean(each.cost.waiting for each in warm),
        startup=loader.verdict.costs.startup_seconds,
    )
    watch = None
    if space.work.has_step and not space.is_harmful(space.baseline):
        graph = Graph.of(loader.source, skipped=loader.verdict.memo.scratch)
        watch = StateWatch(graph, has_modes=False)
    rng_state = torch.default_generator.get_state()
    costs = _with_device_costs(costs, probe, batches)
    if not torch.equal(rng_state, torch.default_generator.get_state()):
        levers.note_step_draws(space)
    changes = None if watch is None else watch.changes()
    if changes:
        space.rule_out(stay_where_read(changed_by_loop(changes), space.baseline))
    return TimedBatches(batches, fetch_mode, costs)


def _read_a_few(loader: TrialLoader, fetch_mode: FetchMode) -> list[FetchedBatch]:
    # A whole first batch pays for imports and set-up, which an excerpt leaves out.
    least = 1 if fetch_mode == FetchMode.EXCERPTS else 2
    ready: list[FetchedBatch] = []
    with closing(loader.read(loader.items(_MOST_BATCHES), fetch_mode)) as batches:
        for fetched in batches:
            ready.append(fetched)
            is_large = len(ready) * bytes_of(fetched.batch) > _MOST_BYTES
            is_long = sum(each.cost.seconds for each in ready) > _READING_SECONDS
            if len(ready) == _MOST_BATCHES or (len(ready) >= least and (is_large or is_long)):
                break
    if not ready:
        raise no_batch_error(loader.source)
    return ready


def _with_device_costs(costs: Costs, probe: Probe, batches: list[Any]) -> Costs:
    """Adds the times of the step, and of copying a batch to the device."""
    steps = probe.steps
    may_pin = any(config.pin_memory for config in probe.space.allowed())
    pins = may_pin and devices.can_pin(steps.device)

    def timed(held: list[Any]) -> Costs:
        with_step = _with_step(costs, steps, held, probe.budget.deadline)
        return _with_copies(with_step, held[0], steps.device, pins)

    try:
        return timed(batches)
    except RuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
    steps.free_memory()
    try:
        # Training holds one batch on the device, so several may be what did not fit.
        return timed(batches[:1])
    except RuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
        raise LoadtuneError(
            f"One step does not fit in the device's memory ({describe_error(error)}). "
            "Lower the batch size, or free the memory that other work holds."
        ) from error


def _with_step(costs: Costs, steps: StepRunner, batches: list[Any], deadline: float) -> Costs:
    if not steps.training.has_step:
        return costs
    device = steps.device
    moved = [to_device(batch, device) for batch in batches]
    timed = partial(time_calls, steps.train, moved, device)
    with steps.guard.keeping_called_modules():
        first = timed(0.0)
    if perf_counter() > deadline:
        raise OutOfTime
    step = timed(_WARM_UP_SECONDS)
    # A long step that took as long as the first needs no third timing.
    is_settled = step.seconds > _STEPPING_SECONDS and first.seconds < 1.1 * step.seconds
    if not is_settled and perf_counter() + step.seconds < deadline:
        step = timed(_STEPPING_SECONDS)
    has_time = perf_counter() + 2 * step.seconds < deadline
    busy = busy_seconds(steps.train, moved, step.seconds, device) if has_time else None
    launch = None if device.type == "cpu" else step.launch
    return replace(costs, step=step.seconds, step_cpu=step.cpu, step_busy=busy, step_launch=launch)


def _with_copies(costs: Costs, batch: Any, device: torch.device, pins: bool) -> Costs:
    if device.type != "cpu":
        costs = replace(costs, copy=_seconds_to_copy(batch, device))
    if pins:
        with devices.selected(device):
            pinned = torch_internals.pin_batch(batch)
            costs = replace(costs, copy_pinned=_seconds_to_copy(pinned, device))
    return costs


def _seconds_to_copy(batch: Any, device: torch.device) -> float:
    def copy(batch: Any) -> None:
        to_device(batch, device)

    # The first copy allocates.
    copy(batch)
    return time_calls(copy, [batch], device, _COPYING_SECONDS).seconds
