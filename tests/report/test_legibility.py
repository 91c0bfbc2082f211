"""In the HTML reports, nothing is clipped, and each dot can be told from the others."""

import re
from dataclasses import replace
from itertools import combinations

import pytest

from loadtune import Config
from loadtune.records.config import label
from loadtune.records.record import Choice, Compilation, Pick
from loadtune.report import charts
from loadtune.report.html import render_fragment, render_page
from tests.report.test_report import FULL, RECORD
from tests.report.test_run_report import ON_GPU, RECORDS

LONG_NAMED = Config(
    num_workers=4,
    prefetch_factor=8,
    pin_memory=True,
    persistent_workers=True,
    device_prefetch=True,
    sample_cache=2**30,
    across_epochs=True,
    reuse_buffers=True,
    decode_cache=2**30,
    fast_kernels=True,
)
CONFIGS = [
    *(Config(num_workers=count) for count in (0, 1, 2, 4, 8, 16, 32, 64, 100, 112, 128, 256)),
    *(Config(num_workers=4, prefetch_factor=factor) for factor in (4, 8)),
    Config(threads=4),
    LONG_NAMED,
]


def tied(configs, **figures):
    """A record in which all of `configs` measured the same, so that their dots would coincide."""
    trained = next(trial for trial in RECORD.trials if trial.phase == "confirm")
    trials = tuple(
        replace(trained, config=config, job_seconds=seconds, **figures)
        for config in configs
        for seconds in (0.399, 0.4)
    )
    return replace(RECORD, trials=trials, baseline=configs[0], best=Pick(config=configs[-1]))


