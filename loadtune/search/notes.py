"""The findings that follow from a search, beside its main diagnosis."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from loadtune.records.config import Config, label
from loadtune.records.findings import LIMITS, Finding, finding
from loadtune.records.record import Pick, Skip, Trial
from loadtune.records.units import count, percent, seconds
from loadtune.search.advisor import Advisor, lightest_near_best
from loadtune.search.cost_model import CostModel
from loadtune.search.diagnosis import diagnose
from loadtune.search.space import Space
from loadtune.search.statistics import NOISY, TIE, variation

_WORTH_A_MENTION = 1.08
_CROWDED = 2.5
_BUSY_NEIGHBOURS = 0.25
_LONGEST_JOB_EPOCHS = 10_000


def hazard_findings(space: Space) -> list[Finding]:
    """A hazard that the user's own settings fall under is an error in their training."""
    own = [h.finding for h in space.hazards if h.harmful and h.covers(space.baseline)]
    if not own and (limit := space.over_limit(space.baseline, 1.0)):
        own = [limit]
    return [replace(cause, severity="error") for cause in own] + [h.finding for h in space.hazards]


def explain(advisor: Advisor, config: Config) -> tuple[list[Finding], list[Skip]]:
    """The diagnosis, and the faster settings that were ruled out."""
    space, model = advisor.space, advisor.model
    possible = any(candidate.num_workers for candidate in space.allowed())
    findings = [diagnose(model, config, workers_possible=possible)]
    blocked: dict[str, list[Config]] = {}
    for candidate in space.candidates():
        promising = model.predict(candidate) < model.predict(config) / (1 + TIE)
        if promising and (cause := space.objection(candidate)):
            blocked.setdefault(cause.code, []).append(candidate)
    configs = [lightest_near_best(group, model.predict, TIE) for group in blocked.values()]
    skips = []
    for skipped in dict.fromkeys([space.baseline, *configs]):
        if cause := space.objection(skipped):
            skips.append(Skip(config=skipped, reason=cause.message))
            findings.append(cause)
    beside = [t.step_seconds or 0.0 for t in model.trials.get(config, ()) if config.num_workers]
    alone = model.costs.step or 0.0
    if beside and (model.costs.step_cpu or 0.0) > 1.2 * alone and min(beside) > _CROWDED * alone:
        message = (
            f"The step takes {seconds(alone)} alone and {seconds(min(beside))} beside the workers, "
            "because its threads have to queue for cores."
        )
        findings.append(finding("step-crowded", message, alone=alone, beside=min(beside)))
    share, slow = model.tail
    if share and share * slow > 0.2 * (model.costs.batch_cpu + model.costs.batch_wait):
        message = f"{percent(share)} of batches are far slower than the rest, at {seconds(slow)}."
        findings.append(finding("slow-samples", message, share=share, seconds=slow))
    return findings, skips


def noise_finding(trials: Sequence[Trial]) -> Finding | None:
    runs: dict[Config, list[float]] = {}
    for trial in trials:
        if trial.job_seconds:
            runs.setdefault(trial.config, []).append(trial.job_seconds)
    spread = max(map(variation, runs.values()), default=0.0)
    loads = sorted(trial.others_load for trial in trials if trial.others_load is not None)
    others = loads[len(loads) // 2] if loads else 0.0
    seen = []
    if spread > NOISY:
        seen.append(f"Runs of the same settings differed by {percent(spread)}.")
    if others > _BUSY_NEIGHBOURS:
        seen.append(f"Other programs were using {percent(others)} of the CPU.")
    return finding("noisy", " ".join(seen), spread=spread) if seen else None


def best_with_lever(advisor: Advisor, config: Config, lever: str) -> Config | None:
    """The settings to use if `lever` were allowed, where it is predicted to be worth it."""
    space, model = advisor.space, advisor.model
    waits = model.costs.batch_wait > model.costs.batch_cpu
    if lever == "threads" and not waits and space.machine.start_method == "fork":
        # Whether CPU work gains from threads depends on the GIL, which only a trial can tell.
        return None
    wider = replace(space, levers=replace(space.levers, **{lever: True}))
    field = "persistent_workers" if lever == "persistent" else lever
    using = [c for c in wider.allowed() if getattr(c, field) and c.compile == config.compile]
    if getattr(space.levers, lever) or not using:
        return None
    best = lightest_near_best(using, model.predict, TIE)
    return best if model.predict(config) > _WORTH_A_MENTION * model.predict(best) else None


def lever_finding(
    model: CostModel, config: Config, better: Config, trial: Trial | None
) -> Finding | None:
    measured = trial.job_seconds if trial else None
    gain = model.predict(config) / (measured or model.predict(better))
    if gain < _WORTH_A_MENTION or (trial and trial.error):
        return None
    how = "measured" if measured else "is predicted to be up to"
    code = "threads-would-help" if better.threads else "persistent-would-help"
    return finding(code, f"Using {label(better)} {how} {gain:.2f} times faster still.", gain=gain)


def job_length_finding(advisor: Advisor, config: Config) -> Finding | None:
    model, work = advisor.model, advisor.space.work
    if work.epochs or work.steps:
        return None
    message = "One epoch was scored."
    if work.epoch_batches is None:
        message = f"The epoch's length is unknown, so {work.batches:,} batches were scored."

    def first_and_later(settings: Config) -> tuple[float, float]:
        first, later = model.epochs(settings)
        extra = model.compilation.seconds if settings.compile and model.compilation else 0.0
        return first + extra, later

    wider = replace(advisor.space, levers=replace(advisor.space.levers, persistent=True))
    first, later = first_and_later(config)
    turns = []
    for other in wider.allowed():
        permitted = not other.persistent_workers or "persistent_workers" in work.allow
        if permitted and (other.persistent_workers or other.compile):
            other_first, other_later = first_and_later(other)
            if other_later * (1 + TIE) < later:
                behind = other_first * (1 + TIE) - first
                turns.append(
                    (1 + math.ceil(max(behind, 1e-9) / (later - other_later * (1 + TIE))), other)
                )
    epochs, other = min(turns, key=lambda turn: turn[0], default=(math.inf, config))
    if epochs > _LONGEST_JOB_EPOCHS:
        return finding("job-length", f"{message} More epochs would not change these settings.")
    message += f" From {count(epochs, 'epoch')} on, {label(other)} is predicted to win."
    return finding("job-length", message, epochs=epochs)


def budget_finding(advisor: Advisor, best: Pick, budget: float) -> Finding:
    """For a search that the budget cut short."""
    model, baseline = advisor.model, advisor.space.baseline
    hoped = min(advisor.space.allowed(), key=model.predict, default=baseline)
    needed = max(2 * budget, 8 * (model.trial_seconds(hoped) + model.trial_seconds(baseline)))
    message = (
        f"The budget of {budget:g} s ran out before the search was done. It needs a budget of "
        f"about {needed:.0f} s."
    )
    return finding(
        "too-slow" if best.config == baseline else "budget-spent", message, budget=needed
    )


def in_order(findings: Iterable[Finding | None]) -> tuple[Finding, ...]:
    """One finding for each code: errors, then the diagnosis, then warnings, then the rest."""

    def rank(item: Finding) -> int:
        return 1 if item.code in LIMITS else {"error": 0, "warning": 2, "info": 3}[item.severity]

    chosen: dict[str, Finding] = {}
    for item in sorted(filter(None, findings), key=rank):
        chosen.setdefault(item.code, item)
    return tuple(chosen.values())
