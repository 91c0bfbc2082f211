"""The settings worth considering, and why any one of them is ruled out."""

from dataclasses import dataclass, field, replace
from typing import Any

from loadtune.records import units
from loadtune.records.config import (
    ABOUT,
    Config,
    batches_in_flight,
    changes_step,
    footprint,
    is_allowed,
    is_rewired,
    readers,
    settings_for,
    without,
)
from loadtune.records.findings import Finding, Hazard, finding, with_advice_for
from loadtune.records.log import log
from loadtune.records.record import Layout, Machine, Savings, Trial, Work, WorkerGains
from loadtune.search.lever import SearchLever

# The part of a limit that loadtune's own choices may fill: what they need is only estimated.
HEADROOM = 0.95
# With these, reading has effects that count, or depends on where it is done.
_STATEFUL = ("dataset-mutates", "order-dependent", "shared-state", "keeps-state", "needs-workers")


@dataclass
class Space:
    """`offered` names the levers to search. `locked` names those that only lack an `allow`."""

    work: Work
    machine: Machine
    baseline: Config
    levers: tuple[SearchLever, ...]
    offered: frozenset[str]
    locked: frozenset[str] = frozenset()
    # Why each of the other levers does not fit the job, where a user should be told.
    misfits: dict[str, str] = field(default_factory=dict)
    hazards: tuple[Hazard, ...] = ()
    batch_tensors: int = 1
    tensors_hold_descriptors: bool = True
    # The findings that the user has overruled, by code.
    ignored: dict[str, Finding] = field(default_factory=dict)
    # What each worker comes to copy from the dataset.
    dataset_bytes: int = 0
    measured_worker_bytes: int = 0
    # What other loaders' caches have taken, and how many ranks would share this one's.
    claimed_bytes: int = 0
    cache_sharers: int = 1
    # The most bytes that the decode cache may take by default.
    decode_room: int = 0
    # The levers that a live loader has on beneath any workers, and that its settings leave out.
    beneath: dict[str, Any] = field(default_factory=dict)
    # Whether any of those has made samples cheaper.
    workers_are_faster: bool = False
    # The most readers that its share of the cores has room for, where others need the rest.
    room_for: int | None = None
    # What a rehearsal and the probe have found, for the levers that depend on it.
    savings: Savings | None = None
    gains: WorkerGains | None = None
    layout: Layout | None = None
    compiled_with: dict[str, Any] = field(default_factory=dict)
    _candidates: dict[Config, Finding | None] = field(init=False, repr=False)

    def __setattr__(self, name: str, value: Any) -> None:
        """Any change may change the candidates."""
        if name not in vars(self) or vars(self)[name] != value:
            vars(self).update({"_candidates": {}, name: value})

    def candidates(self) -> dict[Config, Finding | None]:
        """Everything that the offered levers can express, each with what rules it out."""
        if not self._candidates:
            configs = [Config()]
            for lever in self.offered_levers():
                configs += [variant for base in configs for variant in lever.variants(base, self)]
            for lever in self.offered_levers():
                configs = [config for config in configs if lever.may_be_as_in(config, self)]
            self._candidates = {c: self.objection(c) for c in (*configs, self.baseline)}
        return self._candidates

    def offered_levers(self) -> list[SearchLever]:
        return [lever for lever in self.levers if lever.field in self.offered]

    def levers_in(self, config: Config) -> list[SearchLever]:
        return [lever for lever in self.levers if getattr(config, lever.field)]

    def as_run(self, config: Config) -> Config:
        """`config` with the levers beneath it. A sample cache leaves no work for other caches."""
        if not (self.beneath and config.num_workers):
            return config
        caches = self.beneath.keys() & {lever.field for lever in self.levers if lever.needs_epochs}
        return without(replace(config, **self.beneath), caches if config.sample_cache else ())

    def allowed(self) -> list[Config]:
        return [config for config, cause in self.candidates().items() if cause is None]

    def safe_start(self) -> Config:
        """The user's settings if they can stand, or else the lightest that can."""
        if self.objection(self.baseline) is None:
            return self.baseline
        return min(self.allowed(), key=footprint, default=self.baseline)

    def objection(self, config: Config) -> Finding | None:
        is_baseline = vars(config) | settings_for(self.baseline, "step") == vars(self.baseline)
        for hazard in self.hazards:
            if hazard.covers(config) and (hazard.harmful or not is_baseline):
                return hazard.finding
        if is_baseline:
            return self.over_limit(config, 1.0)
        return self._over_cap(readers(config)) or self.over_limit(config)

    def _over_cap(self, count: int) -> Finding | None:
        if (most := self.work.max_workers) is not None and count > most:
            return finding("worker-cap", f"max_workers is {most}.", most=most)
        if (most := self.room_for) is not None and count > max(most, readers(self.baseline)):
            message = f"More than {most} would take cores from another rank or loader."
            return finding("worker-cap", message, most=most)
        return None

    def is_harmful(self, config: Config) -> bool:
        return any(hazard.harmful and hazard.covers(config) for hazard in self.hazards)

    def stateful_finding(self) -> Finding | None:
        """Why a sample may depend on when or where it is read."""
        causes = (hazard.finding for hazard in self.hazards if not hazard.samples_agree)
        return next((cause for cause in causes if cause.code in _STATEFUL), None)

    def over_limit(self, config: Config, headroom: float = HEADROOM) -> Finding | None:
        causes = (lever.objection(config, self, headroom) for lever in self.levers_in(config))
        return next(filter(None, causes), None)

    def rule_out(self, *hazards: Hazard) -> None:
        for hazard in hazards:
            if hazard.finding.code in self.work.ignore:
                self.ignored = self.ignored | {hazard.finding.code: hazard.finding}
                continue
            log.debug("Ruled out by [%s]: %s", hazard.finding.code, hazard.finding.message)
            self.hazards += (hazard,)

    def allowing(self, name: str) -> "Space":
        """With all that the `allow` for this lever would open."""
        opened = {other for other in self.locked if is_allowed(other, ABOUT[name].allowed_by[:1])}
        return replace(self, offered=self.offered | opened)

    def learn(self, trial: Trial) -> None:
        """Narrows the space by what a trial showed."""
        config = trial.config
        workers = trial.config.num_workers
        to_blame = tuple(on.field for on in self.levers_in(config) if trial.cause in on.failures)
        if trial.cause == "gpu-memory":
            self.offered -= set(to_blame)
        elif trial.error and trial.at_fault and is_rewired(config):
            self.offered -= {name for name, on in settings_for(config, "making").items() if on}
        elif trial.error and trial.at_fault and workers and not changes_step(config):
            message = f"{units.count(workers, 'worker')} failed: {trial.error.rstrip('.')}."
            cause = with_advice_for(
                trial.cause, finding("worker-failure", message, workers=workers)
            )
            most = None if to_blame else workers - 1
            self.rule_out(Hazard(cause, max_workers=most, rules_out=to_blame))
        # Pages of a cache that only one worker has touched look like its own.
        if trial.worker_bytes and not is_rewired(config):
            depth = 0 if trial.phase == "sample" else batches_in_flight(config) // max(1, workers)
            held = depth * (self.work.batch_bytes or 0)
            self.measured_worker_bytes = max(self.measured_worker_bytes, trial.worker_bytes - held)
        if self.work.iterable and 0 < len(trial.worker_batches) < workers:
            self.limit_to_shards(len(trial.worker_batches))

    def limit_to_shards(self, shards: int | None) -> None:
        if shards:
            message = f"The dataset has work for only {units.count(shards, 'worker')}."
            cause = finding("few-shards", message, shards=shards)
            self.rule_out(Hazard(cause, max_workers=shards, harmful=False))
