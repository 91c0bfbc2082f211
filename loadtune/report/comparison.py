"""Explains why the same work is slower in one result than in another."""

from collections.abc import Callable
from functools import cache
from itertools import permutations
from statistics import fmean
from typing import NamedTuple

from loadtune.records import units
from loadtune.records.config import label, readers
from loadtune.records.projection import BatchCosts, job_seconds
from loadtune.records.record import Record, Work
from loadtune.report import trial_table
from loadtune.report.layout import Page

_CAUSES = {
    "step": "step time",
    "cpu": "CPU time per sample",
    "wait": "storage wait",
    "startup": "worker start-up",
    "cores": "usable cores",
}
_PER_SAMPLE = ("cpu", "wait", "step", "startup")
# As much as repeated runs differ on a quiet machine.
_LEAST_NOISE = 0.05
# Causes that leave more than this share of the difference unexplained are not to be trusted.
_MOST_UNEXPLAINED = 0.5
# Bounds the search for the best count, since a saved file may hold any number.
_MOST_WORKERS = 256


class _Side(NamedTuple):
    """One of the two results, at its tuned settings."""

    name: str
    record: Record
    # For one sample.
    seconds: float
    spread: float | None
    # Those of `_CAUSES` that were measured, "readers" and "step_cores". Times are per sample.
    factors: dict[str, float]


def render_comparison(names: tuple[str, str], records: tuple[Record, Record]) -> str:
    page = Page()
    one, other = map(_side, names, records)
    if one is not None and other is not None:
        _explain(page, *sorted((one, other), key=lambda side: side.seconds))
    else:
        untimed = names[0] if one is None else names[1]
        page.say(f"The evidence is too thin: {untimed} holds no timings. Run loadtune tune there.")
    if differences := _different_work(*records):
        page.gap()
        page.say(f"Warning: the two runs are not the same work. They differ in {differences}.")
    page.gap()
    page.table(["", *names], [[name, *map(show, records)] for name, show in _FACTS.items()])
    return str(page)


def _side(name: str, record: Record) -> _Side | None:
    rows = [row for row in trial_table.rows(record) if row.job]
    row = next((row for row in rows if row.config == record.best.config), None)
    row = row or min(rows, key=lambda row: row.job or 0.0, default=None)
    if row is None or row.job is None or record.costs is None:
        return None
    costs = record.costs
    work = record.work
    size = work.batch_size or 1
    starts = 1 if row.config.persistent_workers else work.epoch_count
    factors = {
        "cpu": costs.batch_cpu / size,
        "wait": costs.batch_wait / size,
        "cores": record.machine.cores,
        "readers": readers(row.config),
        "step_cores": min(1.0, costs.step_cores),
    }
    if costs.step is not None:
        factors["step"] = costs.step / size
    if (startup := _startup_per_worker(record)) is not None:
        factors["startup"] = startup * starts / work.total_batches / size
    return _Side(name, record, row.job / work.total_batches / size, row.spread, factors)


def _startup_per_worker(record: Record) -> float | None:
    pools = ((trial.startup_seconds, trial.config.num_workers) for trial in record.trials)
    if each := [seconds / workers for seconds, workers in pools if seconds and workers]:
        return fmean(each)
    if record.costs is None or not record.costs.startup:
        return None
    # The screen has timed two workers.
    return record.costs.startup / 2


def _tuned_seconds(factors: dict[str, float], work: Work, most_workers: int) -> float:
    """The predicted time for a sample of `work` with these factors, at the best worker count."""
    size = work.batch_size or 1
    cpu, wait, step, startup = (size * factors.get(name, 0.0) for name in _PER_SAMPLE)
    alone = BatchCosts(cpu, wait, step, step * factors["step_cores"])
    choices = (
        alone._replace(readers=workers, startup=workers * startup * work.batches)
        for workers in range(min(most_workers, work.batches, _MOST_WORKERS) + 1)
    )
    job = min(job_seconds(parts, work, factors["cores"]) for parts in choices)
    return job / work.total_batches / size


