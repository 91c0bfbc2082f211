"""Geometry for the HTML report's charts. The template only draws it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from loadtune.records import units
from loadtune.records.config import Config, label, readers
from loadtune.records.record import Record
from loadtune.report import trial_table, wording

# Narrow enough that the labels stay legible when it is scaled to a phone.
WIDTH = 360
HEIGHT = 220
LEFT = 54
RIGHT = 344
TOP = 14
BOTTOM = 180
# The style, name and field of `Trial` for each part of GPU time.
GPU_PARTS = (
    ("best", "busy", "gpu_busy"),
    ("two", "waiting for data", "gpu_data_wait"),
    ("three", "waiting for launches", "gpu_launch_wait"),
)

Scale = Callable[[float], float]
# The coordinate and the label of each.
Ticks = list[tuple[float, str]]


class Dot(NamedTuple):
    """A point, with a whisker from `low` to `high`."""

    x: float
    y: float
    low: float
    high: float
    style: str
    title: str
    predicted: bool = False


class Line(NamedTuple):
    """Points to join."""

    points: list[tuple[float, float]]
    style: str


class Bar(NamedTuple):
    """A rectangle, from its upper left corner."""

    x: float
    y: float
    width: float
    height: float
    style: str


@dataclass
class Chart:
    """One figure, in the coordinates of its SVG."""

    title: str
    caption: str
    x_name: str
    x_ticks: Ticks
    y_ticks: Ticks
    lines: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    # The style and name of each entry in the legend.
    key: list[tuple[str, str]] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    width: int = WIDTH

    @property
    def right(self) -> int:
        return self.width - (WIDTH - RIGHT)


def scale(low: float, high: float, start: float, end: float) -> Scale:
    """Maps values from `low` to `high` to coordinates from `start` to `end`."""
    return lambda value: round(start + (value - low) / ((high - low) or 1) * (end - start), 1)


def round_ticks(top: float, *, whole: bool = False) -> list[float]:
    """Ticks from 0 to `top` or just past it, in steps of 1, 2 or 5 times a power of ten."""
    top = max(top, 1e-9)
    power = 10 ** math.floor(math.log10(top / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) <= 4)
    if whole:
        step = max(step, 1)
    return [step * number for number in range(math.ceil(top / step - 1e-9) + 1)]


def _axis(
    top: float, show: Callable[[float], str], *, up: bool, whole: bool = False
) -> tuple[Scale, Ticks]:
    ticks = round_ticks(top, whole=whole)
    position = scale(0, ticks[-1], BOTTOM, TOP) if up else scale(0, ticks[-1], LEFT, RIGHT)
    return position, [(position(tick), show(tick) if tick else "0") for tick in ticks]


def share_axis() -> tuple[Scale, Ticks]:
    y = scale(0, 1, BOTTOM, TOP)
    return y, [(y(share), units.percent(share)) for share in (0, 0.25, 0.5, 0.75, 1)]


def _count_axis(counts: Sequence[int]) -> tuple[Scale, Ticks]:
    """An axis on which the counts that were tried are evenly spaced."""
    tried = sorted(set(counts))
    x = scale(-0.4, len(tried) - 0.6, LEFT, RIGHT)
    ticks = [(x(index), str(count)) for index, count in enumerate(tried)]
    return lambda count: x(tried.index(int(count))), ticks


def job_chart(record: Record) -> Chart | None:
    rows = [row for row in trial_table.rows(record) if row.job]
    if not rows:
        return None
    floor = wording.floor_seconds(record)
    x, x_ticks = _count_axis([readers(row.config) for row in rows])
    y, y_ticks = _axis(max(floor or 0, *(max(row.times) for row in rows)), units.seconds, up=True)
    counted = "workers or threads" if any(row.config.threads for row in rows) else "workers"
    caption = "Lower is faster. Whiskers span the runs."
    plain = Line([], "one")
    chart = Chart("Job time by worker count", caption, counted, x_ticks, y_ticks, [plain])
    chart.key += [("best", "chosen"), ("one", "other settings")]
    for row in rows:
        title = f"{label(row.config)}: {units.seconds(row.job)}"
        style = "best" if row.is_chosen else "one"
        across = x(readers(row.config))
        level = y(row.job or 0)
        low = y(min(row.times))
        high = y(max(row.times))
        chart.dots.append(Dot(across, level, low, high, style, title, row.predicted))
        only_workers = Config(num_workers=row.config.num_workers, pin_memory=row.config.pin_memory)
        if row.config == only_workers:
            plain.points.append((across, level))
    if floor:
        chart.lines.append(Line([(LEFT, y(floor)), (RIGHT, y(floor))], "floor"))
        chart.key.append(("floor", "the step alone"))
    return chart


def load_chart(record: Record) -> Chart | None:
    rows = [row for row in trial_table.rows(record) if row.job and not row.config.threads]
    # For each count, the fastest that was measured.
    ranked = sorted(rows, key=lambda row: (not row.predicted, -(row.job or 0)))
    fastest = {row.config.num_workers: row for row in ranked}
    series = {("one", "CPU load"): "cpu_load"}
    caption = "Waiting with CPU to spare calls for more workers. With none to spare, it does not."
    if any(row.median("gpu_idle") is not None for row in rows):
        series["three", "GPU idle"] = "gpu_idle"
        caption += " Idle time beyond the wait for data is the wait for the host's launches."
    series["two", "data wait"] = "data_wait"
    x, x_ticks = _count_axis(list(fastest))
    y, y_ticks = share_axis()
    chart = Chart("", caption, "workers", x_ticks, y_ticks)
    for (style, name), figure in series.items():
        values = ((workers, row.median(figure)) for workers, row in fastest.items())
        known = sorted((n, min(1.0, value)) for n, value in values if value is not None)
        for workers, value in known:
            level = y(value)
            guessed = fastest[workers].predicted
            title = f"{units.count(workers, 'worker')}: {name} {units.percent(value)}"
            chart.dots.append(Dot(x(workers), level, level, level, style, title, guessed))
        if known:
            chart.lines.append(Line([(x(n), y(value)) for n, value in known], style))
            chart.key.append((style, name))
    title = " against ".join(name for _, name in chart.key[:2])
    chart.title = title[:1].upper() + title[1:]
    return chart if chart.dots else None


def gpu_bars(record: Record) -> list[tuple[str, list[tuple[str, str, float]]]]:
    """For each of the settings tried: the style, name and share of each part of GPU time."""
    bars = []
    for row in trial_table.rows(record):
        shares = [(style, name, row.median(figure)) for style, name, figure in GPU_PARTS]
        known = [(style, name, min(1.0, s)) for style, name, s in shares if s is not None]
        if len(known) == len(shares):
            title = f"{row.name} (predicted)" if row.predicted else row.name
            bars.append((title, known))
    return bars


def compile_chart(record: Record) -> Chart | None:
    compilation = record.compilation
    steps = record.work.total_batches
    if compilation is None:
        return None
    span = round_ticks(max(steps, 1.5 * (compilation.break_even_steps or 0)), whole=True)[-1]
    eager = span * compilation.eager_step
    setup = compilation.seconds
    compiled = setup + span * compilation.compiled_step
    x, x_ticks = _axis(span, lambda n: f"{n:,.0f}" if n < 1e6 else f"{n:.0e}", up=False, whole=True)
    y, y_ticks = _axis(max(eager, compiled), units.seconds, up=True)
    lines = [
        Line([(x(0), y(0)), (x(span), y(eager))], "one"),
        Line([(x(0), y(setup)), (x(span), y(compiled))], "two"),
        Line([(x(steps), TOP), (x(steps), BOTTOM)], "floor"),
    ]
    caption = wording.compile_sentence(record) or ""
    key = [("one", "eager"), ("two", "compiled"), ("floor", "this job")]
    return Chart("When torch.compile pays", caption, "steps", x_ticks, y_ticks, lines, key=key)


def choices_chart(record: Record) -> Chart | None:
    choices = record.choices
    if not choices or not record.seconds:
        return None
    end = max(record.seconds, choices[-1].seconds)
    x, x_ticks = _axis(end, units.seconds, up=False)
    most = max(1, *(readers(choice.config) for choice in choices))
    y, y_ticks = _axis(most, lambda count: f"{count:.0f}", up=True, whole=True)
    chart = Chart("The loader's choices", "Workers or threads in use.", "time", x_ticks, y_ticks)
    points = []
    for choice, until in zip(choices, [*(c.seconds for c in choices[1:]), end], strict=True):
        start = x(choice.seconds)
        level = y(readers(choice.config))
        points += [(start, level), (x(until), level)]
        title = f"{label(choice.config)}: {choice.reason}"
        chart.dots.append(Dot(start, level, level, level, "one", title))
    chart.lines.append(Line(points, "one"))
    return chart


def charts_for(record: Record) -> list[Chart]:
    makers = (job_chart, load_chart, compile_chart, choices_chart)
    charts = list(filter(None, (make(record) for make in makers)))
    for chart in charts:
        if any(dot.predicted for dot in chart.dots):
            chart.caption += " Hollow points are predicted."
    return charts
