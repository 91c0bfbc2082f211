"""The account that keeps a live loader from being slower than the settings that it came with."""

from dataclasses import dataclass

# The manual promises 3% and 0.3 s. The rest of that is for what no account can see.
_SHARE = 0.02
_SECONDS = 0.15
# A predicted gain must be this many times what trying for it may cost. A rule of thumb.
_RETURN_WANTED = 1.5
# The loop may end at any moment, so no bet is for much longer than it has run.
_FIRST_STAKE_SECONDS = 1.0


@dataclass
class RegretBudget:
    """Seconds that tuning has `lost` and `won`, in a job of `seconds` and `batches` so far."""

    lost: float = 0.0
    won: float = 0.0
    seconds: float = 0.0
    batches: int = 0

    def can_spare(self, cost: float) -> bool:
        """For something that promises nothing."""
        return self.lost + cost <= _SHARE * self.seconds

    def must_spare(self, cost: float) -> bool:
        """For something that is owed to the user, as soon as the bound allows."""
        return self.can_spare(cost - _SECONDS)

    def fits_job(self, cost: float, job_seconds: float) -> bool:
        """Whether the bound leaves room for `cost`, in a job that takes at least this long."""
        return self.lost + cost <= _SHARE * job_seconds + _SECONDS

    def would_bet(self, cost: float, gain: float) -> bool:
        """One bet may go past the bound. No other follows until that has been made good."""
        is_modest = cost <= _FIRST_STAKE_SECONDS + self.seconds
        return is_modest and gain > _RETURN_WANTED * cost and self.must_spare(-self.won / 2)
