"""The report as text: verdict, reason and settings first, then the evidence."""

from loadtune.records import units
from loadtune.records.config import label
from loadtune.records.findings import Finding, advice_and_code, brief_form
from loadtune.records.record import Record
from loadtune.report import trial_table, wording
from loadtune.report.layout import Page

# To fit 80 columns, and a screen.
_BAR_WIDTH = 20
_LAST_CHOICES = 8


def render(record: Record) -> str:
    page = Page()
    if record.work.origin:
        page.say(f"DataLoader at {record.work.origin}")
    page.say(wording.verdict(record))
    for cause in (*wording.errors(record), wording.limit(record)):
        if cause is not None:
            say_cause(page, cause)
    if sentence := wording.gpu_sentence(record):
        page.say(sentence)
    page.gap()
    for caption, code in wording.snippets(record):
        page.say(caption)
        for line in code.splitlines():
            page.say(line, indent=2)
    page.gap()
    page.say(wording.describe_job(record))
    if record.trials:
        page.table(*trial_table.table(record))
        page.say(trial_table.legend(record))
    for line in trial_table.left_out(record):
        page.say(line)
    page.gap()
    for line in wording.facts(record):
        page.say(line)
    _parts_and_choices(page, record)
    _findings(page, record)
    return str(page)


def _findings(page: Page, record: Record) -> None:
    items = wording.other_findings(record)
    for item in (item for item in items if brief_form(item) is None):
        page.gap()
        page.say(f"{'Warning' if item.severity == 'warning' else 'Note'}: {item.message}")
        advise(page, item, indent=2)
    page.gap()
    for item in filter(brief_form, items):
        page.say(f"{brief_form(item)} [{item.code}]")
    if line := wording.ignored(record):
        page.say(line)


def say_cause(page: Page, cause: Finding, indent: int = 0) -> None:
    is_bug = cause.severity == "error"
    page.say(f"{'Bug' if is_bug else 'Why'}: {cause.message}", indent)
    advise(page, cause, "Fix: " if is_bug else "Next: ", indent)


def advise(page: Page, item: Finding, lead: str = "", indent: int = 0) -> None:
    advice, code = advice_and_code(item)
    page.say(f"{lead}{advice} [{item.code}]", indent)
    if code:
        page.gap()
        page.code(code)
        page.gap()


def bar(share: float) -> str:
    return f"{share:4.0%} {'#' * round(_BAR_WIDTH * share)}"


def _parts_and_choices(page: Page, record: Record) -> None:
    parts = [
        [name, units.seconds(seconds), bar(share)]
        for name, seconds, share in wording.stage_shares(record)
    ]
    if parts:
        page.gap()
        page.table(["Where a sample's time goes", "Time", "Share"], parts)
    choices = [[f"{c.seconds:.1f} s", label(c.config), c.reason] for c in record.choices]
    if choices[1:]:
        page.gap()
        page.table(["From", "Settings", "Why"], choices[-_LAST_CHOICES:])
