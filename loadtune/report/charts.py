"""Geometry for the HTML report's charts. The template only draws it."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from string import ascii_uppercase
from typing import NamedTuple, TypeVar

from loadtune.records import units
from loadtune.records.config import Config, label, readers
from loadtune.records.record import Record
from loadtune.report import trial_table, wording
from loadtune.report.trial_table import TrialRow

# Narrow enough that the labels stay legible when it is scaled to a phone.
WIDTH = 360
HEIGHT = 230
LEFT = 54
RIGHT = 336
# Leaves room for a letter above the highest dot.
TOP = 24
BOTTOM = 190
# The outline of each shape of dot, as an SVG path around (0, 0), by its symbol in the legend.
SHAPES = {
    "●": "M-3.5,0a3.5,3.5 0 1 0 7,0a3.5,3.5 0 1 0 -7,0z",
    "■": "M-3.2,-3.2h6.4v6.4h-6.4z",
    "▲": "M0,-4l3.5,7h-7z",
    "◆": "M0,-7l7,7l-7,7l-7,-7z",
}
SOLID_LINE = "━"
_DASHED_LINE = "- -"
# From centre to centre, for the dots of one worker count. A little more than a dot's width.
_DOT_SPACING = 7.6
# With this many columns, each has room for three dots side by side, or for three digits.
_MOST_COLUMNS = 12
# The style, name and field of `Trial` for each part of GPU time.
GPU_PARTS = (
    ("best", "busy", "gpu_busy"),
    ("two", "waiting for data", "gpu_data_wait"),
    ("three", "waiting for launches", "gpu_launch_wait"),
)

Scale = Callable[[float], float]
# The coordinate and the label of each.
Ticks = list[tuple[float, str]]
_Item = TypeVar("_Item")


class Dot(NamedTuple):
    """A point, with a whisker from `low` to `high`."""

    x: float
    y: float
    low: float
    high: float
    style: str
    title: str
    predicted: bool = False
    symbol: str = "●"
    # Written above it, and explained in the legend.
    letter: str = ""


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


class LegendEntry(NamedTuple):
    """A symbol in the colour of `style`, and what it stands for."""

    style: str
    symbol: str
    name: str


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
    legend: list[LegendEntry] = field(default_factory=list)
    bars: list[Bar] = field(default_factory=list)
    width: int = WIDTH
    # For a wide chart, the same one at the usual width. A narrow window shows that in its place.
    narrow: "Chart | None" = None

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


def _column_axis(columns: int) -> Scale:
    """Maps each number below `columns` to the centre of one of that many equal columns."""
    return scale(-0.5, columns - 0.5, LEFT, RIGHT)


def _split_to_fit(items: Sequence[_Item]) -> list[Sequence[_Item]]:
    """Splits `items` evenly between as few charts as can give each a column."""
    if not items:
        return []
    chart_count = math.ceil(len(items) / _MOST_COLUMNS)
    size = math.ceil(len(items) / chart_count)
    return [items[start : start + size] for start in range(0, len(items), size)]


def _variant(config: Config) -> str:
    """Names the settings apart from the number of workers or threads."""
    _, _, others = label(config).partition(", ")
    if config.threads:
        return f"threads, {others}" if others else "threads"
    return others or "no other settings"


def _letters(rows: Sequence[TrialRow]) -> dict[str, str]:
    """Gives each variant a letter: A to Z, then AA to ZZ. A lone variant needs none."""
    variants = list(dict.fromkeys(_variant(row.config) for row in rows))
    if len(variants) == 1:
        return {}
    letters = {}
    for index, variant in enumerate(variants):
        rounds, place = divmod(index, len(ascii_uppercase))
        letters[variant] = ascii_uppercase[place] * (rounds + 1)
    return letters


def job_charts(record: Record) -> list[Chart]:
    """Charts the job time of each of the settings tried, with the same y axis in every chart."""
    rows = [row for row in trial_table.rows(record) if row.job]
    if not rows:
        return []
    rows.sort(key=lambda row: readers(row.config))
    floor = wording.floor_seconds(record)
    y, y_ticks = _axis(max(floor or 0, *(max(row.times) for row in rows)), units.seconds, up=True)
    counted = "workers or threads" if any(row.config.threads for row in rows) else "workers"
    caption = "Lower is faster. Whiskers span the runs."
    letters = _letters(rows)
    charts = []
    for part in _split_to_fit(rows):
        chart = Chart("Job time by worker count", caption, counted, [], y_ticks)
        _label_counts(chart, part)
        _plot_job_times(chart, part, y, letters)
        if floor:
            chart.lines.append(Line([(LEFT, y(floor)), (RIGHT, y(floor))], "floor"))
            chart.legend.append(LegendEntry("floor", _DASHED_LINE, "the step alone"))
        shown = {dot.letter for dot in chart.dots}
        for variant, letter in letters.items():
            if letter in shown:
                chart.legend.append(LegendEntry("letter", letter, variant))
        charts.append(chart)
    return charts


def _label_counts(chart: Chart, rows: Sequence[TrialRow]) -> None:
    """Adds a tick for each worker count, and rules the counts apart if any has several columns."""
    x = _column_axis(len(rows))
    counts = [readers(row.config) for row in rows]
    has_repeats = len(set(counts)) < len(counts)
    for count, group in groupby(range(len(counts)), counts.__getitem__):
        columns = list(group)
        chart.x_ticks.append((x(statistics.mean(columns)), str(count)))
        if has_repeats and columns[0] > 0:
            edge = x(columns[0] - 0.5)
            chart.lines.append(Line([(edge, TOP), (edge, BOTTOM)], "grid"))


def _role(row: TrialRow) -> LegendEntry:
    """The look of a row's dot. Each has its own shape, so that it does not rely on colour."""
    if row.is_chosen:
        return LegendEntry("best", "◆", "yours, chosen" if row.is_baseline else "chosen")
    if row.is_baseline:
        return LegendEntry("yours", "■", "yours")
    return LegendEntry("one", "●", "others")


