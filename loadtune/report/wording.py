"""The sentences and rows that the text and HTML reports share."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

from loadtune.records import units
from loadtune.records.config import Config, is_stock, label, loader_kwargs, readers
from loadtune.records.findings import LIMITS, Finding
from loadtune.records.record import Pick, Record, Trial

_DATASET_LIMITS = {"limit-cpu", "limit-storage", "limit-cores"}


def printable(text: str) -> str:
    """Control characters in a name or a message could rewrite the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def errors(record: Record) -> list[Finding]:
    return [item for item in record.findings if item.severity == "error"]


def limit(record: Record) -> Finding | None:
    return next((item for item in record.findings if item.code in LIMITS), None)


def other_findings(record: Record) -> list[Finding]:
    return [f for f in record.findings if f.severity != "error" and f.code not in LIMITS]


def verdict(record: Record) -> str:
    best, yours = record.best, label(record.baseline)
    if errors(record):
        if best.config == record.baseline:
            return "Your training has a bug that no loader setting avoids."
        return f"Your settings ({yours}) are not safe here. Use {label(best.config)}."
    if best.speedup is None:
        return f"Keep your settings ({yours}): no comparison was finished."
    if best.speedup == 1.0 or best.config == record.baseline:
        found = "is predicted to be" if record.mode == "watch" else "measured"
        return f"Keep your settings ({label(best.config)}): nothing {found} faster."
    moved = record.mode == "live" and not record.work.iterable
    return f"{'Now at' if moved else 'Use'} {label(best.config)}: {gain(record, best)} ({yours})."


def gain(record: Record, pick: Pick) -> str:
    if pick.speedup is None:
        return "not compared with your settings"
    error = f" +/- {pick.speedup_error:.2f}" if pick.speedup_error else ""
    if record.work.has_step:
        subject = "training is predicted to be" if pick.predicted else "training is"
    else:
        subject = "batches are predicted to arrive" if pick.predicted else "batches arrive"
    return f"{subject} {pick.speedup:.2f}{error} times as fast as with your settings"


def stock_settings(record: Record) -> list[str]:
    return [f"{name}={value}" for name, value in loader_kwargs(record.stock.config).items()]


def snippets(record: Record) -> list[tuple[str, str]]:
    """Code to paste, each piece with a caption."""
    best, stock = record.best.config, record.stock.config
    settings = stock_settings(record)
    code = f"DataLoader(..., {', '.join(settings[:2])},\n           {', '.join(settings[2:])})"
    pieces = [("Settings to paste:", code)]
    if not is_stock(best):
        defaults = asdict(Config()) | {"compile": best.compile, "prefetch_factor": 2}
        changed = [f"{k}={v}" for k, v in asdict(best).items() if v and v != defaults[k]]
        inner = ",\n                         ".join(changed)
        device = f", device={record.work.device!r}" if best.device_prefetch else ""
        pieces = [
            (
                "Settings to paste:",
                f"config = loadtune.Config({inner})\n"
                f"loadtune.DataLoader(..., config=config{device})",
            ),
            (f"With torch's own loader, {label(stock)} ({gain(record, record.stock)}):", code),
        ]
    if best.compile:
        pieces.append(("Compile the model in place:", "model = result.apply(model)"))
    return pieces


def describe_job(record: Record) -> str:
    work, machine = record.work, record.machine
    parts = [work.dataset]
    if work.samples is not None:
        parts.append(units.count(work.samples, "sample"))
    parts.append(f"batch size {work.batch_size}" if work.batch_size else "no fixed batch size")
    if work.model:
        parts.append(f"{work.model} on {work.device}")
    parts.append(
        units.count(work.steps, "step") if work.steps else units.count(work.epochs or 1, "epoch")
    )
    where = [
        units.count(machine.cores, "usable core"),
        machine.start_method,
        f"torch {machine.torch}",
    ]
    where += [machine.gpu.name] if machine.gpu else []
    where += [units.count(work.ranks, "rank")] if work.ranks > 1 else []
    return f"{', '.join(parts)}; {', '.join(where)}."


def floor_seconds(record: Record) -> float | None:
    """The job if data cost nothing."""
    if record.costs is None or record.costs.step is None:
        return None
    if record.best.config.compile and record.compilation:
        compiled = record.compilation
        return compiled.compiled_step * record.work.total_batches + compiled.seconds
    return record.costs.step * record.work.total_batches


def facts(record: Record) -> list[str]:
    lines, costs, floor = [], record.costs, floor_seconds(record)
    if record.waited_seconds is not None and record.seconds:
        lines.append(
            f"The loop waited {units.seconds(record.waited_seconds)} for "
            f"{units.count(record.delivered_batches or 0, 'batch', 'batches')}, "
            f"{units.percent(min(1.0, record.waited_seconds / record.seconds))} of its time."
        )
    if floor and record.best.job_seconds:
        lines.append(
            f"The step alone would take {units.seconds(floor)}; the job takes "
            f"{record.best.job_seconds / floor:.2f} times that."
        )
    if costs is not None and costs.copy is not None:
        lines.append(
            f"Copying a batch to the device takes {units.seconds(costs.copy)}; "
            f"pinned, {units.seconds(costs.copy_pinned)}."
        )
    if sentence := compile_sentence(record):
        lines.append(sentence)
    if record.mode == "probe" and record.seconds is not None:
        lines.append(f"Tuning took {units.seconds(record.seconds)}, compile time apart.")
    return lines


