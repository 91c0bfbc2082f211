"""The table of trials that the text and HTML reports share."""

import statistics
from collections.abc import Callable
from typing import Any

from loadtune.records import units
from loadtune.records.config import Config, label, readers
from loadtune.records.record import Record, Trial

# Each column after the job's: how it is shown, and the figure of a trial behind it.
_COLUMNS: dict[str, tuple[Callable[[Any], str], str]] = {
    "Step": (units.seconds, "step_seconds"),
    "GPU busy": (units.percent, "gpu_busy"),
    "Data wait": (units.percent, "data_wait"),
    "Launch wait": (units.percent, "gpu_launch_wait"),
    "CPU load": (units.percent, "cpu_load"),
    "Memory": (units.size, "memory_bytes"),
}


class Row:
    """All the runs of one configuration; or, like the speed-up, two or more confirming ones."""

    def __init__(self, record: Record, every: list[Trial]) -> None:
        self._record = record
        self.config = every[0].config
        trained = [t for t in every if t.phase != "sample" and not t.error]
        confirming = [t for t in trained if t.phase == "confirm"]
        self._trials = confirming if len(confirming) > 1 else trained or every[-1:]
        self.mark = "*" * (self.config == record.best.config)
        self.mark += "=" * (self.config == record.baseline)
        self.name = f"{label(self.config)} {self.mark}".strip()
        # Only samples were read, and the job's figures come from the cost model.
        self.predicted = self._trials[0].phase == "sample" and not self._trials[0].error
        self.error = next((t.error for t in every if t.error), None)
        times = self.times = [t.job_seconds for t in self._trials if t.job_seconds]
        job = self.job = self.median("job_seconds")
        # Half the range of the runs, over their median.
        self.spread = (max(times) - min(times)) / 2 / job if job and times[1:] else None

    def median(self, figure: str) -> float | None:
        """Of a field of `Trial`; or of "data_wait", which is the GPU's where there is one."""
        if figure == "data_wait":
            figure = "gpu_data_wait" if _on_gpu(self._record) else "wait_share"
        if figure in ("step_seconds", "wait_share") and not self._record.work.has_step:
            return None
        known = [value for t in self._trials if (value := getattr(t, figure)) is not None]
        return statistics.median(known) if known else None


def rows(record: Record) -> list[Row]:
    groups: dict[Config, list[Trial]] = {}
    for trial in record.trials:
        groups.setdefault(trial.config, []).append(trial)
    table = [Row(record, trials) for trials in groups.values()]
    # A count that was trained on says more than the samples that were read at it.
    trained = {row.config.num_workers for row in table if row.job and not row.predicted}
    table = [r for r in table if not r.predicted or r.mark or r.config.num_workers not in trained]
    return sorted(table, key=lambda r: (r.config.threads, readers(r.config), label(r.config)))


def _on_gpu(record: Record) -> bool:
    return any(trial.gpu_data_wait is not None for trial in record.trials)


def table(record: Record) -> tuple[list[str], list[list[str]]]:
    """Headings and cells. A column with nothing measured is left out."""
    body = rows(record)
    columns: dict[str, list[Any]] = {
        "Job time": [row.job and "~" * row.predicted + units.seconds(row.job) for row in body],
        "Spread": [None if row.spread is None else units.percent(row.spread) for row in body],
        "Runs": [None if row.predicted else str(len(row.times)) for row in body],
    }
    for heading, (show, figure) in _COLUMNS.items():
        columns[heading] = [None if (v := row.median(figure)) is None else show(v) for row in body]
    if _on_gpu(record):
        # 80 columns have no room for these beside the GPU's three.
        del columns["Runs"], columns["Memory"]
    shown = {"Settings": [row.name for row in body]}
    shown |= {name: [str(c or "-") for c in cells] for name, cells in columns.items() if any(cells)}
    return list(shown), [list(cells) for cells in zip(*shown.values(), strict=True)]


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
