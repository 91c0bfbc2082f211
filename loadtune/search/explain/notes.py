"""The findings that follow from a search: the diagnosis, and the notes beside it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from loadtune.records.config import UNCHANGING, Config, label
from loadtune.records.finding_table import KINDS
from loadtune.records.findings import Finding, advice_and_code, finding
from loadtune.records.projection import epoch_seconds
from loadtune.records.record import Costs, Pick, Skip, Trial
from loadtune.records.units import count, percent, seconds
from loadtune.search.advisor import Advisor, near_best
from loadtune.search.explain.diagnosis import WORTH_A_MENTION, BlockedGain, diagnose
from loadtune.search.explain.disk_cache import disk_cache_hint, disk_cache_note
from loadtune.search.explain.locked_levers import hint, hints_for_longer_job, locked_gains
from loadtune.search.explain.uncached import why_not_cached
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import NOISY, TIE, variation
from loadtune.search.offline import OfflineSearch
from loadtune.search.space import Space

# Rules of thumb, each for where a user would begin to care.
_CROWDED_SLOWDOWN = 2.5
_NEARLY_ALL_HITS = 0.95
_BUSY_NEIGHBOURS_LOAD = 0.25
_SLOW_BATCHES_SHARE = 0.2
_LONGEST_JOB_EPOCHS = 10_000


def hazard_findings(space: Space) -> list[Finding]:
    """The hazards' findings. Those that the user's own settings fall under are errors."""
    faults = [h.finding for h in space.hazards if h.harmful and h.covers(space.baseline)]
    if not faults:
        over_limit = space.over_limit(space.baseline, 1.0)
        faults = [] if over_limit is None else [over_limit]
    errors = [replace(item, severity="error") for item in faults]
    return [*errors, *(hazard.finding for hazard in space.hazards), *space.ignored.values()]


def explain_search(
    tuning: OfflineSearch, best: Pick, budget: float
) -> tuple[list[Finding], list[Skip]]:
    """All the findings about a finished search's pick, and the settings that were ruled out."""
    advisor = tuning.advisor
    config = best.config
    locked = locked_gains(advisor, config)
    sure = [gain for lever, gain in locked.items() if lever.is_predictable(advisor.model)]
    findings, skips = explain(advisor, config, sure)
    hits = advisor.model.parts(config).hits if config.sample_cache else 0.0
    notes = [
        *tuning.objections,
        *(hint(lever, gain) for lever, gain in locked.items()),
        *hints_for_longer_job(advisor, config),
        cache_finding(advisor.space, hits),
        disk_cache_hint(advisor, config, advisor.model.gains),
        disk_cache_note(advisor, config),
        noise_finding(tuning.trials),
        _job_length_finding(advisor, config),
        _gpu_memory_finding(tuning.trials),
    ]
    if tuning.unaffordable is not None:
        notes.append(_budget_finding(advisor, tuning.unaffordable, best, budget))
    return [*findings, *filter(None, notes)], skips


def hints(advisor: Advisor, config: Config) -> list[Finding]:
    """A finding for each lever that would pay if it were allowed."""
    return [hint(lever, gain) for lever, gain in locked_gains(advisor, config).items()]


def explain(
    advisor: Advisor, config: Config, locked: Sequence[BlockedGain] = ()
) -> tuple[list[Finding], list[Skip]]:
    """The diagnosis with the notes that need only the model, and the settings that were ruled out.

    The diagnosis may advise one of the gains in `locked`, which lack only an `allow`.
    """
    space = advisor.space
    model = advisor.model
    faster = _faster_but_ruled_out(advisor, config)
    blocked = list(locked)
    objections = []
    skips = []
    for skipped in dict.fromkeys([space.baseline, *faster]):
        objection = space.objection(skipped)
        if objection is None:
            continue
        objections.append(objection)
        skips.append(Skip(config=skipped, reason=objection.message))
        gain = model.predict(config) / model.predict(skipped)
        if gain > WORTH_A_MENTION and skipped in faster:
            blocked.append(BlockedGain(skipped, gain, _referral(objection)))
    notes = [crowded_finding(model, config), _slow_samples_finding(model)]
    return [diagnose(advisor, config, blocked), *objections, *filter(None, notes)], skips


def _faster_but_ruled_out(advisor: Advisor, config: Config) -> list[Config]:
    """For each code that rules out settings faster than `config`, the best of those."""
    predict = advisor.model.predict
    by_code: dict[str, list[Config]] = {}
    for candidate, objection in advisor.space.candidates().items():
        if objection is not None and predict(candidate) < predict(config) / (1 + TIE):
            by_code.setdefault(objection.code, []).append(candidate)
    return [near_best(group, predict, TIE)[0] for group in by_code.values()]


def _referral(objection: Finding) -> str:
    """The advice of `objection`, for the diagnosis to repeat."""
    advice, code = advice_and_code(objection)
    if code:
        # Code to paste is printed once, with its own finding.
        advice = KINDS[objection.code].advice
    return f"See [{objection.code}]. {advice}"