def _plot_job_times(
    chart: Chart, rows: Sequence[TrialRow], y: Scale, letters: dict[str, str]
) -> None:
    """Adds a dot for each row in a column of its own, and joins the dots of each variant."""
    x = _column_axis(len(rows))
    lines: dict[str, Line] = {}
    for column, row in enumerate(rows):
        role = _role(row)
        variant = _variant(row.config)
        dot = Dot(
            x=x(column),
            y=y(row.job or 0),
            low=y(min(row.times)),
            high=y(max(row.times)),
            style=role.style,
            title=f"{label(row.config)}: {units.seconds(row.job)}",
            predicted=row.predicted,
            symbol=role.symbol,
            letter=letters.get(variant, ""),
        )
        chart.dots.append(dot)
        lines.setdefault(variant, Line([], "trend")).points.append((dot.x, dot.y))
        if role not in chart.legend:
            chart.legend.append(role)
    chart.lines += lines.values()


def load_charts(record: Record) -> list[Chart]:
    """Charts the CPU load, the GPU's idle time and the wait for data against the worker count."""
    rows = [row for row in trial_table.rows(record) if row.job and not row.config.threads]
    # For each count, the fastest that was measured.
    ranked = sorted(rows, key=lambda row: (not row.predicted, -(row.job or 0)))
    fastest = {row.config.num_workers: row for row in ranked}
    series = {"cpu_load": LegendEntry("one", "●", "CPU load")}
    caption = "Waiting with CPU to spare calls for more workers. With none to spare, it does not."
    if any(row.median("gpu_idle") is not None for row in rows):
        series["gpu_idle"] = LegendEntry("three", "▲", "GPU idle")
        caption += " Idle time beyond the wait for data is the wait for the host's launches."
    series["data_wait"] = LegendEntry("two", "■", "data wait")
    if len(fastest) < len(rows):
        caption += " Each count is shown with its fastest settings."
    parts = _split_to_fit([fastest[workers] for workers in sorted(fastest)])
    charts = (_load_chart(part, series, caption) for part in parts)
    return [chart for chart in charts if chart.dots]


