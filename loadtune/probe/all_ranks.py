"""Every exchange between the ranks of a probe, so that all take the same decisions."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from loadtune.records.findings import Finding
from loadtune.records.record import Machine, Savings, Trial
from loadtune.screen.checks.verdict import Verdict
from loadtune.search.space import Space
from loadtune.system.ranks import Ranks

T = TypeVar("T")


class AllRanks:
    """Turns what each rank has found into one answer for all.

    Each method waits for every rank, so all must call them in the same order. A branch round a
    call may therefore depend on `autotune`'s arguments and on earlier answers, but never on what
    one rank has seen or timed.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._exchange = ranks.exchange
        self.is_first = ranks.rank == 0
        self.local_ranks = ranks.local_ranks
        self.core_sharers = ranks.core_sharers

    def barrier(self) -> None:
        self._exchange(None)

    def from_first(self, value: T) -> T:
        return self._exchange(value)[0]

    def all_true(self, condition: bool) -> bool:
        return all(self._exchange(condition))

    def longest(self, seconds: float) -> float:
        return max(self._exchange(seconds))

    def all_findings(self, *own: Finding | None) -> list[Finding]:
        """The findings of every rank, in rank order."""
        return [item for items in self._exchange(own) for item in items if item is not None]

    def worst(self, value: T | None, badness: Callable[[T], Any]) -> T | None:
        """The value with the greatest `badness`, or None if any rank has None."""
        values = self._exchange(value)
        known = [each for each in values if each is not None]
        return max(known, key=badness) if len(known) == len(values) else None

    def slowest_trial(self, trial: Trial) -> Trial:
        trials = self._exchange(trial)
        slowest = max(trials, key=_slowness)
        return replace(slowest, seconds=max(each.seconds for each in trials))

    def tightest_machine(self, machine: Machine) -> Machine:
        machines = self._exchange(machine)
        return replace(
            min(machines, key=lambda each: each.cores),
            memory_free_bytes=_least(each.memory_free_bytes for each in machines),
            shm_free_bytes=_least(each.shm_free_bytes for each in machines),
            descriptors_free=_least(each.descriptors_free for each in machines),
        )

    def joint_verdict(self, own: Verdict) -> Verdict:
        """A verdict with the hazards of every rank. How to read stays each rank's own matter."""
        verdicts = self._exchange(own)
        return replace(
            max(verdicts, key=lambda each: each.costs.sample_seconds or 0.0),
            hazards=[hazard for each in verdicts for hazard in each.hazards],
            notes=[note for each in verdicts for note in each.notes],
            stop=_first(each.stop for each in verdicts),
            refusal=_first(each.refusal for each in verdicts),
            same_seed=_first(each.same_seed for each in verdicts),
            savings=_joint_savings([each.savings for each in verdicts]),
            forkable=own.forkable,
            memo=own.memo,
            unreadable=own.unreadable,
        )

    def agree_on_levers(self, space: Space) -> None:
        """Keeps the levers that every rank offers, and the least room for caches."""
        common = frozenset.intersection(*self._exchange(space.offered))
        space.withdraw(*(space.offered - common))
        space.set_locked(frozenset.intersection(*self._exchange(space.locked)))
        rooms = self._exchange(space.room)
        space.update_room(
            claimed_bytes=max(room.claimed_bytes for room in rooms),
            cache_sharers=min(room.cache_sharers for room in rooms),
            decode_bytes=min(room.decode_bytes for room in rooms),
        )

    def agree_on_space(self, space: Space) -> None:
        """Also takes the largest work and the most hazards, once each rank has seen batches."""
        works = self._exchange(space.work)
        space.set_work(max(works, key=lambda work: (work.batches, work.batch_bytes or 0)))
        space.update_facts(batch_tensors=max(self._exchange(space.facts.batch_tensors)))
        hazards = max(self._exchange(space.hazards), key=len)
        if hazards != space.hazards:
            space.retract(*space.hazards)
            space.rule_out(*hazards)
        self.agree_on_levers(space)


def _first(values: Iterable[T | None]) -> T | None:
    return next(filter(None, values), None)


def _least(values: Iterable[int | None]) -> int | None:
    return min((value for value in values if value is not None), default=None)


def _slowness(trial: Trial) -> tuple[bool, float]:
    return bool(trial.error), trial.job_seconds or trial.steady_seconds or 0.0


def _joint_savings(every: list[Savings | None]) -> Savings | None:
    """The savings that hold on every rank. Ranks share a cache only if their samples are equal."""
    known = [savings for savings in every if savings is not None]
    if len(known) < len(every):
        return None
    # A rank on which a lever does not fit decides for all.
    kept = min(known, key=lambda savings: savings.hit is not None)
    finished = min(known, key=lambda savings: savings.tail is not None)
    if any(savings.lessons != kept.lessons for savings in known):
        why = "the ranks' datasets have different transforms"
        return Savings(why_not_kept=why, why_not_finished=why)
    is_same = all(savings.fingerprint == kept.fingerprint for savings in known)
    kept = replace(kept, tail=finished.tail, why_not_finished=finished.why_not_finished)
    return kept if is_same else replace(kept, fingerprint="")
