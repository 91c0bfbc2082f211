"""Geometry for the HTML report's charts. The template only draws it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from loadtune.records import units
from loadtune.records.config import Config, label, readers
from loadtune.records.record import Record
from loadtune.report import trial_table, wording
from loadtune.report.trial_table import Row

# Narrow enough that the labels stay legible when it is scaled to a phone.
WIDTH, HEIGHT = 360, 220
LEFT, RIGHT, TOP, BOTTOM = 54, 344, 14, 180


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    low: float
    high: float
    style: str
    title: str
    predicted: bool = False


@dataclass(frozen=True)
class Line:
    points: list[tuple[float, float]]
    style: str


@dataclass
class Chart:
    title: str
    caption: str
    x_name: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    key: list[tuple[str, str]] = field(default_factory=list)


Scale = Callable[[float], float]


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: round(start + (value - low) / ((high - low) or 1) * (end - start), 1)


def _round_ticks(top: float, *, whole: bool = False) -> list[float]:
    """From 0 to `top` or just past it, in steps of 1, 2 or 5 times a power of ten."""
    top = max(top, 1e-9)
    power = 10 ** math.floor(math.log10(top / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) <= 4)
    step = max(step, 1) if whole else step
    return [step * place for place in range(math.ceil(top / step - 1e-9) + 1)]


def _axis(
    top: float, show: Callable[[float], str], *, up: bool, whole: bool = False
) -> tuple[Scale, list[tuple[float, str]]]:
    ticks = _round_ticks(top, whole=whole)
    scale = _scale(0, ticks[-1], *((BOTTOM, TOP) if up else (LEFT, RIGHT)))
    return scale, [(scale(tick), show(tick) if tick else "0") for tick in ticks]


def _count_axis(counts: Sequence[int]) -> tuple[Scale, list[tuple[float, str]]]:
    """The counts that were tried, evenly spaced."""
    places = {count: place for place, count in enumerate(sorted(set(counts)))}
    scale = _scale(-0.4, len(places) - 0.6, LEFT, RIGHT)
    return lambda count: scale(places[int(count)]), [(scale(p), str(c)) for c, p in places.items()]


def _is_plain(config: Config) -> bool:
    return config == Config(num_workers=config.num_workers, pin_memory=config.pin_memory)


def job_chart(record: Record) -> Chart | None:
    rows = [row for row in trial_table.rows(record) if row.job]
    if not rows:
        return None
    floor = wording.floor_seconds(record)
    x, x_ticks = _count_axis([readers(row.config) for row in rows])
    y, y_ticks = _axis(max(floor or 0, *(max(row.times) for row in rows)), units.seconds, up=True)
    threads = any(row.config.threads for row in rows)
    chart = Chart(
        "Job time by worker count",
        "Lower is faster. Whiskers span the runs.",
        "workers or threads" if threads else "workers",
        x_ticks,
        y_ticks,
        key=[("best", "chosen"), ("one", "other settings")],
    )
    for row in rows:
        title = f"{label(row.config)}: {units.seconds(row.job)}"
        style = "best" if "*" in row.mark else "one"
        place = x(readers(row.config))
        low, high = y(min(row.times)), y(max(row.times))
        chart.dots.append(Dot(place, y(row.job or 0), low, high, style, title, row.predicted))
    plain = [
        (dot.x, dot.y) for dot, row in zip(chart.dots, rows, strict=True) if _is_plain(row.config)
    ]
    chart.lines.append(Line(plain, "one"))
    if floor:
        chart.lines.append(Line([(LEFT, y(floor)), (RIGHT, y(floor))], "floor"))
        chart.key.append(("floor", "the step alone"))
    return chart


def load_chart(record: Record) -> Chart | None:
    rows = [row for row in trial_table.rows(record) if row.job and not row.config.threads]
    # For each count, the fastest that was measured.
    ranked = sorted(rows, key=lambda row: (not row.predicted, -(row.job or 0)))
    fastest = {row.config.num_workers: row for row in ranked}
    series: dict[tuple[str, str], Callable[[Row], float | None]] = {
        ("one", "CPU load"): lambda row: row.cpu
    }
    caption = "Waiting with CPU to spare calls for more workers. With none to spare, it does not."
    if any(row.gpu_idle is not None for row in rows):
        series["three", "GPU idle"] = lambda row: row.gpu_idle
        caption += " Idle time beyond the wait for data is the wait for the host's launches."
    on_gpu = any(row.gpu_data_wait is not None for row in rows)
    series["two", "data wait"] = lambda row: row.gpu_data_wait if on_gpu else row.wait
    x, x_ticks = _count_axis(list(fastest))
    y = _scale(0, 1, BOTTOM, TOP)
    y_ticks = [(y(share), units.percent(share)) for share in (0, 0.25, 0.5, 0.75, 1)]
    chart = Chart("", caption, "workers", x_ticks, y_ticks)
    for (style, name), figure in series.items():
        values = ((workers, figure(row)) for workers, row in fastest.items())
        known = sorted((n, min(1.0, value)) for n, value in values if value is not None)
        for workers, value in known:
            level, guessed = y(value), fastest[workers].predicted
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
        parts = [
            ("best", "busy", row.gpu_busy),
            ("two", "waiting for data", row.gpu_data_wait),
            ("three", "waiting for launches", row.gpu_launch_wait),
        ]
        known = [
            (style, name, min(1.0, share)) for style, name, share in parts if share is not None
        ]
        if len(known) == len(parts):
            bars.append((row.name + (" (predicted)" if row.predicted else ""), known))
    return bars


def compile_chart(record: Record) -> Chart | None:
    compilation, steps = record.compilation, record.work.total_batches
    if compilation is None:
        return None

    def eager(count: float) -> float:
        return count * compilation.eager_step

    def compiled(count: float) -> float:
        return compilation.seconds + count * compilation.compiled_step

    even = compilation.break_even_steps
    span = _round_ticks(max(steps, 1.5 * (even or 0)), whole=True)[-1]
    x, x_ticks = _axis(
        span, lambda count: f"{count:,.0f}" if count < 1e6 else f"{count:.0e}", up=False, whole=True
    )
    y, y_ticks = _axis(max(eager(span), compiled(span)), units.seconds, up=True)
    return Chart(
        "When torch.compile pays",
        wording.compile_sentence(record) or "",
        "steps",
        x_ticks,
        y_ticks,
        lines=[
            Line([(x(0), y(0)), (x(span), y(eager(span)))], "one"),
            Line([(x(0), y(compiled(0))), (x(span), y(compiled(span)))], "two"),
            Line([(x(steps), TOP), (x(steps), BOTTOM)], "floor"),
        ],
        key=[("one", "eager"), ("two", "compiled"), ("floor", "this job")],
    )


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
        start, level = x(choice.seconds), y(readers(choice.config))
        points += [(start, level), (x(until), level)]
        title = f"{label(choice.config)}: {choice.reason}"
        chart.dots.append(Dot(start, level, level, level, "one", title))
    chart.lines.append(Line(points, "one"))
    return chart


def charts_for(record: Record) -> list[Chart]:
    makers = (job_chart, load_chart, compile_chart, choices_chart)
    charts = [chart for make in makers if (chart := make(record))]
    for chart in charts:
        if any(dot.predicted for dot in chart.dots):
            chart.caption += " Hollow points are predicted."
    return charts