CROWDED = tied(CONFIGS, cpu_load=1.0, wait_seconds=9.0, memory_bytes=999_000_000)
GPU_SHARES = {"gpu_busy": 0.5, "gpu_data_wait": 0.5, "gpu_launch_wait": 0.0}
CROWDED_ON_GPU = replace(
    tied(CONFIGS, cpu_load=0.5, gpu_idle=0.5, **GPU_SHARES),
    compilation=Compilation(seconds=500, eager_step=0.05, compiled_step=0.049, agrees=True),
)
# An hour's job that made all of its choices in the first seconds.
LIVE = replace(
    RECORD,
    seconds=3600,
    choices=tuple(
        Choice(seconds=at / 10, batch=at, config=Config(num_workers=at // 5), reason=f"reason {at}")
        for at in range(20)
    ),
)
# As JupyterLab lays out the tables in a cell's output.
NOTEBOOK = (
    "<style>.output table { table-layout: fixed; margin: auto }"
    ".output td, .output th { padding: 0.5em; white-space: normal }</style><div class=output>"
)
PAGES = {
    "autotune": lambda: render_page([CROWDED]),
    "autotune on a GPU": lambda: render_page([CROWDED_ON_GPU]),
    "long words of the user's": lambda: render_page([FULL]),
    "live loader": lambda: render_page([LIVE]),
    "notebook": lambda: NOTEBOOK + render_fragment(CROWDED),
    "run": lambda: render_page(RECORDS, ON_GPU),
}
# Phones, notebooks on each side of the widths at which the layout changes, and a desktop.
WIDTHS = (320, 360, 600, 680, 700, 769, 770, 1280)
SMALLEST_FONT = 8.5
# What WCAG 2 asks of graphics against their background.
LEAST_CONTRAST = 3

CLIPPED = """() => [...document.querySelectorAll('.loadtune-report, .loadtune-report *')]
    .filter(each => !each.closest('svg') && each.checkVisibility())
    .filter(each => each.scrollWidth > each.clientWidth + 1 && each.clientWidth
        || each.getBoundingClientRect().right > innerWidth)
    .map(each => each.outerHTML.slice(0, 80))"""
CHARTS = """() => [...document.querySelectorAll('svg')].filter(svg => svg.checkVisibility())
    .map(svg => ({
        box: svg.getBoundingClientRect().toJSON(),
        font: parseFloat(getComputedStyle(svg.querySelector('text')).fontSize)
            * svg.getScreenCTM().a,
        marks: [...svg.querySelectorAll('text, .lt-dot')].map(mark => ({
            ...mark.getBoundingClientRect().toJSON(),
            name: mark.textContent || mark.parentNode.querySelector('title').textContent,
        })),
    }))"""
HEADINGS = """table => [...table.querySelectorAll('tbody tr:first-child td + td')].map(cell =>
    table.tHead.checkVisibility()
        ? table.tHead.rows[0].cells[cell.cellIndex].textContent
        : JSON.parse(getComputedStyle(cell, '::before').content))"""


def overlap(first, second):
    across = min(first["right"], second["right"]) - max(first["left"], second["left"])
    down = min(first["bottom"], second["bottom"]) - max(first["top"], second["top"])
    return across > 0 and down > 0


def is_within(inner, outer):
    fits_across = outer["left"] <= inner["left"] and inner["right"] <= outer["right"]
    return fits_across and outer["top"] <= inner["top"] and inner["bottom"] <= outer["bottom"]


def contrast(first, second):
    """WCAG's contrast ratio of two CSS colours."""

    def luminance(colour):
        channels = (int(value) / 255 for value in re.findall(r"\d+", colour))
        red, green, blue = (
            value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4
            for value in channels
        )
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue

    darker, lighter = sorted(map(luminance, (first, second)))
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.browser
@pytest.mark.parametrize("name", PAGES)
def test_nothing_is_clipped_or_covered_at_any_width(page, name):
    page.set_content("<!doctype html><style>body { margin: 0 }</style>" + PAGES[name]())
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(CLIPPED) == [], width
        drawn = page.evaluate(CHARTS)
        assert drawn
        for chart in drawn:
            marks = chart["marks"]
            assert chart["font"] >= SMALLEST_FONT, width
            assert [mark["name"] for mark in marks if not is_within(mark, chart["box"])] == []
            assert [
                (a["name"], b["name"]) for a, b in combinations(marks, 2) if overlap(a, b)
            ] == []


@pytest.mark.browser
def test_each_figure_keeps_its_heading_on_a_phone(page):
    page.set_content(render_page([CROWDED]))
    headings = {}
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        headings[width] = page.locator("table").evaluate(HEADINGS)
    assert len(headings[1280]) == 7
    assert headings[360] == headings[1280]


@pytest.mark.browser
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_each_dot_stands_out_and_has_its_colour_in_the_legend(page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_content(render_page([CROWDED_ON_GPU]))
    paper = page.locator("section").evaluate("each => getComputedStyle(each).backgroundColor")
    figures = page.locator("figure:has(.lt-dot)").all()
    assert len(figures) == 3
    for figure in figures:
        dots, keys = (
            set(figure.locator(kind).evaluate_all("all => all.map(e => getComputedStyle(e).color)"))
            for kind in (".lt-dot", ".lt-key > span")
        )
        assert dots <= keys
        assert min(contrast(colour, paper) for colour in dots) >= LEAST_CONTRAST


def test_the_axis_and_the_legend_name_the_settings_of_each_dot():
    named = []
    for chart in charts.job_charts(CROWDED):
        legend = {entry.symbol: entry.name for entry in chart.legend}
        edges = [line.points[0][0] for line in chart.lines if line.style == "grid"]
        for dot in chart.dots:
            group = sum(edge < dot.x for edge in edges) if edges else chart.dots.index(dot)
            _, count = chart.x_ticks[group]
            named.append((count, legend[dot.letter], legend[dot.symbol]))
    assert len(set(named)) == len(CONFIGS)
    assert ("0", "no other settings", "yours") in named
    assert ("4", "threads", "others") in named
    assert ("4", label(LONG_NAMED).removeprefix("4 workers, "), "chosen") in named


def test_series_differ_in_shape_as_well_as_colour():
    (chart,) = charts.load_charts(CROWDED_ON_GPU)
    looks = {(dot.style, dot.symbol) for dot in chart.dots}
    assert looks == {(entry.style, entry.symbol) for entry in chart.legend}
    assert len({symbol for _, symbol in looks}) == 3


def test_the_legend_has_no_entry_for_a_choice_that_was_not_timed():
    record = replace(tied(CONFIGS[:3]), best=Pick(config=LONG_NAMED))
    (chart,) = charts.job_charts(record)
    assert [entry.name for entry in chart.legend if entry.style != "floor"] == ["yours", "others"]


def test_each_choice_is_listed_with_its_time_and_reason():
    chart = charts.choices_chart(LIVE)
    assert [entry.symbol for entry in chart.legend] == [number for _, number in chart.x_ticks]
    assert chart.legend[-1].name == "From 1.9 s: 3 workers (reason 19)"
    assert f"the last {len(chart.dots)} choices" in chart.caption


def test_ticks_of_millions_of_steps_are_not_rounded():
    compilation = Compilation(seconds=1200, eager_step=0.05, compiled_step=0.049, agrees=True)
    chart = charts.compile_chart(replace(RECORD, compilation=compilation))
    assert [text for _, text in chart.x_ticks] == ["0", "500,000", "1M", "1.5M", "2M"]
