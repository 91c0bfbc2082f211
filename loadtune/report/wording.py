"""The sentences that the text and HTML reports share."""

from dataclasses import asdict

from loadtune.records import sample_parts, units
from loadtune.records.config import (
    DEFAULT_PREFETCH,
    FIELD_TRAITS,
    SIZES,
    Config,
    argument_code,
    changes_step,
    in_workers,
    is_stock,
    label,
    loader_kwargs,
    needs_device,
    settings_for,
    without,
)
from loadtune.records.finding_table import Tag
from loadtune.records.findings import Finding, has_tag
from loadtune.records.projection import StepCost, with_gpu_time
from loadtune.records.record import Pick, Record, Trial
from loadtune.report.trial_table import TrialRow, rows

_CHECK_VERDICTS = {
    True: "Safe: the samples that were read show no fault in {}.",
    False: "Not safe: {}.",
    None: "Could not tell whether it is safe: {}.",
}
_AGREEMENT = {True: "matches eager", False: "differs from eager", None: "is too random to check"}


def errors(record: Record) -> list[Finding]:
    """The findings for which the user's own settings are at fault."""
    return [item for item in record.findings if item.severity == "error"]


def limit(record: Record) -> Finding | None:
    """The diagnosis: the finding that says what limits the job."""
    return next((item for item in record.findings if has_tag(item, Tag.LIMIT)), None)


def other_findings(record: Record) -> list[Finding]:
    """The warnings and notes, without those that are ignored or that the limit has told of."""
    diagnosis = limit(record)
    return [
        item
        for item in record.findings
        if item.severity != "error"
        and not has_tag(item, Tag.LIMIT)
        and item.code not in record.work.ignore
        and not _is_advised_by(diagnosis, item)
    ]


def _is_advised_by(diagnosis: Finding | None, item: Finding) -> bool:
    """Whether `item` is the hint from which the diagnosis has taken its advice and its gain."""
    if diagnosis is None or not has_tag(item, Tag.HINT):
        return False
    return item.numbers.get("gain") == diagnosis.numbers.get("gain")


def ignored(record: Record) -> str | None:
    met = [item.code for item in record.findings if item.code in record.work.ignore]
    return f"Ignored, as you asked: {', '.join(met)}." if met else None


def verdict(record: Record) -> str:
    """The report's first sentence."""
    best = record.best
    yours = label(record.baseline)
    if record.mode == "check":
        return _CHECK_VERDICTS[record.safe].format(f"{record.work.dataset} with {yours}")
    if errors(record):
        if best.config == record.baseline:
            return "Your training has a bug that no loader setting avoids."
        return f"Your settings ({yours}) are not safe here. Use {label(best.config)}."
    if best.speedup is None:
        return _verdict_with_no_comparison(record)
    if best.speedup == 1.0 or best.config == record.baseline:
        return f"Keep your settings ({label(best.config)}): {_why_keep(record)}."
    lead = "Now at" if tunes_itself(record) else "Use"
    return f"{lead} {label(best.config)}: {_gain(record, best)} ({yours})."


def _verdict_with_no_comparison(record: Record) -> str:
    config = record.best.config
    yours = label(record.baseline)
    if config == record.baseline:
        return f"Keep your settings ({yours}): no comparison was finished."
    added = in_workers(config)
    if record.mode == "live" and without(config, added) == record.baseline:
        words = ", ".join(FIELD_TRAITS[name].word for name in added)
        return f"Your settings ({yours}) stand, made faster by {words}."
    if tunes_itself(record):
        return f"Now at {label(config)}, which has not been timed against your settings ({yours})."
    return f"Use {label(config)}: your settings ({yours}) could not be timed."


def tunes_itself(record: Record) -> bool:
    """Whether the loader takes its own advice. That of an iterable dataset only gives it."""
    return record.mode == "live" and not record.work.iterable


def _why_keep(record: Record) -> str:
    if any(has_tag(item, Tag.HINT) for item in record.findings):
        return "those that are predicted to be faster need your go-ahead"
    timed = {row.config: row.job for row in rows(record) if row.job and not row.predicted}
    own = timed.pop(record.best.config, None)
    if own is None or not timed or record.mode == "watch":
        if any(item.severity == "warning" for item in record.findings) or record.skipped:
            return "nothing that is safe here is predicted to be clearly faster"
        return "nothing is predicted to be clearly faster"
    if min(timed.values()) >= own:
        return "nothing measured faster"
    return "nothing usable measured clearly faster"


def _gain(record: Record, pick: Pick) -> str:
    error = f" +/- {pick.speedup_error:.2f}" if pick.speedup_error else ""
    if record.work.has_step:
        subject = "training is predicted to be" if pick.predicted else "training is"
    else:
        subject = "batches are predicted to arrive" if pick.predicted else "batches arrive"
    return f"{subject} {pick.speedup:.2f}{error} times as fast as with your settings"


def stock_settings(record: Record) -> list[str]:
    """The keyword arguments for torch's own loader, as code."""
    return [f"{name}={value}" for name, value in loader_kwargs(record.stock.config).items()]


