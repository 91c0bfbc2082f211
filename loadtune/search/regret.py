"""The account that keeps a live loader from being slower than the config that it came with."""

from dataclasses import dataclass

# The manual promises 3% and 0.3 s. The rest of that is for what no account can see.
_SHARE = 0.02
_SECONDS = 0.15
# A predicted gain must be this many times what trying for it may cost. A rule of thumb.
_RETURN_WANTED = 1.5
# The loop may end at any moment, so a bet costs at most this much more than the job so far.
_FIRST_STAKE_SECONDS = 1.0


@dataclass
class RegretBudget:
    """Seconds that tuning has `lost` and `won`, in a job of `seconds` and `batches` so far."""

    lost: float = 0.0
    won: float = 0.0
    seconds: float = 0.0
    batches: int = 0

    def can_spare(self, cost: float) -> bool:
        """Whether the budget covers `cost` seconds of optional work with no expected gain."""
        return self.lost + cost <= _SHARE * self.seconds

    def must_spare(self, cost: float) -> bool:
        """Whether the budget covers `cost` seconds of work that has to be done, such as the
        screen. That may also use the bound's fixed allowance."""
        return self.can_spare(cost - _SECONDS)

    def fits_job(self, cost: float, job_seconds: float) -> bool:
        """Whether the bound leaves room for `cost`, in a job that takes at least this long."""
        return self.lost + cost <= _SHARE * job_seconds + _SECONDS

    def would_bet(self, cost: float, gain: float) -> bool:
        """Whether to risk `cost` seconds for a predicted `gain`.

        One bet may go past the bound. No other follows until the account is back within it.
        """
        is_modest = cost <= _FIRST_STAKE_SECONDS + self.seconds
        # Half of what has been won may be staked again.
        is_within_bound = self.must_spare(-self.won / 2)
        return is_modest and gain > _RETURN_WANTED * cost and is_within_bound
