"""The configs worth considering, and why any one of them is ruled out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from loadtune.records import units
from loadtune.records.config import (
    FIELD_TRAITS,
    Config,
    batches_in_flight,
    changes_sample_cost,
    changes_step,
    footprint,
    is_allowed,
    readers,
    settings_for,
    without,
)
from loadtune.records.finding_table import Tag
from loadtune.records.findings import Finding, Hazard, finding, has_tag
from loadtune.records.log import log
from loadtune.records.record import Layout, Machine, Savings, Trial, Work, WorkerGains
from loadtune.search.lever import SearchLever

# The part of a limit that loadtune's own choices may fill: what they need is only estimated.
HEADROOM = 0.95


@dataclass(frozen=True)
class Room:
    """This loader's share of the machine, beside other loaders and ranks."""

    # None unless others need some of the cores.
    most_readers: int | None = None
    # What other loaders' caches have taken.
    claimed_bytes: int = 0
    # How many ranks would share this loader's sample cache.
    cache_sharers: int = 1
    # The most that the decode cache may take by default.
    decode_bytes: int = 0
    # The job's `cache_dir`, or else one that would do; and the most that a cache may take there.
    disk_folder: str | None = None
    disk_bytes: int = 0
    # Whether each tensor that a worker sends holds a file descriptor open.
    tensors_hold_descriptors: bool = True


