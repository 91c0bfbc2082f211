"""Makes every rank see the same facts, so that all take the same decisions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from loadtune.records.record import Machine, Savings, Trial
from loadtune.screen.evidence import Verdict
from loadtune.search.space import Space
from loadtune.system.ranks import Ranks

T = TypeVar("T")


def tightest_machine(ranks: Ranks, machine: Machine) -> Machine:
    machines = ranks.exchange(machine)

    def least(name: str) -> int | None:
        return min((v for m in machines if (v := getattr(m, name)) is not None), default=None)

    return replace(
        min(machines, key=lambda m: m.cores),
        memory_free_bytes=least("memory_free_bytes"),
        shm_free_bytes=least("shm_free_bytes"),
        descriptors_free=least("descriptors_free"),
    )


def same_levers(ranks: Ranks, space: Space) -> None:
    facts = ranks.exchange((space.offered, space.locked, space.claimed_bytes, space.cache_sharers))
    offered, locked, claimed, sharers = zip(*facts, strict=True)
    space.offered = frozenset.intersection(*offered)
    space.locked = frozenset.intersection(*locked)
    space.claimed_bytes = max(claimed)
    space.cache_sharers = min(sharers)


def worst(ranks: Ranks, value: T | None, badness: Callable[[T], Any]) -> T | None:
    """None if any rank has none."""
    every = [each for each in ranks.exchange(value) if each is not None]
    return max(every, key=badness) if len(every) == ranks.size else None


def joint_verdict(ranks: Ranks, verdict: Verdict) -> Verdict:
    """A hazard on any rank holds for all. How to read stays each rank's own matter."""
    verdicts = ranks.exchange(verdict)
    return replace(
        max(verdicts, key=lambda v: v.costs.sample_seconds or 0.0),
        hazards=[hazard for v in verdicts for hazard in v.hazards],
        notes=[note for v in verdicts for note in v.notes],
        stop=next((v.stop for v in verdicts if v.stop), None),
        refusal=next((v.refusal for v in verdicts if v.refusal), None),
        savings=_joint_savings([v.savings for v in verdicts]),
        forkable=verdict.forkable,
        memo=verdict.memo,
        same_seed=next((v.same_seed for v in verdicts if v.same_seed), None),
        unreadable=verdict.unreadable,
    )


def _joint_savings(every: list[Savings | None]) -> Savings | None:
    """A lever must fit on every rank. Ranks share a cache only if their samples are the same."""
    known = [savings for savings in every if savings is not None]
    if len(known) < len(every):
        return None
    kept = min(known, key=lambda savings: savings.hit is not None)
    if any(savings.lessons != kept.lessons for savings in known):
        why = "the ranks' datasets have different transforms"
        return Savings(why_not_kept=why, why_not_finished=why)
    finished = min(known, key=lambda savings: savings.tail is not None)
    is_same = all(savings.fingerprint == kept.fingerprint for savings in known)
    kept = replace(kept, tail=finished.tail, why_not_finished=finished.why_not_finished)
    return kept if is_same else replace(kept, fingerprint="")


def slowest_trial(ranks: Ranks, trial: Trial) -> Trial:
    trials = ranks.exchange(trial)
    slowest = max(trials, key=lambda t: (bool(t.error), t.job_seconds or t.steady_seconds or 0.0))
    return replace(slowest, seconds=max(t.seconds for t in trials))