def _slow_samples_finding(model: CostModel) -> Finding | None:
    share = model.spread.slow_share
    slow = model.spread.slow_seconds
    mean = model.costs.batch_cpu + model.costs.batch_wait
    if share * slow <= _SLOW_BATCHES_SHARE * mean:
        return None
    message = f"{percent(share)} of batches are far slower than the rest, at {seconds(slow)}."
    return finding("slow-samples", message, share=share, seconds=slow)


def crowded_finding(model: CostModel, config: Config) -> Finding | None:
    """The note for a threaded step that was far slower beside the workers than alone."""
    trials = model.trials.get(config)
    if not (trials and config.num_workers and model.step_is_threaded):
        return None
    alone = model.parts(config).loop
    beside = min(trial.step_seconds or 0.0 for trial in trials)
    if beside <= _CROWDED_SLOWDOWN * alone:
        return None
    message = (
        f"The step takes {seconds(alone)} alone and {seconds(beside)} beside the workers: "
        "after each operation, its threads wait for one that is queueing for a core."
    )
    return finding("step-crowded", message, alone=alone, beside=beside)


def pinning_finding(costs: Costs) -> Finding | None:
    """The note that pinning would pay, for a live loader that leaves it to the user."""
    saved = (costs.copy or 0.0) - costs.pinned_copy
    if not costs.step or saved < (WORTH_A_MENTION - 1) * costs.step:
        return None
    message = f"Pinning is predicted to save {seconds(saved)} of each step's {seconds(costs.step)}."
    return finding("pinning-would-help", message, seconds=saved)


def noise_finding(trials: Sequence[Trial]) -> Finding | None:
    """The note that runs of the same settings disagreed, or that other programs were busy."""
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
    if others > _BUSY_NEIGHBOURS_LOAD:
        seen.append(f"Other programs were using {percent(others)} of the CPU.")
    return finding("noisy", " ".join(seen), spread=spread) if seen else None


def cache_finding(space: Space, hits: float | None) -> Finding | None:
    """The note that a cache which the user allowed is unused, or holds only some samples.

    `hits` is its share of a later epoch: 0 if it is not used, and None while that is undecided.
    """
    if UNCHANGING not in space.offered and UNCHANGING not in space.work.allow:
        return None
    if not hits:
        return why_not_cached(space, is_decided=hits is not None)
    if hits > _NEARLY_ALL_HITS:
        return None
    message = f"The cache is predicted to hold {percent(hits)} of a later epoch's samples."
    return finding("cache-partial", message, share=hits)


def _gpu_memory_finding(trials: Sequence[Trial]) -> Finding | None:
    lost = dict.fromkeys(label(trial.config) for trial in trials if trial.cause == "gpu-memory")
    if not lost:
        return None
    return finding("gpu-memory", f"The GPU ran out of memory with {'; '.join(lost)}.")


def _job_length_finding(advisor: Advisor, config: Config) -> Finding | None:
    work = advisor.space.work
    if work.epochs or work.steps:
        return None
    message = "One epoch was scored."
    if work.epoch_batches is None:
        message = f"The epoch's length is unknown, so {work.batches:,} batches were scored."
    epochs, rival = _first_to_overtake(advisor, config)
    if epochs > _LONGEST_JOB_EPOCHS:
        return finding("job-length", f"{message} More epochs would not change these settings.")
    message += f" From {count(epochs, 'epoch')} on, {label(rival)} is predicted to win."
    return finding("job-length", message, epochs=epochs)


def _first_to_overtake(advisor: Advisor, config: Config) -> tuple[float, Config]:
    """The fewest epochs over which other settings beat `config`, which may be inf, and those."""
    model = advisor.model
    work = advisor.space.work

    def first_and_later(settings: Config) -> tuple[float, float]:
        parts = model.parts(settings)
        first, later = epoch_seconds(parts, work, model.machine.cores)
        return first + parts.setup, later

    first, later = first_and_later(config)
    overtakings: list[tuple[float, Config]] = []
    for rival in replace(advisor.space, work=replace(work, epochs=2)).allowed():
        rival_first, rival_later = (epoch * (1 + TIE) for epoch in first_and_later(rival))
        if rival_later < min(later, rival_first):
            epochs_behind = max(rival_first - first, 1e-9) / (later - rival_later)
            overtakings.append((1 + math.ceil(epochs_behind), rival))
    return min(overtakings, key=lambda each: each[0], default=(math.inf, config))


def _budget_finding(advisor: Advisor, wanted: Config, best: Pick, budget: float) -> Finding:
    """The finding for a search that had no time left to try `wanted`."""
    model = advisor.model
    baseline = advisor.space.baseline
    trial = model.trial_seconds(wanted)
    needed = math.ceil(budget + 2 * trial + model.trial_seconds(baseline))
    message = (
        f"A trial of {label(wanted)} takes about {seconds(trial)}, which the budget of "
        f"{budget:g} s had no room for. About {needed} s would do."
    )
    if best.config == baseline and not model.trials:
        return finding("too-slow", message, cause="budget", budget=needed)
    return finding("budget-spent", message, budget=needed)
