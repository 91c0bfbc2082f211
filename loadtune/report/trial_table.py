"""The table of trials that the text and HTML reports share."""

import statistics
from collections.abc import Callable

from loadtune.records import units
from loadtune.records.config import Config, label, readers
from loadtune.records.record import Record, Trial

# Each column after the job's: how it is shown, and the figure of a trial behind it.
_COLUMNS: dict[str, tuple[Callable[[float], str], str]] = {
    "Step": (units.seconds, "step_seconds"),
    "GPU busy": (units.percent, "gpu_busy"),
    "Data wait": (units.percent, "data_wait"),
    "Launch wait": (units.percent, "gpu_launch_wait"),
    "CPU load": (units.percent, "cpu_load"),
    "Memory": (units.size, "memory_bytes"),
}


class TrialRow:
    """The runs of one configuration.

    Where it has two or more confirming runs, only those count, as they do for the speed-up.
    """

    def __init__(self, record: Record, every: list[Trial]) -> None:
        self._record = record
        self.config = every[0].config
        trained = [t for t in every if t.phase != "sample" and not t.error]
        confirming = [t for t in trained if t.phase == "confirm"]
        self.is_confirmed = len(confirming) > 1
        self._trials = confirming if self.is_confirmed else trained or every[-1:]
        self.is_chosen = self.config == record.best.config
        self.is_baseline = self.config == record.baseline
        # Only samples were read, and the job's figures come from the cost model.
        self.predicted = self._trials[0].phase == "sample" and not self._trials[0].error
        self.error = next((t.error for t in every if t.error), None)
        self.times = [t.job_seconds for t in self._trials if t.job_seconds]
        self.job = self.median("job_seconds")

    @property
    def name(self) -> str:
        """The settings, with the marks that `legend` explains."""
        chosen = "*" if self.is_chosen else ""
        yours = "=" if self.is_baseline else ""
        return f"{label(self.config)} {chosen}{yours}".strip()

    @property
    def spread(self) -> float | None:
        """Half the range of the runs, over their median."""
        if not self.job or len(self.times) < 2:
            return None
        return (max(self.times) - min(self.times)) / 2 / self.job

    def median(self, figure: str) -> float | None:
        """The median of a field of `Trial`, or of "data_wait": the GPU's, or else the loop's."""
        if figure == "data_wait":
            figure = "gpu_data_wait" if _on_gpu(self._record) else "wait_share"
        if figure in ("step_seconds", "wait_share") and not self._record.work.has_step:
            return None
        values = (getattr(trial, figure) for trial in self._trials)
        known = [value for value in values if value is not None]
        return statistics.median(known) if known else None


def rows(record: Record) -> list[TrialRow]:
    groups: dict[Config, list[Trial]] = {}
    for trial in record.trials:
        groups.setdefault(trial.config, []).append(trial)
    table = [TrialRow(record, trials) for trials in groups.values()]
    # A count that was trained on says more than the samples that were read at it.
    trained = {row.config.num_workers for row in table if row.job and not row.predicted}
    table = [
        row
        for row in table
        if row.is_chosen
        or row.is_baseline
        or not (row.predicted and row.config.num_workers in trained)
    ]
    return sorted(table, key=lambda r: (r.config.threads, readers(r.config), label(r.config)))


def _on_gpu(record: Record) -> bool:
    return any(trial.gpu_data_wait is not None for trial in record.trials)


def table(record: Record) -> tuple[list[str], list[list[str]]]:
    """Headings and cells. A column with nothing measured is left out."""
    body = rows(record)
    columns: dict[str, list[str | None]] = {
        "Job time": [_job_cell(row) for row in body],
        "Spread": [_cell(units.percent, row.spread) for row in body],
        "Runs": [None if row.predicted else str(len(row.times)) for row in body],
    }
    for heading, (show, figure) in _COLUMNS.items():
        columns[heading] = [_cell(show, row.median(figure)) for row in body]
    if _on_gpu(record):
        # 80 columns have no room for these beside the GPU's three.
        del columns["Runs"], columns["Memory"]
    shown = {"Settings": [row.name for row in body]}
    for heading, cells in columns.items():
        if any(cells):
            shown[heading] = [cell or "-" for cell in cells]
    return list(shown), [list(cells) for cells in zip(*shown.values(), strict=True)]


def _cell(show: Callable[[float], str], value: float | None) -> str | None:
    return None if value is None else show(value)


def _job_cell(row: TrialRow) -> str | None:
    if not row.job:
        return None
    return f"~{units.seconds(row.job)}" if row.predicted else units.seconds(row.job)


def legend(record: Record) -> str:
    trained = [t for t in record.trials if not t.error and t.phase != "sample"]
    text = "* chosen, = yours, - not measured"
    text += ", ~ a row predicted from samples." if any(r.predicted for r in rows(record)) else "."
    if trained:
        whole = all(trial.whole_epoch for trial in trained)
        basis = "whole epochs that were timed" if whole else "a timed part of an epoch"
        text += f" Job time is projected from {basis}."
    if any(row.is_chosen and row.is_confirmed for row in rows(record)):
        text += " The chosen settings were timed again, since their first run may have been lucky."
    if any(row.spread is not None for row in rows(record)):
        text += " Spread is half the range of the runs."
    if record.best.speedup_error:
        text += " +/- is one standard error."
    return text


def left_out(record: Record) -> list[str]:
    """A line for each of the settings that failed or were not tried."""
    failed = [f"{label(row.config)} failed: {row.error}" for row in rows(record) if row.error]
    return failed + [f"{label(skip.config)} not tried: {skip.reason}" for skip in record.skipped]
