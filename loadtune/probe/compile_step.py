"""The third step: `torch.compile` is timed, off the budget, and offered to the search if sound."""

from typing import Any

from loadtune.levers.compile import why_compile_cannot_pay
from loadtune.pipeline.source import sampler_length
from loadtune.probe import agreement
from loadtune.probe.compiling import Compiler
from loadtune.probe.probe import Probe
from loadtune.records.findings import finding
from loadtune.records.log import log
from loadtune.search.cost_model import CostModel


def time_compile(probe: Probe, model: CostModel, wanted: bool | None) -> None:
    if probe.training.model is None or wanted is False:
        return
    reason = None if wanted else why_compile_cannot_pay(probe.space, model)
    if probe.training.is_compiled:
        reason = finding("already-compiled", "Your model is compiled, and was timed as it is.")
    if reason is not None:
        log.debug("%s", reason.message)
        probe.findings.append(reason)
        return
    probe.progress.show("compiling the model; this can take minutes, and Ctrl-C ends it")
    compiler = probe.runner.compiler = Compiler(probe.training)
    with probe.budget.paused():
        timed = compiler.measure(*_batches(probe))
        timed = agreement.worst(probe.ranks, timed, lambda c: (c.agrees is False, c.compiled_step))
    log.debug("Compiled: %s", timed)
    probe.findings += compiler.findings
    model.compilation = timed
    if timed is not None and timed.agrees is not False:
        probe.space.offered |= {"compile"}


def _batches(probe: Probe) -> tuple[list[Any], Any]:
    """Batches of full size, and the short last one if an epoch has one."""
    source, runner, size = probe.data.source, probe.runner, probe.data.loader.batch_size
    samples = None if source.iterable else sampler_length(probe.data.loader.sampler)
    if not (size and samples and samples > size and samples % size) or source.drop_last:
        return probe.batches, None
    full = [keys for keys in runner.items(len(probe.batches) + 1) if len(keys) == size]
    items = [*full, full[0][: samples % size]]
    *batches, short = (fetched.batch for fetched in runner.read(items, runner.fetching))
    return batches, short