def snippets(record: Record) -> list[tuple[str, str]]:
    """Code to paste, each piece after its caption."""
    if record.mode == "check":
        return []
    best = record.best.config
    if is_stock(best) and not (record.work.cache_dir and best.num_workers):
        pieces = [("Settings to paste:", _stock_loader_code(record))]
    else:
        pieces = [
            ("Settings to paste:", _own_loader_code(record)),
            (f"With torch's own loader{_speedup_aside(record.stock)}:", _stock_loader_code(record)),
        ]
    if changes_step(best):
        verb = "Compile" if best.compile else "Convert"
        pieces.append((f"{verb} the model in place:", "model = result.apply(model)"))
    return pieces


def _stock_loader_code(record: Record) -> str:
    code = _call_code("DataLoader(", ["...", *stock_settings(record)], first_line=3)
    if record.stock.config.pin_memory and record.mode == "probe":
        code += "\n# and in the loop: x.to(device, non_blocking=True)"
    return code


def _own_loader_code(record: Record) -> str:
    best = record.best.config
    # The step's settings are applied to the model, and not given to the loader.
    left_out = settings_for(best, "step") | {"prefetch_factor": DEFAULT_PREFETCH}
    sizes = {name: units.whole_megabytes(getattr(best, name)) for name in SIZES}
    arguments = [
        argument_code(name, value)
        for name, value in (asdict(best) | sizes).items()
        if value and value != left_out.get(name)
    ]
    config = _call_code("config = loadtune.Config(", arguments, first_line=2)
    work = record.work
    keywords = {
        "device": work.device if needs_device(best) else None,
        "cache_dir": work.cache_dir,
    }
    given = [f"{name}={value!r}" for name, value in keywords.items() if value]
    if work.max_disk:
        given.append(f"max_disk={units.size_code(work.max_disk)}")
    loader = _call_code("loadtune.DataLoader(", ["...", "config=config", *given], first_line=3)
    return f"{config}\n{loader}"


def _call_code(opening: str, arguments: list[str], first_line: int) -> str:
    """A call with `first_line` arguments on its first line, and two on each of the others."""
    lines = [arguments[:first_line]]
    lines += [arguments[at : at + 2] for at in range(first_line, len(arguments), 2)]
    line_break = ",\n" + " " * len(opening)
    return f"{opening}{line_break.join(', '.join(line) for line in lines)})"


def _speedup_aside(pick: Pick) -> str:
    if pick.speedup is None:
        return ""
    predicted = ", predicted" if pick.predicted else ""
    return f" ({pick.speedup:.2f} times as fast{predicted})"


def gpu_sentence(record: Record) -> str | None:
    """The three parts of GPU time, for the chosen settings and for the user's own."""
    if not (record.work.on_cuda and record.work.has_step and record.costs):
        return None
    best = record.best
    chosen = _gpu_row(record, best.config, best.job_seconds)
    if chosen is None or chosen.median("gpu_data_wait") is None:
        return f"GPU time: {units.NOT_MEASURED}."
    parts = ("gpu_busy", "gpu_data_wait", "gpu_launch_wait", "gpu_idle")
    busy, data, launch, idle = (units.percent(chosen.median(part)) for part in parts)
    lead = "GPU time (predicted)" if chosen.predicted else "GPU time"
    if chosen.median("gpu_idle") is None:
        return f"{lead}: {data} waiting for data. Busy time, and so idle time: {idle}."
    return (
        f"{lead}: {busy} busy, {data} waiting for data, {launch} waiting for the host's launches. "
        f"It idles {idle} of the job{_baseline_idle_clause(record)}."
    )


def _baseline_idle_clause(record: Record) -> str:
    best = record.best
    if record.baseline == best.config:
        return ""
    job = best.speedup * best.job_seconds if best.speedup and best.job_seconds else None
    row = _gpu_row(record, record.baseline, job)
    if row is None or row.median("gpu_idle") is None:
        return ""
    predicted = " (predicted)" if row.predicted else ""
    return f"; with your settings, {units.percent(row.median('gpu_idle'))}{predicted}"


def _gpu_row(record: Record, config: Config, job: float | None) -> TrialRow | None:
    """The row of `config`. If that was not timed, one predicted from its `job` seconds."""
    row = next((row for row in rows(record) if row.config == config and row.job), None)
    if row is not None or job is None or record.costs is None:
        return row
    guess = Trial(config=config, phase="sample", job_seconds=job)
    step = StepCost.under(config, record.costs, record.compilation, record.layout)
    return TrialRow(record, [with_gpu_time(guess, record.work, record.costs, step)])


def describe_job(record: Record) -> str:
    """One sentence on the data, the model, the job's length and the machine."""
    work = record.work
    machine = record.machine
    parts = [work.dataset]
    if work.samples is not None:
        parts.append(units.count(work.samples, "sample"))
    parts.append(f"batch size {work.batch_size}" if work.batch_size else "no fixed batch size")
    if work.model:
        parts.append(f"{work.model} on {work.device}")
    if work.steps:
        length = units.count(work.steps, "step")
    else:
        length = units.count(work.epochs or 1, "epoch")
    if record.mode == "probe":
        parts.append(length)
    elif record.mode != "check":
        parts.append(f"scored over {length}")
    cores = units.count(machine.cores, "usable core")
    where = [cores, machine.start_method, f"torch {machine.torch}"]
    if machine.gpu is not None:
        where.append(machine.gpu.name)
    if work.ranks > 1:
        where.append(units.count(work.ranks, "rank"))
    return f"{', '.join(parts)}; {', '.join(where)}."


