"""Predicts what the levers that lack an `allow` would gain, and words that as hints."""

from collections.abc import Iterable
from dataclasses import replace

from loadtune.records.config import FIELD_TRAITS, UNCHANGING, Config, Part, label, settings_for
from loadtune.records.finding_table import KINDS
from loadtune.records.findings import Finding, finding
from loadtune.records.projection import job_seconds
from loadtune.records.units import count, percent
from loadtune.search.advisor import Advisor, near_best
from loadtune.search.explain.diagnosis import WORTH_A_MENTION, BlockedGain
from loadtune.search.lever import SearchLever
from loadtune.search.model.statistics import TIE

# Rule of thumb, for a job whose length was not given.
USUAL_EPOCHS = 10
# Rule of thumb, for the real job that a short one may be a rehearsal of.
MANY_EPOCHS = 50
_AFTER_READING: tuple[Part, ...] = ("pinning", "device", "step")


def locked_gains(advisor: Advisor, config: Config) -> dict[SearchLever, BlockedGain]:
    """The locked levers that are predicted to beat `config`, each with its best settings."""
    gains = {lever: _gain_if_allowed(advisor, config, lever) for lever in _locked(advisor)}
    return {lever: gain for lever, gain in gains.items() if gain is not None}


def cache_gains(advisor: Advisor, config: Config) -> dict[SearchLever, BlockedGain]:
    """`locked_gains` for a live loader, which needs an `allow` only for the sample cache.

    It mostly keeps its workers between epochs anyway, so that gain is not credited to the cache.
    """
    space = advisor.space
    offered = space.offered | {"persistent_workers"}
    keeping = replace(space, offered=offered, locked=space.locked & {UNCHANGING})
    return locked_gains(Advisor(keeping, advisor.model), config)


def hint(lever: SearchLever, blocked: BlockedGain, span: str = "") -> Finding:
    """The finding that suggests allowing `lever`. `span` names the job, if it is not the user's."""
    message = (
        f"Using {label(blocked.config)} is predicted to be up to {blocked.gain:.2f} times as fast "
        f"again{span}."
    )
    return finding(lever.hint, message, gain=blocked.gain)


def too_few_epochs_finding(blocked: BlockedGain, epochs: int) -> Finding:
    """Says that the sample cache would gain over `MANY_EPOCHS`, though not over `epochs`."""
    message = (
        f"Over {count(epochs, 'epoch')}, the sample cache would gain little. Over {MANY_EPOCHS}, "
        f"the job is predicted to be up to {blocked.gain:.2f} times as fast with it."
    )
    return finding("cache-needs-epochs", message, gain=blocked.gain, epochs=MANY_EPOCHS)


def no_gain_finding(epochs: int) -> Finding:
    """Says that the sample cache would gain nothing worth a mention over `epochs`."""
    message = (
        f"The sample cache is predicted to gain less than {percent(WORTH_A_MENTION - 1)} over "
        f"{epochs} epochs."
    )
    return finding("cache-would-not-help", message, epochs=epochs)


def hints_for_longer_job(advisor: Advisor, config: Config) -> list[Finding]:
    """Hints at the levers that pay only in later epochs, where the job's length was not given."""
    space = advisor.space
    if space.work.epochs or space.work.steps or space.facts.savings is None:
        return []
    hints = []
    for lever in _locked(advisor):
        if not lever.needs_epochs:
            continue
        if blocked := _gain_if_allowed(advisor, config, lever, USUAL_EPOCHS):
            hints.append(hint(lever, blocked, f" over {USUAL_EPOCHS} epochs"))
    return hints


def _locked(advisor: Advisor) -> list[SearchLever]:
    return [lever for lever in advisor.space.levers if lever.field in advisor.space.locked]


def _gain_if_allowed(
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
    opened = space.allowing(lever.field).allowed()
    with_lever = _comparable((c for c in opened if getattr(c, lever.field)), config, lever)
    without_lever = _comparable(space.allowed(), config, lever)
    if not with_lever or not without_lever:
        return None

    def job(settings: Config) -> float:
        return job_seconds(model.parts(settings), space.work, space.machine.cores)

    best = near_best(with_lever, job, TIE)[0]
    # Against the best count without the lever, so that none of a count's gain is credited to it.
    gain = min(map(job, without_lever)) / job(best)
    return BlockedGain(best, gain, KINDS[lever.hint].advice) if gain > WORTH_A_MENTION else None


def _comparable(configs: Iterable[Config], chosen: Config, lever: SearchLever) -> list[Config]:
    """Those that treat a batch as `chosen` does once it is read, but for `lever`'s own part."""
    traits = FIELD_TRAITS[lever.field]
    if traits.needs:
        # A lever that delivers to a device changes all that follows reading.
        return list(configs)
    parts = [part for part in _AFTER_READING if part != traits.acts_on]
    wanted = settings_for(chosen, *parts)
    return [config for config in configs if settings_for(config, *parts) == wanted]
