"""The report as HTML, with nothing to fetch."""

from collections.abc import Sequence
from functools import cache

import jinja2

from loadtune.records import units
from loadtune.records.findings import advice_and_code
from loadtune.records.record import Record
from loadtune.records.run import Run
from loadtune.report import charts, trial_table, wording
from loadtune.report.run import advice, headline, verdict
from loadtune.report.run import charts as run_charts
from loadtune.report.run import wording as run_wording


def _encodable(value: object) -> object:
    """Escapes surrogates, which come from file names that are not UTF-8 and fit no page."""
    return value.encode(errors="backslashreplace").decode() if type(value) is str else value


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("loadtune.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_encodable,
    )
    environment.globals.update(
        advice_and_code=advice_and_code,
        charts=charts,
        run_advice=advice,
        run_headline=headline,
        run_charts=run_charts,
        run_wording=run_wording,
        trial_table=trial_table,
        units=units,
        run_verdict=verdict,
        wording=wording,
    )
    return environment


def render_page(records: Sequence[Record], run: Run | None = None) -> str:
    return _templates().get_template("page.html").render(records=records, run=run)


def render_fragment(record: Record) -> str:
    """The report for a notebook. Every style is scoped to the report's own element."""
    return _templates().get_template("fragment.html").render(records=[record], run=None)
