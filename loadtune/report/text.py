"""The report as text: verdict, reason and settings first, then the evidence."""

from loadtune.records import units
from loadtune.records.config import label
from loadtune.records.record import Record
from loadtune.report import wording
from loadtune.report.layout import Page

_BAR_WIDTH = 20
_LAST_CHOICES = 8


def render(record: Record) -> str:
    page = Page()
    if record.work.origin:
        page.say(f"DataLoader at {record.work.origin}")
    page.say(wording.verdict(record))
    for cause in (*wording.errors(record), wording.limit(record)):
        if cause is not None:
            is_bug = cause.severity == "error"
            page.say(f"{'Bug' if is_bug else 'Why'}: {cause.message}")
            page.say(f"{'Fix' if is_bug else 'Next'}: {cause.advice} [{cause.code}]")
    for caption, code in wording.snippets(record):
        page.gap()
        page.say(caption)
        for line in code.splitlines():
            page.say(line, indent=2)
    page.gap()
    page.say(wording.describe_job(record))
    _trials(page, record)
    for line in wording.facts(record):
        page.say(line)
    _stages(page, record)
    _choices(page, record)
    for item in wording.other_findings(record):
        page.gap()
        page.say(f"{'Warning' if item.severity == 'warning' else 'Note'}: {item.message}")
        page.say(f"{item.advice} [{item.code}]", indent=2)
    return str(page)


def _trials(page: Page, record: Record) -> None:
    if record.trials:
        headings, rows = wording.table(record)
        on_gpu = [
            place for place, heading in enumerate(headings) if heading in ("GPU use", "GPU mem")
        ]
        # Eleven columns do not fit, so these two get a table of their own.
        for places in ([p for p in range(len(headings)) if p not in on_gpu], [0, *on_gpu]):
            if len(places) > 1:
                page.table(
                    [headings[p] for p in places], [[row[p] for p in places] for row in rows]
                )
        page.say(wording.legend(record))
    for line in wording.left_out(record):
        page.say(line)
    page.gap()


def _stages(page: Page, record: Record) -> None:
    if shares := wording.stage_shares(record):
        page.gap()
        page.table(
            ["Where a sample's time goes", "Time", "Share"],
            [
                [name, units.seconds(seconds), f"{share:4.0%} {'#' * round(_BAR_WIDTH * share)}"]
                for name, seconds, share in shares
            ],
        )


def _choices(page: Page, record: Record) -> None:
    if len(record.choices) > 1:
        page.gap()
        page.table(
            ["From", "Settings", "Why"],
            [
                [f"{choice.seconds:.1f} s", label(choice.config), choice.reason]
                for choice in record.choices[-_LAST_CHOICES:]
            ],
        )
