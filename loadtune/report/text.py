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
    _sample_parts(page, record)
    _choices(page, record)
    _findings(page, record)
    return str(page)


def _findings(page: Page, record: Record) -> None:
    items = wording.other_findings(record)
    for item in items:
        if brief_form(item) is None:
            page.gap()
            page.say(headed_message(item))
            advise(page, item, indent=2)
    page.gap()
    for item in items:
        if brief := brief_form(item):
            page.say(f"{brief} [{item.code}]")
    if line := wording.ignored(record):
        page.say(line)


def headed_message(item: Finding) -> str:
    """The message of a warning or a note, after the word for which it is."""
    heading = "Warning" if item.severity == "warning" else "Note"
    return f"{heading}: {item.message}"


def say_cause(page: Page, cause: Finding, indent: int = 0) -> None:
    """Prints an error or the diagnosis, and then its advice."""
    if cause.severity == "error":
        page.say(f"Bug: {cause.message}", indent)
        advise(page, cause, "Fix: ", indent)
    else:
        page.say(f"Why: {cause.message}", indent)
        advise(page, cause, "Next: ", indent)


def advise(page: Page, item: Finding, lead: str = "", indent: int = 0) -> None:
    """Prints a finding's advice after `lead`, and then any code to paste."""
    advice, code = advice_and_code(item)
    page.say(f"{lead}{advice} [{item.code}]", indent)
    if code:
        page.gap()
        page.code(code)
        page.gap()


def bar(share: float) -> str:
    return f"{share:4.0%} {'#' * round(_BAR_WIDTH * share)}"


def _sample_parts(page: Page, record: Record) -> None:
    parts = [
        [name, units.seconds(seconds), bar(share)]
        for name, seconds, share in wording.stage_shares(record)
    ]
    if parts:
        page.gap()
        page.table(["Where a sample's time goes", "Time", "Share"], parts)


def _choices(page: Page, record: Record) -> None:
    choices = [[f"{c.seconds:.1f} s", label(c.config), c.reason] for c in record.choices]
    if len(choices) > 1:
        page.gap()
        page.table(["From", "Settings", "Why"], choices[-_LAST_CHOICES:])
