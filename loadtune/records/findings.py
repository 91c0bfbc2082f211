"""Findings, which take their advice from `finding_table`, and the hazards that they stand for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from loadtune.records.config import Config, batches_in_flight, is_stock, label
from loadtune.records.errors import NO_DESCRIPTORS, DescribedError, cause_of, describe_error
from loadtune.records.finding_table import KINDS, Severity, Tag


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Something that loadtune saw. "error" means that the user's own settings are at fault."""

    code: str
    message: str
    advice: str
    severity: Severity = "info"
    numbers: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"[{self.code}] {self.message} {self.advice}"


def finding(
    code: str,
    message: str,
    *,
    cause: str | None = None,
    fill: Mapping[str, str] | None = None,
    promise: str | None = None,
    **numbers: float,
) -> Finding:
    """Makes a finding, with the severity and the advice that the table has for `code` and `cause`.

    `numbers` and `fill` give the values that the advice names. `promise` is a sentence to follow
    it, which says what taking it would gain.
    """
    kind = KINDS[code]
    advice = kind.advice_for(cause).format(**numbers, **(fill or {}))
    return Finding(
        code=code,
        message=message,
        advice=_with_promise(advice, promise or ""),
        severity=kind.severity,
        numbers={name: float(value) for name, value in numbers.items()},
    )


def _with_promise(advice: str, promise: str) -> str:
    """Puts `promise` at the end of the line of advice, before any code to paste."""
    line, line_break, code = advice.partition("\n")
    return f"{line} {promise}".rstrip() + line_break + code


def has_usual_advice(item: Finding) -> bool:
    """Whether `item` has the advice of its row in the table, and not that for a cause."""
    return item.code in KINDS and item.advice.startswith(KINDS[item.code].advice)


def with_advice_for(item: Finding, cause: str, **fill: str) -> Finding:
    """Replaces the usual advice of `item` with that for `cause`, and keeps the promised gain."""
    kind = KINDS[item.code]
    promise = item.advice.removeprefix(kind.advice).lstrip()
    return replace(item, advice=_with_promise(kind.by_cause[cause].format(**fill), promise))


def with_code(item: Finding, code: str) -> Finding:
    """Adds code to paste to the advice of `item`."""
    return replace(item, advice=f"{item.advice}\n{code}")


def with_cause(
    item: Finding, cause: str, *, fill: Mapping[str, str] | None = None, **numbers: float
) -> Finding:
    """Makes `item` again, for a cause that has become known since."""
    numbers = item.numbers | numbers
    return finding(item.code, item.message, cause=cause, fill=fill, promise=None, **numbers)


def fell_back(config: Config, reason: str, cause: str | None = None) -> Finding:
    """The finding for settings of loadtune's choosing that failed during training."""
    message = f"With {label(config)}, {reason.rstrip('.')}. The batch was made again."
    return finding("fell-back", message, cause=cause)


def own_fault(error: BaseException) -> Finding:
    """The finding for an exception in loadtune's own code."""
    text = str(error) if isinstance(error, DescribedError) else describe_error(error)
    message = f"loadtune's own inspection raised {text.rstrip('.')}, so your settings stand."
    cause = NO_DESCRIPTORS if cause_of(error) == NO_DESCRIPTORS else "own-fault"
    return finding("not-screened", message, cause=cause)


def has_tag(item: Finding, tag: Tag) -> bool:
    # A file from a later version may hold a code that this one does not know.
    return item.code in KINDS and tag in KINDS[item.code].tags


def brief_form(item: Finding) -> str | None:
    """The one line that stands for a note. None for a finding that deserves its full text."""
    would_change_the_pick = item.code == "job-length" and "epochs" in item.numbers
    if would_change_the_pick or item.code not in KINDS:
        return None
    return KINDS[item.code].brief


def advice_and_code(item: Finding) -> tuple[str, str]:
    """Splits the `advice` field into its line of advice and the code to paste, which may be ""."""
    advice, _, code = item.advice.partition("\n")
    return advice, code


@dataclass(frozen=True)
class Hazard:
    """A finding, with the settings that it rules out. `rules_out` names `Config` fields."""

    finding: Finding
    min_workers: int = 0
    max_workers: int | None = None
    rules_out: tuple[str, ...] = ()
    # False where the settings are only unproven or wasteful: the user's own then stand.
    harmful: bool = True
    max_in_flight: int | None = None
    # Set where workers are needed, but were seen to give the samples that the loop's process does.
    samples_agree: bool = False
    # Set where loadtune's own loader is safe from it.
    is_stock_only: bool = False

    def covers(self, config: Config) -> bool:
        """Whether it rules `config` out."""
        if self.is_stock_only and not is_stock(config):
            return False
        return (
            config.num_workers < self.min_workers
            or (self.max_workers is not None and config.num_workers > self.max_workers)
            or (self.max_in_flight is not None and batches_in_flight(config) > self.max_in_flight)
            or any(getattr(config, name) for name in self.rules_out)
        )


def stay_in_process(cause: Finding) -> Hazard:
    """Rules out workers and threads, for a user who has none and whose program is right."""
    return Hazard(cause, max_workers=0, rules_out=("threads",), harmful=False)


def stay_where_read(cause: Finding, baseline: Config) -> Hazard:
    """Keeps reading where the user has it: in their process, or in workers of any count."""
    if not baseline.num_workers:
        return stay_in_process(cause)
    note = finding("keeps-state", cause.message)
    return Hazard(note, min_workers=1, rules_out=("threads",), harmful=False)
