"""The findings that follow from a search, beside its main diagnosis."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from loadtune.records.config import ABOUT, UNCHANGING, Config, Part, label, settings_for
from loadtune.records.finding_table import KINDS, Tag
from loadtune.records.findings import Finding, advice_and_code, finding, has_tag
from loadtune.records.projection import epoch_seconds, job_seconds
from loadtune.records.record import Costs, Pick, Skip, Trial
from loadtune.records.units import count, percent, seconds
from loadtune.search.advisor import Advisor, near_best
from loadtune.search.explain.diagnosis import BlockedGain, diagnose
from loadtune.search.explain.uncached import why_not_cached
from loadtune.search.lever import SearchLever
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import NOISY, TIE, variation
from loadtune.search.offline import Tuning
from loadtune.search.space import Space

# Each is where a user would begin to care, and is well clear of a trial's noise.
_WORTH_A_MENTION = 1.08
_CROWDED = 2.5
_NEARLY_ALL = 0.95
_USUAL_EPOCHS = 10
_BUSY_NEIGHBOURS = 0.25
_LONGEST_JOB_EPOCHS = 10_000
_AFTER_READING: tuple[Part, ...] = ("pinning", "device", "step")


def hazard_findings(space: Space) -> list[Finding]:
    """A hazard that the user's own settings fall under is an error in their training."""
    own = [h.finding for h in space.hazards if h.harmful and h.covers(space.baseline)]
    if not own and (limit := space.over_limit(space.baseline, 1.0)):
        own = [limit]
    others = [*(hazard.finding for hazard in space.hazards), *space.ignored.values()]
    return [*(replace(cause, severity="error") for cause in own), *others]


def explain_search(tuning: Tuning, best: Pick, budget: float) -> tuple[list[Finding], list[Skip]]:
    """Everything that a finished search has to say about its pick."""
    advisor = tuning.advisor
    config = best.config
    unasked = _unasked(advisor, config)
    sure = [opening for lever, opening in unasked.items() if lever.is_predictable(advisor.model)]
    findings, skips = explain(advisor, config, sure)
    more = [
        *tuning.objections,
        *(_lever_finding(lever, opening) for lever, opening in unasked.items()),
        *_over_more_epochs(advisor, config),
        cache_finding(
            advisor.space, advisor.model.parts(config).hits if config.sample_cache else 0
        ),
        noise_finding(tuning.trials),
        job_length_finding(advisor, config),
        _memory_finding(tuning.trials),
    ]
    if tuning.unaffordable is not None:
        more.append(budget_finding(advisor, tuning.unaffordable, best, budget))
    return [*findings, *filter(None, more)], skips


def hints(advisor: Advisor, config: Config) -> list[Finding]:
    """The levers that would pay if they were allowed."""
    return [_lever_finding(lever, opening) for lever, opening in _unasked(advisor, config).items()]


def _unasked(advisor: Advisor, config: Config) -> dict[SearchLever, BlockedGain]:
    locked = (lever for lever in advisor.space.levers if lever.field in advisor.space.locked)
    return {lever: found for lever in locked if (found := _opening(advisor, config, lever))}


def explain(
    advisor: Advisor, config: Config, unasked: Sequence[BlockedGain] = ()
) -> tuple[list[Finding], list[Skip]]:
    """The diagnosis, and the faster settings that were ruled out."""
    space = advisor.space
    model = advisor.model
    findings = list[Finding]()
    openings = list(unasked)
    blocked: dict[str, list[Config]] = {}
    for candidate, cause in space.candidates().items():
        if cause and model.predict(candidate) < model.predict(config) / (1 + TIE):
            blocked.setdefault(cause.code, []).append(candidate)
    configs = [near_best(group, model.predict, TIE)[0] for group in blocked.values()]
    skips = []
    for skipped in dict.fromkeys([space.baseline, *configs]):
        if cause := space.objection(skipped):
            skips.append(Skip(config=skipped, reason=cause.message))
            findings.append(cause)
            gain = model.predict(config) / model.predict(skipped)
            if gain > _WORTH_A_MENTION and skipped in configs:
                # Code to paste is printed once, with its own finding.
                advice, code = advice_and_code(cause)
                if code:
                    advice = KINDS[cause.code].advice
                openings.append(BlockedGain(skipped, gain, f"See [{cause.code}]. {advice}"))
    findings.insert(0, diagnose(advisor, config, openings))
    findings += filter(None, [crowded_finding(model, config)])
    share, slow = model.tail
    if share and share * slow > 0.2 * (model.costs.batch_cpu + model.costs.batch_wait):
        message = f"{percent(share)} of batches are far slower than the rest, at {seconds(slow)}."
        findings.append(finding("slow-samples", message, share=share, seconds=slow))
    return findings, skips


def crowded_finding(model: CostModel, config: Config) -> Finding | None:
    beside = [t.step_seconds or 0.0 for t in model.trials.get(config, ()) if config.num_workers]
    alone = model.parts(config).loop
    if not (beside and model.step_is_threaded and min(beside) > _CROWDED * alone):
        return None
    message = (
        f"The step takes {seconds(alone)} alone and {seconds(min(beside))} beside the workers: "
        "after each operation, its threads wait for one that is queueing for a core."
    )
    return finding("step-crowded", message, alone=alone, beside=min(beside))


