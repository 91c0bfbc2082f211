"""The table of trials that the text and HTML reports share."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from loadtune.records import units
from loadtune.records.config import Config, label, readers
from loadtune.records.record import Record, Trial


@dataclass(frozen=True)
class Row:
    """All the runs of one configuration. Figures are medians."""

    config: Config
    mark: str
    times: list[float]
    # Only samples were read, and the job's figures come from the cost model.
    predicted: bool
    error: str | None
    step: float | None
    wait: float | None
    gpu_busy: float | None
    gpu_data_wait: float | None
    gpu_launch_wait: float | None
    gpu_idle: float | None
    gpu_memory: float | None
    cpu: float | None
    memory: float | None

    @property
    def name(self) -> str:
        return f"{label(self.config)} {self.mark}".strip()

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
    table = [row_of(record, trials) for trials in groups.values()]
    # A count that was trained on says more than the samples that were read at it.
    trained = {row.config.num_workers for row in table if row.job and not row.predicted}
    table = [r for r in table if not r.predicted or r.mark or r.config.num_workers not in trained]
    return sorted(
        table, key=lambda row: (row.config.threads, readers(row.config), label(row.config))
    )


def row_of(record: Record, every: list[Trial]) -> Row:
    """Like the speed-up, it rests on the confirming runs alone if there are two or more."""
    config, has_step = every[0].config, record.work.has_step
    trained = [t for t in every if t.phase != "sample" and not t.error]
    confirming = [t for t in trained if t.phase == "confirm"]
    trials = confirming if len(confirming) > 1 else trained or every[-1:]
    return Row(
        config=config,
        mark="*" * (config == record.best.config) + "=" * (config == record.baseline),
        times=[t.job_seconds for t in trials if t.job_seconds],
        predicted=trials[0].phase == "sample" and not trials[0].error,
        error=next((t.error for t in every if t.error), None),
        step=_median(t.step_seconds for t in trials) if has_step else None,
        wait=_median(t.wait_share for t in trials) if has_step else None,
        gpu_busy=_median(t.gpu_busy for t in trials),
        gpu_data_wait=_median(t.gpu_data_wait for t in trials),
        gpu_launch_wait=_median(t.gpu_launch_wait for t in trials),
        gpu_idle=_median(t.gpu_idle for t in trials),
        gpu_memory=_median(t.gpu_memory_bytes for t in trials),
        cpu=_median(t.cpu_load for t in trials),
        memory=_median(t.memory_bytes for t in trials),
    )


def _on_gpu(record: Record) -> bool:
    return any(trial.gpu_data_wait is not None for trial in record.trials)


def table(record: Record) -> tuple[list[str], list[list[str]]]:
    """Headings and cells. A column with nothing measured is left out."""
    columns: dict[str, Callable[[Row], tuple[Callable[[Any], str], Any]]] = {
        "Job time": lambda row: (lambda job: "~" * row.predicted + units.seconds(job), row.job),
        "Spread": lambda row: (units.percent, row.spread),
        "Runs": lambda row: (str, None if row.predicted else len(row.times)),
        "Step": lambda row: (units.seconds, row.step),
        "GPU busy": lambda row: (units.percent, row.gpu_busy),
        "Data wait": lambda row: (units.percent, row.gpu_data_wait if on_gpu else row.wait),
        "Launch wait": lambda row: (units.percent, row.gpu_launch_wait),
        "CPU load": lambda row: (units.percent, row.cpu),
        "Memory": lambda row: (units.size, row.memory),
    }
    body, on_gpu = rows(record), _on_gpu(record)
    if on_gpu:
        # 80 columns have no room for these beside the GPU's three.
        del columns["Runs"], columns["Memory"]
    shown = {
        k: cell for k, cell in columns.items() if any(cell(row)[1] is not None for row in body)
    }
    cells = [
        [row.name]
        + [
            "-" if value is None else show(value)
            for show, value in (c(row) for c in shown.values())
        ]
        for row in body
    ]
    return ["Settings", *shown], cells


def legend(record: Record) -> str:
    trained = [t for t in record.trials if not t.error and t.phase != "sample"]
    text = "* chosen, = yours, - not measured"
    text += ", ~ a row predicted from samples." if any(r.predicted for r in rows(record)) else "."
    if trained:
        whole = all(trial.whole_epoch for trial in trained)
        basis = "whole epochs that were timed" if whole else "a timed part of an epoch"
        text += f" Job time is projected from {basis}."
    if any(row.spread is not None for row in rows(record)):
        text += " Spread is half the range of the runs."
    return text + (" +/- is one standard error." if record.best.speedup_error else "")


def left_out(record: Record) -> list[str]:
    failed = [f"{label(row.config)} failed: {row.error}" for row in rows(record) if row.error]
    return failed + [f"{label(skip.config)} not tried: {skip.reason}" for skip in record.skipped]


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None
