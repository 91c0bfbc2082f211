"""The report as HTML, with nothing to fetch."""

from collections.abc import Sequence
from functools import cache

import jinja2

from loadtune.records import units
from loadtune.records.record import Record
from loadtune.report import charts, trial_table, wording


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("loadtune.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(wording=wording, trial_table=trial_table, charts=charts, units=units)
    return environment


def render_page(records: Sequence[Record]) -> str:
    return _templates().get_template("page.html").render(records=records)


def render_fragment(record: Record) -> str:
    """For a notebook. Every style is scoped to the report's own element."""
    return _templates().get_template("fragment.html").render(records=[record])