def pinning_finding(costs: Costs) -> Finding | None:
    """For a live loader that leaves pinning to the user."""
    saved = (costs.copy or 0.0) - costs.pinned_copy
    if not costs.step or saved < (_WORTH_A_MENTION - 1) * costs.step:
        return None
    message = f"Pinning is predicted to save {seconds(saved)} of each step's {seconds(costs.step)}."
    return finding("pinning-would-help", message, seconds=saved)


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


def _opening(
    advisor: Advisor, config: Config, lever: SearchLever, epochs: int | None = None
) -> BlockedGain | None:
    """The settings to use if `lever` were allowed, where it is predicted to be worth it."""
    space = advisor.space
    model = advisor.model
    # Where workers take seconds to start, even an unsure gain is worth a note.
    if not lever.is_predictable(model) and space.machine.start_method == "fork":
        return None
    if epochs is not None:
        space = replace(space, work=replace(space.work, epochs=epochs))
    about = ABOUT[lever.field]
    fixed = [part for part in _AFTER_READING if part != about.acts_on and not about.needs]
    rest = settings_for(config, *fixed).items()
    using = [c for c in space.allowing(lever.field).allowed() if vars(c)[lever.field]]
    using, without = ([c for c in cs if rest <= vars(c).items()] for cs in (using, space.allowed()))
    if not using or not without:
        return None

    def job(settings: Config) -> float:
        return job_seconds(model.parts(settings), space.work, space.machine.cores)

    best = near_best(using, job, TIE)[0]
    # Against the best count without the lever, so that none of a count's gain is credited to it.
    gain = min(map(job, without)) / job(best)
    return BlockedGain(best, gain, KINDS[lever.hint].advice) if gain > _WORTH_A_MENTION else None


def _lever_finding(lever: SearchLever, opening: BlockedGain, over: str = "") -> Finding:
    config, gain, _ = opening
    message = (
        f"Using {label(config)} is predicted to be up to {gain:.2f} times as fast again{over}."
    )
    return finding(lever.hint, message, gain=gain)


def _over_more_epochs(advisor: Advisor, config: Config) -> list[Finding]:
    """Where one epoch was scored only because the job's length was not given."""
    space = advisor.space
    if space.work.epochs or space.work.steps or space.savings is None:
        return []
    levers = (lever for lever in space.levers if lever.needs_epochs and lever.field in space.locked)
    found = ((lever, _opening(advisor, config, lever, _USUAL_EPOCHS)) for lever in levers)
    over = f" over {_USUAL_EPOCHS} epochs"
    return [_lever_finding(lever, opening, over) for lever, opening in found if opening]


def cache_finding(space: Space, hits: float | None) -> Finding | None:
    """For a user who allowed the cache. `hits` is its share of later epochs: 0 if it is not used,
    and None while that is still open."""
    if UNCHANGING not in space.offered and UNCHANGING not in space.work.allow:
        return None
    if not hits:
        return why_not_cached(space, is_decided=hits is not None)
    if hits > _NEARLY_ALL:
        return None
    message = f"The cache is predicted to hold {percent(hits)} of a later epoch's samples."
    return finding("cache-partial", message, share=hits)


def _memory_finding(trials: Sequence[Trial]) -> Finding | None:
    lost = list(dict.fromkeys(label(t.config) for t in trials if t.cause == "gpu-memory"))
    message = f"The GPU ran out of memory with {'; '.join(lost)}."
    return finding("gpu-memory", message) if lost else None


def job_length_finding(advisor: Advisor, config: Config) -> Finding | None:
    model = advisor.model
    work = advisor.space.work
    if work.epochs or work.steps:
        return None
    message = "One epoch was scored."
    if work.epoch_batches is None:
        message = f"The epoch's length is unknown, so {work.batches:,} batches were scored."

    def first_and_later(settings: Config) -> tuple[float, float]:
        parts = model.parts(settings)
        first, later = epoch_seconds(parts, work, model.machine.cores)
        return first + parts.setup, later

    first, later = first_and_later(config)
    turns = []
    for other in replace(advisor.space, work=replace(work, epochs=2)).allowed():
        other_first, other_later = (part * (1 + TIE) for part in first_and_later(other))
        if other_later < min(later, other_first):
            epochs_behind = max(other_first - first, 1e-9) / (later - other_later)
            turns.append((1 + math.ceil(epochs_behind), other))
    epochs, other = min(turns, key=lambda turn: turn[0], default=(math.inf, config))
    if epochs > _LONGEST_JOB_EPOCHS:
        return finding("job-length", f"{message} More epochs would not change these settings.")
    message += f" From {count(epochs, 'epoch')} on, {label(other)} is predicted to win."
    return finding("job-length", message, epochs=epochs)


def budget_finding(advisor: Advisor, wanted: Config, best: Pick, budget: float) -> Finding:
    """For a search that had no time left to try `wanted`."""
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


def in_order(findings: Iterable[Finding | None], ignore: Sequence[str] = ()) -> tuple[Finding, ...]:
    """One finding for each code: errors, then the diagnosis, then warnings, then the rest."""

    def rank(item: Finding) -> int:
        return (
            1 if has_tag(item, Tag.LIMIT) else {"error": 0, "warning": 2, "info": 3}[item.severity]
        )

    chosen: dict[str, Finding] = {}
    weighed = (replace(f, severity="info") if f.code in ignore else f for f in findings if f)
    for item in sorted(weighed, key=rank):
        chosen.setdefault(item.code, item)
    return tuple(chosen.values())