def compile_sentence(record: Record) -> str | None:
    compilation = record.compilation
    if compilation is None:
        return None
    steps = compilation.break_even_steps
    pays = "It never pays" if steps is None else f"It pays after {units.count(steps, 'step')}"
    check = {True: "matches eager", False: "differs from eager", None: "is too random to check"}
    return (
        f"torch.compile: a step takes {units.seconds(compilation.eager_step)} eager and "
        f"{units.seconds(compilation.compiled_step)} compiled, after "
        f"{units.seconds(compilation.seconds)} of compiling. {pays}; this job has "
        f"{record.work.total_batches:,}. Its output {check[compilation.agrees]}."
    )


def stage_shares(record: Record, *, always: bool = False) -> list[tuple[str, float, float]]:
    """Name, seconds and share of each part of a sample, when the dataset matters to the job."""
    cause, total = limit(record), sum(stage.seconds for stage in record.stages)
    matters = cause is not None and (cause.code in _DATASET_LIMITS or readers(record.best.config))
    if not total or not (always or matters):
        return []
    return [(stage.name, stage.seconds, stage.seconds / total) for stage in record.stages]


@dataclass(frozen=True)
class Row:
    """All the runs of one configuration. Figures are medians."""

    config: Config
    mark: str
    times: list[float]
    error: str | None
    step: float | None
    wait: float | None
    gpu_idle: float | None
    gpu_utilisation: float | None
    gpu_memory: float | None
    cpu: float | None
    memory: float | None

    @property
    def job(self) -> float | None:
        return _median(self.times)

    @property
    def spread(self) -> float | None:
        """Half the range of the runs, over their median."""
        job = self.job
        return (max(self.times) - min(self.times)) / 2 / job if job and self.times[1:] else None


def rows(record: Record) -> list[Row]:
    groups: dict[Config, list[Trial]] = {}
    for trial in record.trials:
        groups.setdefault(trial.config, []).append(trial)
    table = []
    for config, every in groups.items():
        trials = [t for t in every if t.phase == "confirm" and not t.error] or every
        is_best, is_yours = config == record.best.config, config == record.baseline
        table.append(
            Row(
                config=config,
                mark=("*" if is_best else "") + ("=" if is_yours else ""),
                times=[t.job_seconds for t in trials if t.job_seconds],
                error=next((t.error for t in every if t.error), None),
                step=_median(t.step_seconds for t in trials) if record.work.has_step else None,
                wait=_median(t.wait_share for t in trials) if record.work.has_step else None,
                gpu_idle=_median(t.gpu_idle for t in trials),
                gpu_utilisation=_median(t.gpu_utilisation for t in trials),
                gpu_memory=_median(t.gpu_memory_bytes for t in trials),
                cpu=_median(t.cpu_load for t in trials),
                memory=_median(t.memory_bytes for t in trials),
            )
        )
    return sorted(
        table, key=lambda row: (row.config.threads, readers(row.config), label(row.config))
    )


def table(record: Record) -> tuple[list[str], list[list[str]]]:
    """Headings and cells. A column with nothing measured is left out."""
    columns: dict[str, Callable[[Row], tuple[Callable[[Any], str], Any]]] = {
        "Job time": lambda row: (units.seconds, row.job),
        "Spread": lambda row: (units.percent, row.spread),
        "Runs": lambda row: (str, len(row.times)),
        "Step": lambda row: (units.seconds, row.step),
        "Data wait": lambda row: (units.percent, row.wait),
        "GPU idle": lambda row: (units.percent, row.gpu_idle),
        "GPU use": lambda row: (units.percent, row.gpu_utilisation),
        "GPU mem": lambda row: (units.size, row.gpu_memory),
        "CPU load": lambda row: (units.percent, row.cpu),
        "Memory": lambda row: (units.size, row.memory),
    }
    body = rows(record)
    shown = {
        k: cell for k, cell in columns.items() if any(cell(row)[1] is not None for row in body)
    }
    cells = [
        [f"{label(row.config)} {row.mark}".strip()]
        + [
            "-" if value is None else show(value)
            for show, value in (c(row) for c in shown.values())
        ]
        for row in body
    ]
    return ["Settings", *shown], cells


def legend(record: Record) -> str:
    whole = all(trial.whole_epoch for trial in record.trials if not trial.error)
    basis = "whole epochs that were timed" if whole else "a timed part of an epoch"
    text = f"* chosen, = yours, - not measured. Job time is projected from {basis}"
    text += "; spread is half the range of the runs."
    return text + (" +/- is one standard error." if record.best.speedup_error else "")


def left_out(record: Record) -> list[str]:
    failed = [f"{label(row.config)} failed: {row.error}" for row in rows(record) if row.error]
    return failed + [f"{label(skip.config)} not tried: {skip.reason}" for skip in record.skipped]


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