def _shares(fast: _Side, slow: _Side) -> dict[str, float]:
    """The seconds per sample that each cause adds to the slow side.

    Causes interact, so each gets its mean effect over every order of applying them.
    """
    causes = [name for name in _CAUSES if name in fast.factors and name in slow.factors]
    most = int(max(fast.factors["readers"], slow.factors["readers"]))

    @cache
    def seconds(applied: frozenset[str]) -> float:
        factors = slow.factors | fast.factors | {name: slow.factors[name] for name in applied}
        return _tuned_seconds(factors, slow.record.work, most)

    def effect(cause: str, order: tuple[str, ...]) -> float:
        before = frozenset(order[: order.index(cause)])
        return seconds(before | {cause}) - seconds(before)

    return {c: fmean(effect(c, order) for order in permutations(causes)) for c in causes}


def _explain(page: Page, fast: _Side, slow: _Side) -> None:
    gap = slow.seconds - fast.seconds
    ratio = slow.seconds / fast.seconds
    noise = max(_LEAST_NOISE, (fast.spread or _LEAST_NOISE) + (slow.spread or _LEAST_NOISE))
    if ratio - 1 <= noise:
        page.say(
            f"The evidence is too thin to call either slower: they differ by "
            f"{units.percent(ratio - 1)}, which is within the noise of {units.percent(noise)}."
        )
        return
    shares = _shares(fast, slow)
    rest = gap - sum(shares.values())
    largest = max(shares, key=lambda cause: shares[cause])
    lead = f"{slow.name} takes {ratio:.2f} times as long per sample as {fast.name}, both tuned."
    if shares[largest] <= 0 or (rest > _MOST_UNEXPLAINED * gap and shares[largest] < rest / 2):
        page.say(f"{lead} The evidence is too thin to name a cause.")
    else:
        page.say(f"{lead} The largest cause is {_CAUSES[largest]}.")
    page.gap()
    parts = [(_CAUSES[c], shares[c]) for c in sorted(shares, key=lambda cause: -shares[cause])]
    rows = [
        [name, ("-" if part < 0 else "+") + units.seconds(abs(part)), f"{round(100 * part / gap)}%"]
        for name, part in [*parts, ("not explained", rest)]
    ]
    rows += [[_CAUSES[c], units.NOT_MEASURED, ""] for c in _CAUSES if c not in shares]
    page.table(["Cause (predicted from the measured costs)", "Per sample", "Share"], rows)


def _different_work(one: Record, other: Record) -> str:
    names = {
        "dataset": "dataset",
        "samples": "dataset length",
        "batch_size": "batch size",
        "shapes": "batch shapes",
        "model": "model",
        "has_step": "whether a step was timed",
        "total_batches": "job length",
    }
    differing = (field for field in names if getattr(one.work, field) != getattr(other.work, field))
    return ", ".join(names[field] for field in differing)


def _per_sample(record: Record, name: str) -> str:
    if record.costs is None:
        return units.NOT_MEASURED
    return units.seconds(getattr(record.costs, name) / (record.work.batch_size or 1))


_FACTS: dict[str, Callable[[Record], str]] = {
    "Settings": lambda r: label(r.best.config),
    "Step time": lambda r: units.seconds(r.costs.step if r.costs else None),
    "CPU time per sample": lambda r: _per_sample(r, "batch_cpu"),
    "Storage wait per sample": lambda r: _per_sample(r, "batch_wait"),
    "Start-up per worker": lambda r: units.seconds(_startup_per_worker(r)),
    "Usable cores": lambda r: f"{r.machine.cores:g} of {r.machine.host_cores}",
    "CPU quota": lambda r: f"{r.machine.cpu_quota:g}" if r.machine.cpu_quota else "none",
    "CPU": lambda r: r.machine.cpu,
    "GPU": lambda r: r.machine.gpu.name if r.machine.gpu else "none used",
    "Start method": lambda r: r.machine.start_method,
    "System": lambda r: r.machine.system,
    "Python": lambda r: r.machine.python,
    "torch": lambda r: r.machine.torch,
    "loadtune": lambda r: r.version,
}
