"""Shares out a script's wall time: start-up, each loader's waiting, the steps, and the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

# A loop that has taken only one batch from so many passes in a row trains on `next(iter(loader))`.
_GLANCES = 2


@dataclass(eq=False)
class Account:
    """One loader's seconds. Its steps are the loop's own time after each of its batches."""

    waiting: float = 0.0
    stepping: float = 0.0
    steps: int = 0
    # Batches of its latest pass, and how many passes in a row gave just one.
    taken: int = 0
    glances: int = 0


class Totals(NamedTuple):
    """The parts add up to `seconds`."""

    seconds: float
    startup: float
    rest: float
    accounts: list[Account]


class WallClock:
    """Hears when the script enters and leaves a loader. What lies between two batches is a step.

    After a pass's last batch may come a step and much else, so only a usual step's time counts.
    Other time is start-up until the first step, and the rest from then on.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.accounts = list[Account]()
        self.began = self._mark = clock()
        self._startup = self._rest = 0.0
        # Time outside the loaders that has no name yet; and whose batch the script has in hand.
        self._gap = 0.0
        self._holder: Account | None = None
        # One loader may read through another. The innermost is the one that is waited for.
        self._inside: list[Account] = []
        self._has_stepped = False

    def open_account(self) -> Account:
        self.accounts.append(Account())
        return self.accounts[-1]

    def begins_pass(self, account: Account) -> float | None:
        """`iter()` is entered. Returns the step that this ends, if all the time since was one."""
        account.glances = (account.glances + 1) * (account.taken == 1)
        account.taken = 0
        return self._enters(account, account is self._holder and account.glances >= _GLANCES)

    def asks(self, account: Account) -> float | None:
        """The same for `next()`."""
        return self._enters(account, True)

    def drops(self, account: Account) -> None:
        """An iterator is let go, and its workers are waited for. The step may be still to come."""
        self._advance()
        self._inside.append(account)

    def leaves(self, account: Account, *, with_batch: bool = False) -> float:
        """Returns the time now."""
        self._advance()
        self._inside.remove(account)
        if with_batch:
            self._holder = account
            account.taken = account.taken + 1
        return self._mark

    def excuse(self, account: Account, seconds: float) -> None:
        """Time inside a loader that went on watching it, and not on its data."""
        seconds = min(seconds, account.waiting)
        account.waiting -= seconds
        self._note_other(seconds)

    def totals(self) -> Totals:
        """So far. It changes nothing, so another thread may ask."""
        now = self._clock()
        inside = self._inside[-1:]
        gap = self._gap
        passed = max(0.0, now - self._mark)
        twins = {a: replace(a) for a in list(self.accounts)}
        for account in inside:
            twins[account].waiting += passed
        gap += 0.0 if inside else passed
        if (holder := self._holder) is not None:
            step = min(gap, _usual_step(holder))
            twins[holder].stepping = holder.stepping + step
            gap = gap - step
        startup, rest = (0.0, gap) if self._has_stepped else (gap, 0.0)
        return Totals(
            now - self.began, self._startup + startup, self._rest + rest, list(twins.values())
        )

    def _enters(self, account: Account, ends_step: bool) -> float | None:
        self._advance()
        self._inside.append(account)
        holder = self._holder
        gap = self._gap
        self._holder = None
        self._gap = 0.0
        if holder is not None:
            step = gap if ends_step else min(gap, _usual_step(holder))
            holder.stepping = holder.stepping + step
            holder.steps = holder.steps + bool(step)
            self._has_stepped = self._has_stepped or ends_step
            gap = gap - step
        self._note_other(gap)
        return step if holder is not None and not gap else None

    def _note_other(self, seconds: float) -> None:
        if self._has_stepped:
            self._rest += seconds
        else:
            self._startup += seconds

    def _advance(self) -> None:
        mark = self._mark
        self._mark = self._clock()
        passed = max(0.0, self._mark - mark)
        if inside := self._inside[-1:]:
            inside[0].waiting += passed
        else:
            self._gap += passed


def _usual_step(account: Account) -> float:
    return account.stepping / account.steps if account.steps else 0.0
