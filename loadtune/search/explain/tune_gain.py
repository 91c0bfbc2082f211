"""Predicts what `--tune` would gain for a loader that has only been watched."""

from loadtune.records.config import Config, label, settings_for
from loadtune.records.findings import Finding, finding, with_cause
from loadtune.search import passive
from loadtune.search.advisor import Advisor, near_best
from loadtune.search.choice import lead_needed
from loadtune.search.explain.disk_cache import disk_cache_hint, disk_cache_note
from loadtune.search.explain.locked_levers import cache_gains, hint
from loadtune.search.model.statistics import TIE

# Rule of thumb: `--tune` times the user's settings, and checks the dataset, before it gains.
_UNTUNED_SECONDS = 1.5


def tune_findings(advisor: Advisor, span: str) -> list[Finding | None]:
    """What `--tune` would gain, and what the caches that need a flag would add to that.

    The advisor's space has all of a live loader's levers. `span` names the job, if it is not the
    one that ran.
    """
    space = advisor.space
    model = advisor.model
    rivals = [config for config in space.allowed() if _would_try(advisor, config)]
    config = near_best([space.baseline, *rivals], model.predict, TIE)[0]
    took = model.predict(space.baseline)
    untuned = min(1.0, _UNTUNED_SECONDS / took)
    gain = 1 / (untuned + (1 - untuned) * model.predict(config) / took)
    adds_workers = config.num_workers > space.baseline.num_workers
    epochs = space.work.epoch_count
    findings: list[Finding | None] = []
    if gain > lead_needed(model, config if adds_workers else space.baseline):
        message = (
            f"With --tune, its loop is predicted to be {gain:.2f} times as fast{span}, by "
            f"{label(config)}."
        )
        findings.append(finding("tune-would-help", message, gain=gain, epochs=epochs))
    for lever, blocked in cache_gains(advisor, config).items():
        findings.append(with_cause(hint(lever, blocked, span), "stock-loader", epochs=epochs))
    findings.append(disk_cache_hint(advisor, config, model.gains))
    if (note := disk_cache_note(advisor, config)) and "gain" in note.numbers:
        findings.append(note)
    return findings


def _would_try(advisor: Advisor, config: Config) -> bool:
    """Whether a live loader could come to `config`, and one watched run can foresee its pace."""
    space = advisor.space
    own = space.baseline
    if space.work.iterable and config.num_workers != own.num_workers:
        return False
    after_reading = settings_for(config, "pinning", "device", "step")
    if after_reading != settings_for(own, "pinning", "device", "step"):
        return False
    return not advisor.model.parts(config).threaded and passive.is_safe_bet(advisor, config)