def _load_chart(rows: Sequence[TrialRow], series: dict[str, LegendEntry], caption: str) -> Chart:
    x = _column_axis(len(rows))
    y, y_ticks = share_axis()
    measured = [name for name in series if any(row.median(name) is not None for row in rows)]
    title = " against ".join(series[figure].name for figure in measured[:2])
    chart = Chart(title[:1].upper() + title[1:], caption, "workers", [], y_ticks)
    _label_counts(chart, rows)
    for place, figure in enumerate(measured):
        entry = series[figure]
        # Side by side, so that equal shares do not hide each other.
        shift = (place - (len(measured) - 1) / 2) * _DOT_SPACING
        line = Line([], entry.style)
        for column, row in enumerate(rows):
            share = row.median(figure)
            if share is None:
                continue
            share = min(1.0, share)
            across = round(x(column) + shift, 1)
            level = y(share)
            workers = units.count(row.config.num_workers, "worker")
            title = f"{workers}: {entry.name} {units.percent(share)}"
            chart.dots.append(
                Dot(across, level, level, level, entry.style, title, row.predicted, entry.symbol)
            )
            line.points.append((across, level))
        chart.lines.append(line)
        chart.legend.append(entry)
    return chart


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


def _step_count(steps: float) -> str:
    """Writes a number of steps briefly enough for a tick, such as "20,000" or "1.5M"."""
    return f"{steps:,.0f}" if steps < 1e6 else f"{steps / 1e6:,g}M"


def compile_chart(record: Record) -> Chart | None:
    compilation = record.compilation
    steps = record.work.total_batches
    if compilation is None:
        return None
    span = round_ticks(max(steps, 1.5 * (compilation.break_even_steps or 0)), whole=True)[-1]
    eager = span * compilation.eager_step
    setup = compilation.seconds
    compiled = setup + span * compilation.compiled_step
    x, x_ticks = _axis(span, _step_count, up=False, whole=True)
    y, y_ticks = _axis(max(eager, compiled), units.seconds, up=True)
    lines = [
        Line([(x(0), y(0)), (x(span), y(eager))], "one"),
        Line([(x(0), y(setup)), (x(span), y(compiled))], "two"),
        Line([(x(steps), TOP), (x(steps), BOTTOM)], "floor"),
    ]
    caption = wording.compile_sentence(record) or ""
    legend = [
        LegendEntry("one", SOLID_LINE, "eager"),
        LegendEntry("two", SOLID_LINE, "compiled"),
        LegendEntry("floor", _DASHED_LINE, "this job"),
    ]
    title = "When torch.compile pays"
    return Chart(title, caption, "steps", x_ticks, y_ticks, lines, legend=legend)


def choices_chart(record: Record) -> Chart | None:
    """Charts a live loader's latest choices in order.

    They are evenly spaced: on an axis of time, a long job's would pile up in its first seconds.
    """
    choices = record.choices[-_MOST_COLUMNS:]
    if not choices or not record.seconds:
        return None
    x = _column_axis(len(choices))
    most = max(1, *(readers(choice.config) for choice in choices))
    y, y_ticks = _axis(most, lambda count: f"{count:.0f}", up=True, whole=True)
    caption = "Workers or threads in use."
    if len(choices) < len(record.choices):
        caption += f" These are the last {len(choices)} choices."
    line = Line([], "one")
    chart = Chart("The loader's choices", caption, "choice", [], y_ticks, [line])
    for column, choice in enumerate(choices):
        number = str(column + 1)
        level = y(readers(choice.config))
        start = units.seconds(choice.seconds) if choice.seconds else "the start"
        title = f"From {start}: {label(choice.config)} ({choice.reason})"
        line.points.extend([(x(column), level), (min(x(column + 1), RIGHT), level)])
        chart.x_ticks.append((x(column), number))
        chart.dots.append(Dot(x(column), level, level, level, "one", title))
        chart.legend.append(LegendEntry("letter", number, title))
    return chart


def charts_for(record: Record) -> list[Chart]:
    optional = (compile_chart(record), choices_chart(record))
    charts = [*job_charts(record), *load_charts(record), *filter(None, optional)]
    titles = set()
    for chart in charts:
        if any(dot.predicted for dot in chart.dots):
            chart.caption += " Hollow points are predicted."
        if chart.title in titles:
            chart.title += ", continued"
        titles.add(chart.title)
    return charts
