"""The third phase: times `channels_last` and `torch.compile`, and offers each if it is sound."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from loadtune.levers.compile import (
    LEAST_COMPILE_SECONDS,
    why_compile_cannot_pay,
    with_and_without_the_step,
)
from loadtune.levers.compile_mode import LEAST_GRAPH_SECONDS, mode_for
from loadtune.pipeline.source import sampler_length
from loadtune.probe.costs import TimedBatches
from loadtune.probe.probe import Probe
from loadtune.probe.step.channels_last import TIMING_SECONDS, LayoutTimer, can_convert
from loadtune.probe.step.compile import CompileTimer
from loadtune.probe.trials.epoch import StepChanges
from loadtune.probe.trials.loader import TrialLoader
from loadtune.records.config import is_allowed
from loadtune.records.errors import cause_of, describe_error
from loadtune.records.findings import Finding, finding
from loadtune.records.log import log
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import TIE
from loadtune.system.clock import perf_counter

# Rules of thumb: timing the other format takes about this many steps, and may take this share of
# the time that is left.
_LAYOUT_STEPS = 16
_LAYOUT_SHARE = 0.4
# Where `channels_last` is not allowed, only a job with this much stepping is told of it.
_WORTH_ADVICE_SECONDS = 30.0
# A step that is this little of the job leaves nothing to gain.
_LEAST_STEP_SHARE = 0.1


def time_step_changes(
    probe: Probe,
    loader: TrialLoader,
    model: CostModel,
    timed: TimedBatches,
    try_compile: bool | None,
) -> StepChanges:
    """Returns the changes that trials may make to the step."""
    changes: StepChanges = {}
    if _is_layout_worth_timing(probe, model):
        changes = _time_layout(probe, timed.batches)
    if probe.steps.training.model is None or try_compile is False:
        return changes
    work = probe.space.work
    mode = mode_for(model.costs, work) if is_allowed("compile_mode", work.allow) else None
    reason = _why_not_compile(probe, model, mode, is_asked_for=bool(try_compile))
    if reason is not None:
        log.debug("%s", reason.message)
        probe.findings.append(reason)
        return changes
    probe.progress.show("compiling the model; this can take minutes, and Ctrl-C ends it")
    # Compiling is off the budget, and on top of `channels_last` if that has won.
    converts = "channels_last" in probe.space.offered
    layout = changes["channels_last"]() if converts else nullcontext()
    with probe.budget.paused(), layout:
        batches, short_batch = _full_and_short_batches(probe, loader, timed)
        return {**changes, **_time_compile(probe, model, mode, batches, short_batch)}


def _is_layout_worth_timing(probe: Probe, model: CostModel) -> bool:
    """Whether `channels_last` could pay, and there is time to try it. All ranks answer alike."""
    work = probe.space.work
    step = model.costs.step or 0.0
    is_worth_advice = step * work.total_batches > _WORTH_ADVICE_SECONDS
    is_wanted = is_allowed("channels_last", work.allow) or is_worth_advice
    if model.costs.is_launch_bound or not is_wanted:
        return False
    left = probe.budget.deadline - perf_counter()
    has_time = _LAYOUT_STEPS * step + 4 * TIMING_SECONDS < _LAYOUT_SHARE * left
    if not probe.ranks.all_true(has_time and can_convert(probe.steps.training)):
        return False
    now, at_best = with_and_without_the_step(probe.space, model)
    if at_best > (1 - _LEAST_STEP_SHARE) * now:
        log.debug("channels_last was not timed: the loader could not feed a faster step")
        return False
    return True


def _time_layout(probe: Probe, batches: list[Any]) -> StepChanges:
    space = probe.space
    may_convert = is_allowed("channels_last", space.work.allow)
    probe.progress.show("timing the step with channels_last")
    own = None
    try:
        timer = LayoutTimer(probe.steps)
        own = timer.measure(batches)
    except Exception as error:
        if may_convert:
            probe.findings.append(_layout_failed(error.__cause__ or error))
    if own is None:
        probe.steps.free_memory()
    layout = probe.ranks.worst(own, lambda each: (each.agrees is False, each.step))
    space.update_facts(layout=layout)
    log.debug("With channels_last: %s", layout)
    if layout is None or layout.agrees is False or layout.step * (1 + TIE) >= layout.plain_step:
        return {}
    if may_convert:
        space.offer("channels_last")
    else:
        space.set_locked(space.locked | {"channels_last"})
    return {"channels_last": timer.applied}


def _layout_failed(error: BaseException) -> Finding:
    message = f"With channels_last, the step raised {describe_error(error).rstrip('.')}."
    return finding("layout-failed", message, cause=cause_of(error))


def _why_not_compile(
    probe: Probe, model: CostModel, mode: str | None, *, is_asked_for: bool
) -> Finding | None:
    if probe.steps.training.is_compiled:
        return finding("already-compiled", "Your model is compiled, and was timed as it is.")
    if is_asked_for:
        return None
    least = LEAST_GRAPH_SECONDS if mode == "cudagraphs" else LEAST_COMPILE_SECONDS
    return why_compile_cannot_pay(probe.space, model, least)


def _time_compile(
    probe: Probe, model: CostModel, mode: str | None, batches: list[Any], short_batch: Any
) -> StepChanges:
    space = probe.space
    timer = CompileTimer(probe.steps, mode)
    own = timer.measure(batches, short_batch)
    compilation = probe.ranks.worst(own, lambda each: (each.agrees is False, each.compiled_step))
    log.debug("Compiled: %s", compilation)
    probe.findings.extend(timer.findings)
    if compilation is None:
        return {}
    converts = "channels_last" in space.offered
    model.compilation = replace(compilation, after_layout=converts)
    if compilation.agrees is False:
        return {}
    space.update_facts(compiled_with={"compile_mode": mode, "channels_last": converts})
    space.offer("compile")
    if mode is not None:
        space.offer("compile_mode")
    return {"compile": timer.applied}


def _full_and_short_batches(
    probe: Probe, loader: TrialLoader, timed: TimedBatches
) -> tuple[list[Any], Any]:
    """Batches of full size, and the short last batch of an epoch, or None if it has none."""
    source = loader.source
    size = probe.data.loader.batch_size
    samples = None if source.iterable else sampler_length(probe.data.loader.sampler)
    if source.drop_last or not (size and samples and samples > size and samples % size):
        return timed.batches, None
    full = [keys for keys in loader.items(len(timed.batches) + 1) if len(keys) == size]
    items = [*full, full[0][: samples % size]]
    *batches, short = (fetched.batch for fetched in loader.read(items, timed.fetch_mode))
    return batches, short
