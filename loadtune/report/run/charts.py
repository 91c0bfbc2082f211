"""Geometry for the timeline of a script's run."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from loadtune.records import units
from loadtune.records.run import Run, Slice
from loadtune.report.charts import (
    GPU_PARTS,
    LEFT,
    SOLID_LINE,
    WIDTH,
    Bar,
    Chart,
    LegendEntry,
    Line,
    Scale,
    round_ticks,
    scale,
    share_axis,
)
from loadtune.report.run import wording
from loadtune.report.run.verdict import RankedLoader, gpu_time

_FULL_WIDTH = 880
_WAIT_STYLES = ("two", "four", "five", "six")


class _Column(NamedTuple):
    """A slice of the timeline, between its two x coordinates."""

    left: float
    right: float
    part: Slice


def part_styles(loaders: Sequence[RankedLoader]) -> list[str]:
    """The style for each of `wording.parts`."""
    return ["soft", *_WAIT_STYLES[: len(wording.named_waits(loaders))], "best", "faint"]


def gpu_parts(run: Run) -> list[tuple[str, str, float]]:
    """The style, name and share of each part of GPU time; or nothing, unless all were measured."""
    gpu = gpu_time(run)
    if gpu is None or gpu.busy is None or gpu.launches is None:
        return []
    shares = zip(GPU_PARTS, (gpu.busy, gpu.data, gpu.launches), strict=True)
    return [(style, name, share) for (style, name, _), share in shares]


def timeline(run: Run, loaders: Sequence[RankedLoader]) -> Chart | None:
    """The chart of the waits, the CPU load and the GPU's idle time over the run."""
    slices = [part for part in run.timeline if part.seconds]
    if not slices or not loaders:
        return None
    chart = _timeline(run, loaders, slices, _FULL_WIDTH)
    chart.narrow = _timeline(run, loaders, slices, WIDTH)
    return chart


def _timeline(
    run: Run, loaders: Sequence[RankedLoader], slices: Sequence[Slice], width: int
) -> Chart:
    edges = list(accumulate((part.seconds for part in slices), initial=0.0))
    y, y_ticks = share_axis()
    caption = "Bars are the share of each moment that the script waited for a loader."
    chart = Chart("The run, moment by moment", caption, "time", [], y_ticks, width=width)
    x = scale(0, edges[-1], LEFT, chart.right)
    # A wide chart has room for twice as many ticks.
    step = round_ticks(edges[-1] / 2 if width > WIDTH else edges[-1])[1]
    chart.x_ticks = [
        (x(at * step), units.seconds(at * step) if at else "0")
        for at in range(int(edges[-1] / step) + 1)
    ]
    columns = [_Column(x(edges[at]), x(edges[at + 1]), part) for at, part in enumerate(slices)]
    _stack_waits(chart, columns, y, loaders)
    cores = run.cores or 1.0

    def cpu_load(part: Slice) -> float | None:
        return None if part.cpu is None else part.cpu / part.seconds / cores

    def gpu_idle(part: Slice) -> float | None:
        return None if part.gpu_busy is None else 1 - part.gpu_busy / part.seconds

    for style, name, share_of in (("one", "CPU load", cpu_load), ("three", "GPU idle", gpu_idle)):
        if lines := _step_lines(columns, y, style, share_of):
            chart.lines += lines
            chart.legend.append(LegendEntry(style, SOLID_LINE, name))
    chart.caption += f" CPU load is of {units.count(cores, 'usable core')}."
    if any(part.gpu_steps is not None for part in slices):
        chart.caption += " Where GPU idle time has no line, it was not measured."
    return chart


def _stack_waits(
    chart: Chart, columns: Sequence[_Column], y: Scale, loaders: Sequence[RankedLoader]
) -> None:
    """Adds a bar to each column for each of the named waits, one on top of another."""
    stacked = [0.0] * len(columns)
    for style, (name, indices) in zip(_WAIT_STYLES, wording.named_waits(loaders), strict=False):
        chart.legend.append(LegendEntry(style, "■", name))
        for at, (left, right, part) in enumerate(columns):
            # A slice from before a loader was made has no entry for it.
            waited = sum(part.waiting[index] for index in indices if index < len(part.waiting))
            bottom = y(stacked[at])
            stacked[at] = min(1.0, stacked[at] + waited / part.seconds)
            top = y(stacked[at])
            if bottom > top:
                bar = Bar(left, top, round(right - left, 1), round(bottom - top, 1), style)
                chart.bars.append(bar)


def _step_lines(
    columns: Sequence[_Column], y: Scale, style: str, share_of: Callable[[Slice], float | None]
) -> list[Line]:
    """The lines for one share over time, with a gap wherever it was not measured."""
    lines = []
    for is_measured, stretch in groupby(columns, lambda each: share_of(each.part) is not None):
        if not is_measured:
            continue
        points = []
        for left, right, part in stretch:
            level = y(min(1.0, max(0.0, share_of(part) or 0.0)))
            points += [(left, level), (right, level)]
        lines.append(Line(points, style))
    return lines
