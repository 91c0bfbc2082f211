"""The third step: the changes that the step's costs point to are timed, and offered if sound."""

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
from loadtune.probe import all_ranks
from loadtune.probe.probe import Probe
from loadtune.probe.step.channels_last import TIMING_SECONDS, Converter, can_convert
from loadtune.probe.step.compile import Compiler
from loadtune.records.config import is_allowed
from loadtune.records.errors import describe_error
from loadtune.records.findings import finding
from loadtune.records.log import log
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import TIE
from loadtune.system.clock import perf_counter

# Rules of thumb. Timing the other format takes about this many steps, and may take this share of
# the time that is left. Where it is not allowed, only a job with this much stepping is told of it.
_LAYOUT_STEPS = 16
_LAYOUT_SHARE = 0.4
_WORTH_ADVICE_SECONDS = 30.0
# A step that is this little of the job leaves nothing to gain.
_LEAST_STEP_SHARE = 0.1


def time_layout(probe: Probe, model: CostModel) -> None:
    space = probe.space
    costs = model.costs
    layout = None
    step = costs.step or 0.0
    is_open = is_allowed("channels_last", space.work.allow)
    if costs.is_launch_bound or not (
        is_open or step * space.work.total_batches > _WORTH_ADVICE_SECONDS
    ):
        return
    left = probe.budget.deadline - perf_counter()
    has_time = _LAYOUT_STEPS * step + 4 * TIMING_SECONDS < _LAYOUT_SHARE * left
    if not all(probe.ranks.exchange(has_time and can_convert(probe.training))):
        return
    now, at_best = with_and_without_the_step(space, model)
    if at_best > (1 - _LEAST_STEP_SHARE) * now:
        return log.debug("channels_last was not timed: the loader could not feed a faster step")
    probe.progress.show("timing the step with channels_last")
    try:
        converter = Converter(probe.training)
        layout = converter.measure(probe.batches)
    except Exception as error:
        message = f"With channels_last, the step raised {describe_error(error.__cause__ or error)}"
        probe.findings += [finding("layout-failed", f"{message.rstrip('.')}.")] * is_open
    if layout is None:
        probe.training.free_memory()
    layout = space.layout = all_ranks.worst(
        probe.ranks, layout, lambda t: (t.agrees is False, t.step)
    )
    log.debug("With channels_last: %s", layout)
    if layout and layout.agrees is not False and layout.step * (1 + TIE) < layout.plain_step:
        probe.runner.step_changes["channels_last"] = converter.applied
        if is_open:
            space.offered |= {"channels_last"}
        else:
            space.locked |= {"channels_last"}


def time_compile(probe: Probe, model: CostModel, wanted: bool | None) -> None:
    """Off the budget, and on top of `channels_last` if that has won."""
    space = probe.space
    if probe.training.model is None or wanted is False:
        return
    mode = (
        mode_for(model.costs, space.work) if is_allowed("compile_mode", space.work.allow) else None
    )
    least = LEAST_GRAPH_SECONDS if mode == "cudagraphs" else LEAST_COMPILE_SECONDS
    reason = None if wanted else why_compile_cannot_pay(space, model, least)
    if probe.training.is_compiled:
        reason = finding("already-compiled", "Your model is compiled, and was timed as it is.")
    if reason is not None:
        log.debug("%s", reason.message)
        probe.findings.append(reason)
        return
    probe.progress.show("compiling the model; this can take minutes, and Ctrl-C ends it")
    compiler = Compiler(probe.training, mode)
    converts = "channels_last" in space.offered
    layout = probe.runner.step_changes["channels_last"] if converts else nullcontext
    with probe.budget.paused(), layout():
        timed = compiler.measure(*_batches(probe))
        timed = all_ranks.worst(probe.ranks, timed, lambda c: (c.agrees is False, c.compiled_step))
    log.debug("Compiled: %s", timed)
    probe.findings += compiler.findings
    model.compilation = timed and replace(timed, after_layout=converts)
    if timed is not None and timed.agrees is not False:
        probe.runner.step_changes["compile"] = compiler.applied
        space.compiled_with = {"compile_mode": mode, "channels_last": converts}
        space.offered |= {"compile", "compile_mode"} if mode else {"compile"}


def _batches(probe: Probe) -> tuple[list[Any], Any]:
    """Batches of full size, and the short last one if an epoch has one."""
    source = probe.data.source
    runner = probe.runner
    size = probe.data.loader.batch_size
    samples = None if source.iterable else sampler_length(probe.data.loader.sampler)
    if not (size and samples and samples > size and samples % size) or source.drop_last:
        return probe.batches, None
    full = [keys for keys in runner.items(len(probe.batches) + 1) if len(keys) == size]
    items = [*full, full[0][: samples % size]]
    *batches, short = (fetched.batch for fetched in runner.read(items, runner.fetching))
    return batches, short