def floor_seconds(record: Record) -> float | None:
    """The time that the job would take if data cost nothing."""
    if record.costs is None or record.costs.step is None:
        return None
    step = StepCost.under(record.best.config, record.costs, record.compilation, record.layout)
    return (step.seconds or 0.0) * record.work.total_batches + step.setup


def facts(record: Record) -> list[str]:
    """The sentences that follow the table of trials, one for each thing that was measured."""
    lines = []
    costs = record.costs
    floor = floor_seconds(record)
    timed = (row for row in rows(record) if not row.predicted)
    chosen = next((row for row in timed if row.config == record.best.config), None)
    if record.waited_seconds is not None and record.seconds:
        lines.append(
            f"The loop waited {units.seconds(record.waited_seconds)} for "
            f"{units.count(record.delivered_batches or 0, 'batch', 'batches')}, "
            f"{units.percent(min(1.0, record.waited_seconds / record.seconds))} of its time."
        )
    if floor and record.best.job_seconds:
        takes = "takes" if chosen else "is predicted to take"
        lines.append(
            f"The step alone would take {units.seconds(floor)}; the job {takes} "
            f"{record.best.job_seconds / floor:.2f} times that."
        )
    if costs is not None and costs.copy is not None:
        lines.append(
            f"Copying a batch to the device takes {units.seconds(costs.copy)}; "
            f"pinned, {units.seconds(costs.copy_pinned)}."
        )
    if (other := record.without_device) is not None:
        settings = f"{label(other.config)}{_speedup_aside(other)}"
        lines.append(f"If you do not pass device= to result.apply, the loader uses {settings}.")
    if chosen is not None and chosen.median("gpu_memory_bytes") is not None:
        on_host = units.size(chosen.median("memory_bytes"))
        on_gpu = units.size(chosen.median("gpu_memory_bytes"))
        lines.append(f"Memory in use: {on_host}, and {on_gpu} on the GPU.")
    of_levers = [_cache_sentence(record), _layout_sentence(record), compile_sentence(record)]
    lines += filter(None, of_levers)
    if record.mode == "probe" and record.seconds is not None:
        lines.append(f"Tuning took {units.seconds(record.seconds)}, compile time apart.")
    if record.mode == "check":
        lines.append(f"Checking took {units.seconds(record.seconds)}.")
    return lines


def _cache_sentence(record: Record) -> str | None:
    savings = record.savings
    size = record.best.config.sample_cache
    if not size or savings is None or savings.hit is None:
        return None
    what = "whole samples" if savings.is_whole else "each sample up to its first random step"
    return (
        f"The cache keeps {what}: {units.size(savings.kept_bytes)} each, and at most "
        f"{units.size(size)} in all. A sample then takes {units.seconds(savings.hit)} of CPU, "
        f"against {units.seconds(savings.plain)}."
    )


def _layout_sentence(record: Record) -> str | None:
    if (layout := record.layout) is None:
        return None
    return (
        f"channels_last: a step takes {units.seconds(layout.plain_step)} without and "
        f"{units.seconds(layout.step)} with it. Its output {_AGREEMENT[layout.agrees]}."
    )


def compile_sentence(record: Record) -> str | None:
    compilation = record.compilation
    if compilation is None:
        return None
    steps = compilation.break_even_steps
    pays = "It never pays" if steps is None else f"It pays after {units.count(steps, 'step')}"
    mode = f" ({compilation.mode})" if compilation.mode else ""
    return (
        f"torch.compile{mode}: a step takes {units.seconds(compilation.eager_step)} eager and "
        f"{units.seconds(compilation.compiled_step)} compiled, after "
        f"{units.seconds(compilation.seconds)} of compiling. {pays}; this job has "
        f"{record.work.total_batches:,}. Its output {_AGREEMENT[compilation.agrees]}."
    )


def stage_shares(record: Record, *, always: bool = False) -> list[tuple[str, float, float]]:
    """Name, seconds and share of each part of a sample, when the dataset matters to the job."""
    cause = limit(record)
    total = sum(stage.seconds for stage in record.stages)
    matters = cause is not None and has_tag(cause, Tag.DATASET_LIMIT)
    if not total or not (always or matters):
        return []
    return [
        (_part_label(record, stage.name), stage.seconds, stage.seconds / total)
        for stage in record.stages
    ]


def _part_label(record: Record, part: str) -> str:
    """The name of a part of a sample, with what the chosen settings do about it."""
    config = record.best.config
    if sample_parts.is_cached(part, config, record.savings):
        return f"{part}, cached"
    if sample_parts.is_on_device(part, config, record.savings):
        return f"{part}, on the device"
    return part