@dataclass(frozen=True)
class JobFacts:
    """What has been found out about the dataset, its batches and the step."""

    # Why a lever does not fit the job, by its field, where a user should be told.
    misfits: Mapping[str, str] = field(default_factory=dict)
    batch_tensors: int = 1
    # What each worker comes to copy from the dataset, and the most that one was seen to hold.
    dataset_bytes: int = 0
    worker_bytes: int = 0
    # What the cache trial found.
    savings: Savings | None = None
    # What the worker levers gained on a copy of the dataset.
    gains: WorkerGains | None = None
    # Whether a worker lever has made a live loader's samples cheaper.
    workers_are_faster: bool = False
    # Whether a live loader's last epoch ran on the workers of the one before, without being asked.
    keeps_workers: bool = False
    # The step's timing with `channels_last`, and the settings under which it was compiled.
    layout: Layout | None = None
    compiled_with: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Space:
    """The configs that the offered levers can express for one job on one machine.

    The candidates are cached, so change a space only through its methods.
    `dataclasses.replace` gives a variant with a cache of its own.
    """

    work: Work
    machine: Machine
    baseline: Config
    levers: tuple[SearchLever, ...]
    # The fields of the levers to search, and of those that only lack an `allow`.
    offered: frozenset[str]
    locked: frozenset[str] = frozenset()
    # The worker levers that a live loader always has on, and that its configs leave out.
    beneath: Mapping[str, int] = field(default_factory=dict)
    hazards: tuple[Hazard, ...] = ()
    # The findings that the user has overruled, by code.
    ignored: Mapping[str, Finding] = field(default_factory=dict)
    room: Room = Room()
    facts: JobFacts = field(default_factory=JobFacts)
    _candidates: dict[Config, Finding | None] | None = field(default=None, init=False, repr=False)

    # Questions.

    def candidates(self) -> dict[Config, Finding | None]:
        """Every config that the offered levers can express, with what rules it out, if anything."""
        if self._candidates is None:
            configs = [Config()]
            for lever in self.offered_levers():
                configs += [variant for base in configs for variant in lever.variants(base, self)]
            for lever in self.offered_levers():
                configs = [config for config in configs if lever.permits(config, self)]
            self._candidates = {c: self.objection(c) for c in (*configs, self.baseline)}
        return self._candidates

    def allowed(self) -> list[Config]:
        return [config for config, cause in self.candidates().items() if cause is None]

    def safe_start(self) -> Config:
        """The user's config if nothing rules it out, or else the lightest that is allowed."""
        if self.objection(self.baseline) is None:
            return self.baseline
        return min(self.allowed(), key=footprint, default=self.baseline)

    def offered_levers(self) -> list[SearchLever]:
        return [lever for lever in self.levers if lever.field in self.offered]

    def levers_in(self, config: Config) -> list[SearchLever]:
        return [lever for lever in self.levers if getattr(config, lever.field)]

    def as_run(self, config: Config) -> Config:
        """`config` with the levers in `beneath` turned on, if it has workers."""
        if not self.beneath or not config.num_workers:
            return config
        changes: dict[str, Any] = dict(self.beneath)
        whole = replace(config, **changes)
        if not config.sample_cache:
            return whole
        # A sample cache leaves no work for other caches.
        caches = {lever.field for lever in self.levers if lever.needs_epochs}
        return without(whole, self.beneath.keys() & caches)

    def objection(self, config: Config) -> Finding | None:
        """Why `config` is ruled out. The user's own loader is refused only for real harm, or for
        going over a hard limit."""
        is_baseline = vars(config) | settings_for(self.baseline, "step") == vars(self.baseline)
        for hazard in self.hazards:
            if hazard.covers(config) and (hazard.harmful or not is_baseline):
                return hazard.finding
        if is_baseline:
            return self.over_limit(config, 1.0)
        return self._over_cap(readers(config)) or self.over_limit(config)

    def over_limit(self, config: Config, headroom: float = HEADROOM) -> Finding | None:
        """Why `config` would not fit in `headroom` of the machine's memory or descriptors."""
        causes = (lever.objection(config, self, headroom) for lever in self.levers_in(config))
        return next(filter(None, causes), None)

    def is_harmful(self, config: Config) -> bool:
        return any(hazard.harmful and hazard.covers(config) for hazard in self.hazards)

    def stateful_finding(self) -> Finding | None:
        """Why a sample may depend on when or where it is read."""
        causes = (hazard.finding for hazard in self.hazards if not hazard.samples_agree)
        return next((cause for cause in causes if has_tag(cause, Tag.STATEFUL)), None)

    def _over_cap(self, count: int) -> Finding | None:
        most = self.work.max_workers
        if most is not None and count > most:
            return finding("worker-cap", f"max_workers is {most}.", most=most)
        most = self.room.most_readers
        if most is not None and count > max(most, readers(self.baseline)):
            message = f"More than {most} would take cores from another rank or loader."
            return finding("worker-cap", message, most=most)
        return None

    # Variants, which leave this space as it is.

    def allowing(self, name: str) -> "Space":
        """A copy that also offers every lever that the `allow` for this one would unlock."""
        opened = {
            other for other in self.locked if is_allowed(other, FIELD_TRAITS[name].allowed_by[:1])
        }
        return replace(self, offered=self.offered | opened)

    def with_savings(self, savings: Savings | None) -> "Space":
        return replace(self, facts=replace(self.facts, savings=savings))

    # Changes. A live loader repeats some in every window, so those keep the cache if they can.

    def set_work(self, work: Work) -> None:
        self.work = work
        self._candidates = None

    def set_machine(self, machine: Machine) -> None:
        self.machine = machine
        self._candidates = None

    def update_room(self, **changes: Any) -> None:
        room = replace(self.room, **changes)
        if room != self.room:
            self.room = room
            self._candidates = None

    def update_facts(self, **changes: Any) -> None:
        facts = replace(self.facts, **changes)
        if facts != self.facts:
            self.facts = facts
            self._candidates = None

    def offer(self, *fields: str) -> None:
        self.offered = self.offered.union(fields)
        self._candidates = None

    def withdraw(self, *fields: str) -> None:
        """Stops offering these levers."""
        if self.offered.intersection(fields):
            self.offered = self.offered.difference(fields)
            self._candidates = None

    def set_locked(self, fields: frozenset[str]) -> None:
        self.locked = fields
        self._candidates = None

    def set_beneath(self, values: Mapping[str, int]) -> None:
        self.beneath = values
        self._candidates = None

    def rule_out(self, *hazards: Hazard) -> None:
        """Adds hazards, but for those that the user has asked to ignore."""
        for hazard in hazards:
            cause = hazard.finding
            if cause.code in self.work.ignore:
                self.ignored = {**self.ignored, cause.code: cause}
            else:
                log.debug("Ruled out by [%s]: %s", cause.code, cause.message)
                self.hazards += (hazard,)
                self._candidates = None

    def retract(self, *hazards: Hazard) -> None:
        """Removes hazards that no longer hold."""
        self.hazards = tuple(hazard for hazard in self.hazards if hazard not in hazards)
        self._candidates = None

    def limit_to_shards(self, shards: int | None) -> None:
        if shards:
            message = f"The dataset has work for only {units.count(shards, 'worker')}."
            cause = finding("few-shards", message, shards=shards)
            self.rule_out(Hazard(cause, max_workers=shards, harmful=False))

    def learn(self, trial: Trial) -> None:
        """Narrows the space by what a trial showed: a failure, a worker's memory, idle workers."""
        config = trial.config
        workers = config.num_workers
        self._learn_failure(trial)
        # Pages of a cache that only one worker has touched look like its own.
        if trial.worker_bytes and not changes_sample_cost(config):
            depth = 0 if trial.phase == "sample" else batches_in_flight(config) // max(1, workers)
            own = trial.worker_bytes - depth * (self.work.batch_bytes or 0)
            self.update_facts(worker_bytes=max(self.facts.worker_bytes, own))
        if self.work.iterable and 0 < len(trial.worker_batches) < workers:
            self.limit_to_shards(len(trial.worker_batches))

    def _learn_failure(self, trial: Trial) -> None:
        config = trial.config
        workers = config.num_workers
        to_blame = tuple(on.field for on in self.levers_in(config) if trial.cause in on.failures)
        if trial.cause == "gpu-memory":
            self.withdraw(*to_blame)
        elif not trial.error or not trial.at_fault:
            return
        elif changes_sample_cost(config):
            self.withdraw(*(name for name, on in settings_for(config, "making").items() if on))
        elif workers and not changes_step(config):
            message = f"{units.count(workers, 'worker')} failed: {trial.error.rstrip('.')}."
            cause = finding("worker-failure", message, cause=trial.cause, workers=workers)
            most = None if to_blame else workers - 1
            self.rule_out(Hazard(cause, max_workers=most, rules_out=to_blame))
