"""Shares out a script's wall time: start-up, each loader's waiting, the steps, and the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

# A loop that has taken only one batch from so many passes in a row trains on `next(iter(loader))`.
_PEEKS_THAT_TRAIN = 2


@dataclass(eq=False)
class TimeAccount:
    """One loader's seconds. Its steps are the loop's own time after each of its batches."""

    waiting: float = 0.0
    stepping: float = 0.0
    # loadtune's own time inside it, which is booked to the rest.
    overhead: float = 0.0
    steps: int = 0
    batches_in_pass: int = 0
    # Passes that gave just one batch.
    peeks_in_a_row: int = 0

    @property
    def usual_step(self) -> float:
        return self.stepping / self.steps if self.steps else 0.0


class WallTimes(NamedTuple):
    """A run's `seconds`, and the parts that add up to it."""

    seconds: float
    startup: float
    rest: float
    accounts: list[TimeAccount]


class WallClock:
    """Is told when the script enters and leaves a loader, and books the time in between.

    What lies between two batches is a step. After a pass's last batch may come a step and much
    else, so only a usual step's time counts. Other time is start-up until the first step, and the
    rest from then on.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.accounts = list[TimeAccount]()
        self.began = clock()
        self._last_reading = self.began
        self._startup = 0.0
        self._rest = 0.0
        self._has_stepped = False
        # Time outside the loaders that is not booked yet.
        self._unbooked = 0.0
        # The loader whose batch the script has in hand.
        self._holder: TimeAccount | None = None
        # One loader may read through another. The innermost is the one that is waited for.
        self._inside: list[TimeAccount] = []

    def open_account(self) -> TimeAccount:
        account = TimeAccount()
        self.accounts.append(account)
        return account

    def enter_iter(self, account: TimeAccount) -> float | None:
        """Enters a loader's `iter()`. Returns the step that this ends, as `enter_next` does."""
        if account.batches_in_pass == 1:
            account.peeks_in_a_row += 1
        else:
            account.peeks_in_a_row = 0
        account.batches_in_pass = 0
        trains_on_peeks = account is self._holder and account.peeks_in_a_row >= _PEEKS_THAT_TRAIN
        return self._enter(account, ends_step=trains_on_peeks)

    def enter_next(self, account: TimeAccount) -> float | None:
        """Enters a loader's `next()`. Returns the seconds since the last batch, if all a step."""
        return self._enter(account, ends_step=True)

    def enter_del(self, account: TimeAccount) -> None:
        """Enters a dropped iterator's wait for its workers. The step may be still to come."""
        self._advance()
        self._inside.append(account)

    def leave(self, account: TimeAccount, *, with_batch: bool = False) -> float:
        """Leaves whichever of those was entered. Returns the time now."""
        self._advance()
        self._inside.remove(account)
        if with_batch:
            self._holder = account
            account.batches_in_pass += 1
        return self._last_reading

    def move_overhead(self, account: TimeAccount, seconds: float) -> None:
        """Takes loadtune's own `seconds` inside a loader out of that loader's waiting."""
        seconds = min(seconds, account.waiting)
        account.waiting -= seconds
        account.overhead += seconds
        self._book_other(seconds)

    def totals(self) -> WallTimes:
        """Returns the times up to now. It changes nothing, so another thread may ask."""
        now = self._clock()
        innermost = self._inside[-1:]
        unbooked = self._unbooked
        elapsed = max(0.0, now - self._last_reading)
        copies = {account: replace(account) for account in list(self.accounts)}
        if innermost:
            copies[innermost[0]].waiting += elapsed
        else:
            unbooked += elapsed
        holder = self._holder
        if holder is not None:
            step = min(unbooked, holder.usual_step)
            copies[holder].stepping = holder.stepping + step
            unbooked -= step
        startup = self._startup
        rest = self._rest
        if self._has_stepped:
            rest += unbooked
        else:
            startup += unbooked
        return WallTimes(now - self.began, startup, rest, list(copies.values()))

    def _enter(self, account: TimeAccount, ends_step: bool) -> float | None:
        self._advance()
        self._inside.append(account)
        holder = self._holder
        outside = self._unbooked
        self._holder = None
        self._unbooked = 0.0
        if holder is None:
            self._book_other(outside)
            return None
        step = outside if ends_step else min(outside, holder.usual_step)
        if step:
            holder.stepping += step
            holder.steps += 1
        if ends_step:
            self._has_stepped = True
        if step == outside:
            return step
        self._book_other(outside - step)
        return None

    def _book_other(self, seconds: float) -> None:
        if self._has_stepped:
            self._rest += seconds
        else:
            self._startup += seconds

    def _advance(self) -> None:
        """Reads the clock, and adds the time since to the loader that the script is in, if any."""
        before = self._last_reading
        self._last_reading = self._clock()
        elapsed = max(0.0, self._last_reading - before)
        # A slice, since another thread may empty the list meanwhile.
        innermost = self._inside[-1:]
        if innermost:
            innermost[0].waiting += elapsed
        else:
            self._unbooked += elapsed
