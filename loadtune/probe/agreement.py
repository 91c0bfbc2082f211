"""Makes every rank see the same facts, so that all take the same decisions."""

from dataclasses import replace

from loadtune.records.record import Compilation, Costs, Machine, Trial, Work
from loadtune.screen.evidence import Verdict
from loadtune.system.team import Team


def tightest_machine(team: Team, machine: Machine) -> Machine:
    machines = team.gather(machine)

    def least(name: str) -> int | None:
        return min((v for m in machines if (v := getattr(m, name)) is not None), default=None)

    return replace(
        min(machines, key=lambda m: m.cores),
        memory_free_bytes=least("memory_free_bytes"),
        shm_free_bytes=least("shm_free_bytes"),
        descriptors_free=least("descriptors_free"),
    )


def largest_work(team: Team, work: Work) -> Work:
    return max(team.gather(work), key=lambda w: (w.batches, w.batch_bytes or 0))


def joint_verdict(team: Team, verdict: Verdict) -> Verdict:
    """A hazard on any rank holds for all. How to read stays each rank's own matter."""
    verdicts = team.gather(verdict)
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


def slowest_costs(team: Team, costs: Costs | None) -> Costs | None:
    every = [c for c in team.gather(costs) if c is not None]
    if len(every) < team.size:
        return None
    return max(every, key=lambda c: c.batch_cpu + c.batch_wait + (c.step or 0.0))


def slowest_trial(team: Team, trial: Trial) -> Trial:
    trials = team.gather(trial)
    slowest = max(trials, key=lambda t: (bool(t.error), t.job_seconds or t.steady_seconds or 0.0))
    return replace(slowest, seconds=max(t.seconds for t in trials))


def slowest_compilation(team: Team, compilation: Compilation | None) -> Compilation | None:
    every = [c for c in team.gather(compilation) if c is not None]
    if len(every) < team.size:
        return None
    return max(every, key=lambda c: (c.agrees is False, c.compiled_step))
