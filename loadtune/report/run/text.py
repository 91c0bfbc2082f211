"""A script's run as text: one verdict, where the time went, and then the loaders."""

from collections.abc import Sequence

from loadtune.records import units
from loadtune.records.record import Record
from loadtune.records.run import ResultFile, Run
from loadtune.report import text
from loadtune.report.layout import WIDTH, Page
from loadtune.report.run import advice, headline, wording
from loadtune.report.run.verdict import RankedLoader, ranked

_INDENT = 3


def render_saved(saved: ResultFile, details: bool = False) -> str:
    """The report on a result or a run. With `details`, each loader's own follows the run's."""
    records, run = saved
    pages = []
    if run is not None:
        pages.append(render_run(records, run))
    if run is None or details:
        pages += [text.render(record) for record in records]
    return f"\n\n{'=' * WIDTH}\n".join(pages) or "The script used no DataLoader."


def render_run(records: Sequence[Record], run: Run) -> str:
    page = Page()
    loaders = ranked(records, run)
    page.say(headline.headline(run, loaders))
    for caption, code in headline.keeping_code(loaders):
        page.gap()
        page.say(caption)
        page.code(code)
    if loaders:
        page.gap()
        parts = wording.parts(run, loaders)
        rows = [[name, units.seconds(part), text.bar(share)] for name, part, share in parts]
        page.table(["Where the time went", "Time", "Share"], rows)
    for remark in wording.remarks(run, loaders):
        page.gap()
        page.say(remark)
    for number, loader in enumerate((each for each in loaders if each.matters), 1):
        page.gap()
        page.say(f"{number}. {wording.title(loader)}")
        _explain(page, loader)
    page.gap()
    for line in wording.one_liners(loaders):
        page.say(line)
    return str(page)


def _explain(page: Page, loader: RankedLoader) -> None:
    page.say(wording.as_run(loader), _INDENT)
    page.say(advice.change(loader), _INDENT)
    if reason := advice.reason(loader):
        page.say(f"Why: {reason}", _INDENT)
    for cause in advice.causes(loader):
        text.say_cause(page, cause, _INDENT)
    for item in advice.cautions(loader):
        text.advise(page, item, f"{text.headed_message(item)} ", _INDENT)
