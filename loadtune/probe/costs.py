"""The second step: making a batch, copying it and the step are each timed alone."""

from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch

from loadtune import levers
from loadtune.measure.calls import time_calls
from loadtune.measure.gpu_timing import busy_seconds
from loadtune.pipeline.device import to_device
from loadtune.pipeline.source import count_batches
from loadtune.pipeline.stage import FetchedBatch
from loadtune.probe import all_ranks
from loadtune.probe.arguments import no_batch_error
from loadtune.probe.probe import Probe
from loadtune.probe.step.training import Training
from loadtune.probe.trials.readers import Fetching
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.records.findings import finding, stay_where_read
from loadtune.records.log import log
from loadtune.records.record import Costs
from loadtune.screen.epoch_counter import EpochCounter
from loadtune.screen.narrowing import note_batch
from loadtune.search.model.cost_model import CostModel
from loadtune.state.files.guard import WriteStopped
from loadtune.state.graph.walk import Graph
from loadtune.state.reading import changed_by_loop
from loadtune.state.summary import bytes_of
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
# Of the budget: what the screen leaves.
_COUNTING_SHARE = 0.3


def measure_costs(probe: Probe) -> CostModel | None:
    """None if there is nothing to search, or no time for it."""
    space = probe.space
    runner = probe.runner
    ranks = probe.ranks
    costs = None
    if runner.verdict.stop or not space.allowed():
        return None
    probe.progress.show("timing a batch and the step, each alone")
    try:
        with suppress(OutOfTime):
            costs = _costs_of_excerpts_or_batches(probe)
    except WriteStopped as stopped:
        runner.stopped = stopped.finding
    if probe.data.source.iterable:
        _count_epoch(probe)
    space.work = max(ranks.exchange(space.work), key=lambda w: (w.batches, w.batch_bytes or 0))
    space.batch_tensors = max(ranks.exchange(space.batch_tensors))
    space.hazards = max(ranks.exchange(space.hazards), key=len)
    all_ranks.same_levers(ranks, space)
    costs = all_ranks.worst(ranks, costs, lambda c: c.batch_cpu + c.batch_wait + (c.step or 0.0))
    if any(ranks.exchange(runner.stopped)):
        return None
    if costs is None:
        budget = probe.budget.seconds
        message = f"A few samples and one step took longer than the budget of {budget:g} s."
        probe.findings.append(finding("too-slow", message, budget=4 * budget))
        return None
    log.debug("Each timed alone: %s", costs)
    return CostModel(costs, space)


def _costs_of_excerpts_or_batches(probe: Probe) -> Costs:
    try:
        return _costs(probe)
    except LoadtuneError:
        # The collate_fn or the step may have refused samples that repeat.
        if probe.runner.fetching == Fetching.BATCHES:
            raise
        probe.runner.allows_excerpts = False
    return _costs(probe)


def _count_epoch(probe: Probe) -> None:
    space = probe.space
    source = probe.data.source
    runner = probe.runner
    budget = probe.budget
    workers = (runner.simplest if space.objection(space.baseline) else space.baseline).num_workers
    seconds = _COUNTING_SHARE * budget.seconds
    probe.counter = EpochCounter(
        source, runner.verdict, workers, seconds, budget.deadline, space.work.ignore
    )
    if space.work.epoch_batches is None:
        probe.progress.show("counting the samples in an epoch")
        if samples := probe.counter.samples():
            batches = count_batches(source, samples) or None
            space.work = replace(space.work, samples=samples, epoch_batches=batches)


def _costs(probe: Probe) -> Costs:
    space = probe.space
    training = probe.training
    ready = _read_a_few(probe)
    probe.batches = [fetched.batch for fetched in ready]
    note_batch(space, largest := max(probe.batches, key=bytes_of))
    levers.check_batch(space, largest, training.device)
    pins = any(config.pin_memory for config in space.allowed()) and devices.can_pin(training.device)
    watch = None
    if training.has_step and not space.is_harmful(space.baseline):
        graph = Graph.of(probe.data.source, skipped=probe.runner.verdict.memo.scratch)
        watch = StateWatch(graph, has_modes=False)
    stream = torch.default_generator.get_state()
    # Training holds one batch on the device, so several may be what does not fit.
    for held in (probe.batches, probe.batches[:1]):
        try:
            figures = _time_step(held, training, probe.budget.deadline)
            figures |= _time_copies(held[0], training, pins)
            break
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            if held is not probe.batches:
                raise LoadtuneError(
                    f"One step does not fit in the device's memory ({describe_error(error)}). "
                    "Lower the batch size, or free the memory that other work holds."
                ) from error
        training.free_memory()
    if not torch.equal(stream, torch.default_generator.get_state()):
        levers.note_step_draws(space)
    if watch is not None and (changes := watch.changes()):
        space.rule_out(stay_where_read(changed_by_loop(changes), space.baseline))
    # The first batch also warms the caches and the allocator.
    costs = [fetched.cost for fetched in (ready[1:] or ready)]
    cpu = fmean(cost.cpu for cost in costs)
    wait = fmean(cost.waiting for cost in costs)
    startup = probe.runner.verdict.costs.startup_seconds
    return Costs(batch_cpu=cpu, batch_wait=wait, startup=startup, **figures)


def _read_a_few(probe: Probe) -> list[FetchedBatch]:
    """A whole first batch pays for imports and set-up, so then there are at least two."""
    runner = probe.runner
    ready = list[FetchedBatch]()
    with closing(runner.read(runner.items(_MOST_BATCHES), runner.fetching)) as batches:
        for fetched in batches:
            ready.append(fetched)
            too_large = len(ready) * bytes_of(fetched.batch) > _MOST_BYTES
            enough = too_large or sum(each.cost.seconds for each in ready) > _READING_SECONDS
            is_warm = runner.fetching == Fetching.EXCERPTS or len(ready) > 1
            if len(ready) == _MOST_BATCHES or (enough and is_warm):
                break
    if not ready:
        raise no_batch_error(probe.data.source)
    return ready


def _time_step(batches: list[Any], training: Training, deadline: float) -> dict[str, Any]:
    if not training.has_step:
        return {}
    device = training.device
    moved = [to_device(batch, training.device) for batch in batches]
    timed = partial(time_calls, training.train, moved, device)
    with training.keeping_other_modules():
        first = timed(0.0)
    if perf_counter() > deadline:
        raise OutOfTime
    step = timed(_WARM_UP_SECONDS)
    # A long step that took as long as the first needs no third timing.
    settled = step.seconds > _STEPPING_SECONDS and first.seconds < 1.1 * step.seconds
    if not settled and perf_counter() + step.seconds < deadline:
        step = timed(_STEPPING_SECONDS)
    has_time = perf_counter() + 2 * step.seconds < deadline
    busy = busy_seconds(training.train, moved, step.seconds, device) if has_time else None
    launch = None if device.type == "cpu" else step.launch
    return {"step": step.seconds, "step_cpu": step.cpu, "step_busy": busy, "step_launch": launch}


def _time_copies(batch: Any, training: Training, pins: bool) -> dict[str, Any]:
    device = training.device

    def seconds_to_copy(batch: Any) -> float:
        to_device(batch, device)
        return time_calls(lambda b: to_device(b, device), [batch], device, _COPYING_SECONDS).seconds

    figures = {} if device.type == "cpu" else {"copy": seconds_to_copy(batch)}
    if pins:
        with devices.selected(device):
            figures["copy_pinned"] = seconds_to_copy(torch_internals.pin_batch(batch))
    return figures
