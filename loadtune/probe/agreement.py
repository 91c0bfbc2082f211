"""Makes every rank see the same facts, so that all take the same decisions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from loadtune.records.record import Machine, Trial
from loadtune.screen.evidence import Verdict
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


def worst(ranks: Ranks, value: T | None, badness: Callable[[T], Any]) -> T | None:
    """None if any rank has none."""
    every = [each for each in ranks.exchange(value) if each is not None]
    return max(every, key=badness) if len(every) == ranks.size else None


def joint_verdict(ranks: Ranks, verdict: Verdict) -> Verdict:
    """A hazard on any rank holds for all. How to read stays each rank's own matter."""
    verdicts = ranks.exchange(verdict)
    return replace(
        max(verdicts, key=lambda v: v.sample_seconds or 0.0),
        hazards=[hazard for v in verdicts for hazard in v.hazards],
        notes=[note for v in verdicts for note in v.notes],
        stop=next((v.stop for v in verdicts if v.stop), None),
        refusal=next((v.refusal for v in verdicts if v.refusal), None),
        forkable=verdict.forkable,
        traceless=verdict.traceless,
        unreadable=verdict.unreadable,
    )


def slowest_trial(ranks: Ranks, trial: Trial) -> Trial:
    trials = ranks.exchange(trial)
    slowest = max(trials, key=lambda t: (bool(t.error), t.job_seconds or t.steady_seconds or 0.0))
    return replace(slowest, seconds=max(t.seconds for t in trials))
