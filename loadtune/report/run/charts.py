"""Geometry for the timeline of a script's run."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby

from loadtune.records import units
from loadtune.records.run import Run, Slice
from loadtune.report.charts import GPU_PARTS, LEFT, Bar, Chart, Line, round_ticks, scale, share_axis
from loadtune.report.run import wording
from loadtune.report.run.verdict import Loader, gpu_time

_WIDTH = 880
WAIT_STYLES = ("two", "four", "five", "six")


def part_styles(loaders: Sequence[Loader]) -> list[str]:
    """For each of `run_wording.parts`."""
    return ["soft", *WAIT_STYLES[: len(wording.named_waits(loaders))], "best", "faint"]


def gpu_parts(run: Run) -> list[tuple[str, str, float]]:
    """The style, name and share of each part of GPU time; or nothing, unless all were measured."""
    if (gpu := gpu_time(run)) is None or gpu.busy is None or gpu.launches is None:
        return []
    shares = zip(GPU_PARTS, (gpu.busy, gpu.data, gpu.launches), strict=True)
    return [(style, name, share) for (style, name, _), share in shares]


def timeline(run: Run, loaders: Sequence[Loader]) -> Chart | None:
    slices = [part for part in run.timeline if part.seconds]
    if not slices or not loaders:
        return None
    edges = list(accumulate((part.seconds for part in slices), initial=0.0))
    y, y_ticks = share_axis()
    caption = "Bars are the share of each moment that the script waited for a loader."
    chart = Chart("The run, moment by moment", caption, "time", [], y_ticks, width=_WIDTH)
    x = scale(0, edges[-1], LEFT, chart.right)
    step = round_ticks(edges[-1] / 2)[1]
    chart.x_ticks = [
        (x(at * step), units.seconds(at * step) if at else "0")
        for at in range(int(edges[-1] / step) + 1)
    ]
    spans = [
        (x(start), x(end), part) for start, end, part in zip(edges, edges[1:], slices, strict=False)
    ]
    below = [0.0] * len(spans)
    for style, (name, places) in zip(WAIT_STYLES, wording.named_waits(loaders), strict=False):
        chart.key.append((style, name))
        for at, (start, end, part) in enumerate(spans):
            share = sum(sum(part.waiting[place : place + 1]) for place in places) / part.seconds
            bottom = y(below[at])
            below[at] = min(1.0, below[at] + share)
            if bottom > (top := y(below[at])):
                chart.bars.append(
                    Bar(start, top, round(end - start, 1), round(bottom - top, 1), style)
                )

    def draw(style: str, name: str, share_of: Callable[[Slice], float | None]) -> None:
        """With a gap wherever it was not measured."""
        for is_known, group in groupby(spans, lambda span: share_of(span[2]) is not None):
            levels = [(a, b, y(min(1.0, max(0.0, share_of(part) or 0.0)))) for a, b, part in group]
            if is_known:
                points = [(edge, level) for a, b, level in levels for edge in (a, b)]
                chart.lines.append(Line(points, style))
        chart.key += [(style, name)] * any(line.style == style for line in chart.lines)

    cores = run.cores or 1.0
    draw("one", "CPU load", lambda p: None if p.cpu is None else p.cpu / p.seconds / cores)
    draw("three", "GPU idle", lambda p: None if p.gpu_busy is None else 1 - p.gpu_busy / p.seconds)
    chart.caption += f" CPU load is of {units.count(cores, 'usable core')}."
    if any(part.gpu_steps is not None for part in slices):
        chart.caption += " Where GPU idle time has no line, it was not measured."
    return chart
