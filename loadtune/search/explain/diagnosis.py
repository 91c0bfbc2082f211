"""Finds what limits the job under the chosen settings, and the largest gain still to be had."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from loadtune.records.config import (
    Config,
    changes_sample_cost,
    label,
    readers,
    settings_for,
    stock_part,
)
from loadtune.records.findings import Finding, finding
from loadtune.records.projection import BatchCosts, epoch_seconds
from loadtune.records.record import is_launch_bound
from loadtune.records.units import count, percent, seconds
from loadtune.search.advisor import Advisor

# A gain at which a user would begin to care, and which is well clear of a trial's noise.
WORTH_A_MENTION = 1.08
# Within this of the step alone, no loader could gain enough to be worth the user's work.
_NEAR_FLOOR = 1.2
# With fewer of the cores in use than this share, more workers would beat cheaper samples.
_CORES_IN_USE = 0.75
# Rules of thumb: a wait of under this share of a batch's CPU time is no limit, and a step that
# keeps this share of the cores busy leaves too few for workers.
_LEAST_WAIT_SHARE = 0.1
_STEP_NEEDS_CORES = 0.6

# The fields of `BatchCosts` that each limit is made of.
_STEP = ("step", "copy", "step_cpu")
_CPU = ("cpu", "hit_cpu")
_STORAGE = ("wait", "hit_wait", "storage", "slow_seconds")
_STARTUP = ("startup",)
_TRANSFER = ("send", "receive")
_CORES = (*_CPU, "send", "step_cpu")

CostChange = Callable[[BatchCosts], BatchCosts]


class BlockedGain(NamedTuple):
    """Faster settings that a hazard, a limit or `allow` keeps out, and how to get them."""

    config: Config
    gain: float
    advice: str


class _Limit(NamedTuple):
    """A diagnosis before it is made into a finding."""

    code: str
    message: str
    numbers: dict[str, float]
    # The start of the sentence that promises `gain`, with "{}" for what gains it.
    promise: str
    gain: float
    cause: str | None = None


class _Bottleneck(NamedTuple):
    """A possible limit: the costs that it is made of, and the method that describes it."""

    costs: tuple[str, ...]
    describe: Callable[[], _Limit]


def diagnose(advisor: Advisor, config: Config, blocked: Sequence[BlockedGain] = ()) -> Finding:
    """The one `limit-` finding for `config`. It advises one of `blocked` if that gains more."""
    return _Diagnosis(advisor, config).finding(blocked)


def _scaled(share: float, names: Sequence[str]) -> CostChange:
    return lambda parts: parts._replace(**{name: share * getattr(parts, name) for name in names})


class _Diagnosis:
    """Weighs each bottleneck by what cutting it to a quarter would gain, after tuning anew."""

    def __init__(self, advisor: Advisor, config: Config) -> None:
        self._model = advisor.model
        self._config = config
        self._costs = advisor.model.costs
        self._work = advisor.model.work
        self._keeps_workers = advisor.space.facts.keeps_workers
        self._parts = self._model.parts(self._as_kept(config))
        self._job_seconds = max(self._model.predict(config) - self._parts.setup, 1e-9)
        words = (
            lever.final_diagnosis(config, self._model) for lever in advisor.space.levers_in(config)
        )
        self._last_word = next(filter(None, words), None)
        rivals = [*advisor.ranking(), *advisor.untried()]
        step = settings_for(config, "step")
        alike = [config, *(c for c in rivals if settings_for(c, "step") == step)]
        self._rivals = [self._as_kept(each) for each in alike]
        self._best_seconds = self._fastest(None)
        with_workers = [config] if config.num_workers else [c for c in rivals if c.num_workers]
        tried = [c for c in with_workers if c in self._model.trials]
        # The chosen settings, or else their best rival with workers. None if there can be none.
        self._with_workers = min(tried or with_workers, key=self._model.predict, default=None)

    def finding(self, blocked: Sequence[BlockedGain]) -> Finding:
        best_blocked = max(blocked, key=lambda each: each.gain, default=None)
        bottlenecks = self._bottlenecks()
        if not bottlenecks and self._last_word is not None:
            if best_blocked is not None and best_blocked.gain > self._last_word.numbers["gain"]:
                return self._blocked_finding(best_blocked)
            return replace(self._last_word, message=self._preamble() + self._last_word.message)
        limit = max(bottlenecks, key=self._weight).describe() if bottlenecks else self._cpu_limit()
        if best_blocked is not None and self._beats(best_blocked, limit):
            return self._blocked_finding(best_blocked)
        return self._as_finding(limit)

    def _as_kept(self, config: Config) -> Config:
        """`config` with `persistent_workers`, if the loader keeps its workers without that."""
        if self._keeps_workers and config.num_workers:
            return replace(config, persistent_workers=True)
        return config

    def _bottlenecks(self) -> list[_Bottleneck]:
        bottlenecks = []
        if self._costs.step is not None:
            bottlenecks.append(_Bottleneck(_STEP, self._step_limit))
        is_near_floor = self._job_seconds <= _NEAR_FLOOR * self._model.floor(self._config)
        if is_near_floor or self._last_word is not None:
            return bottlenecks
        if self._uses_the_cores():
            bottlenecks.append(_Bottleneck(_CPU, self._cpu_limit))
        if self._costs.batch_wait > _LEAST_WAIT_SHARE * self._costs.batch_cpu:
            bottlenecks.append(_Bottleneck(_STORAGE, self._storage_limit))
        if self._with_workers is not None and not self._parts.threaded:
            bottlenecks.append(_Bottleneck(_STARTUP, self._startup_limit))
            bottlenecks.append(_Bottleneck(_TRANSFER, self._transfer_limit))
        return bottlenecks

    def _weight(self, bottleneck: _Bottleneck) -> tuple[float, float]:
        if_cut = self._gain(_scaled(0.25, bottleneck.costs))
        if_removed = self._gain(_scaled(0.0, bottleneck.costs))
        # Start-up that keeps workers out altogether has to go before they gain anything.
        keeps_workers_out = bottleneck.costs == _STARTUP and not readers(self._config)
        return round(if_removed if keeps_workers_out else if_cut, 2), if_removed

    def _beats(self, blocked: BlockedGain, limit: _Limit) -> bool:
        """Whether `blocked` is better advice than the limit's own."""
        cures_it = limit.code == "limit-startup" and self._only_persists(blocked.config)
        return cures_it or blocked.gain > limit.gain

    def _only_persists(self, config: Config) -> bool:
        """Whether `config` keeps its workers, and gains nothing by a new cache or by threads."""
        parts = self._model.parts(self._as_kept(config))
        return parts.persists and bool(parts.hits) == bool(self._parts.hits) and not parts.threaded

    def _fastest(self, change: CostChange | None) -> float:
        jobs = (self._model.structural(config, change) for config in self._rivals)
        return max(min(jobs) - self._parts.setup, 1e-9)

    def _gain(self, change: CostChange) -> float:
        return max(1.0, self._best_seconds / self._fastest(change))

    def _uses_the_cores(self) -> bool:
        """Whether reading has about all the cores that it can have. With no workers, that is 1."""
        if self._with_workers is None:
            return True
        beside = readers(self._config)
        used = beside + self._costs.step_cores if beside else max(1.0, self._costs.step_cores)
        return used >= _CORES_IN_USE * self._model.machine.cores

    def _as_finding(self, limit: _Limit, remedy: str = "") -> Finding:
        subject = "the job" if self._work.has_step else "delivery"
        digits = 2 if limit.gain < 2 else 1
        gain = f"{limit.gain:.{digits}f} times as fast (predicted)"
        return finding(
            limit.code,
            self._preamble() + limit.message,
            cause=limit.cause,
            fill={"remedy": remedy},
            promise=f"{limit.promise.format(subject)} {gain}.",
            **limit.numbers,
            gain=limit.gain,
        )

    def _blocked_finding(self, blocked: BlockedGain) -> Finding:
        """Describes the limit that `blocked` would lift, with its advice and gain."""
        if settings_for(blocked.config, "step") != settings_for(self._config, "step"):
            limit = self._step_limit()
        elif self._only_persists(blocked.config) and not self._parts.persists:
            limit = self._startup_of(blocked.config, persists=False)
        elif self._costs.batch_wait > self._costs.batch_cpu:
            limit = self._storage_limit()
        else:
            limit = self._few_readers_limit()
        promise = f"With {label(blocked.config)}, {{}} would be"
        limit = limit._replace(promise=promise, gain=blocked.gain, cause="blocked")
        return self._as_finding(limit, remedy=blocked.advice)

    def _preamble(self) -> str:
        """What comes before any limit's message: the cost of a cache, or why workers lose."""
        model = self._model
        if self._parts.hits:
            first = epoch_seconds(self._parts, self._work, model.machine.cores)[0]
            share = min(1.0, first / model.structural(self._config))
            return f"The first epoch fills the cache: an estimated {percent(share)} of the job. "
        rival = self._with_workers
        if changes_sample_cost(self._config) or readers(self._config) or rival is None:
            return ""
        # Where only a lever of ours beats workers, the stock loader still wants them.
        alone = stock_part(self._config)
        if model.predict(rival) <= model.predict(alone):
            return ""
        how = "took" if {rival, alone} <= model.trials.keys() else "are predicted to take"
        return (
            f"Workers cost more than they save here: with {label(rival)}, runs {how} "
            f"{model.predict(rival) / model.predict(alone):.2f} times as long. "
        )

    def _step_limit(self) -> _Limit:
        step = self._parts.step
        busy = self._parts.busy
        share = min(1.0, step * self._work.total_batches / self._job_seconds)
        verb = "is" if self._config in self._model.trials else "is predicted to be"
        message = f"The step itself, {seconds(step)}, {verb} {percent(share)} of the job."
        if busy is None or not is_launch_bound(step, busy):
            return _Limit(
                "limit-step",
                message,
                numbers={"step": step, "share": share},
                promise="Half the step would make {}",
                gain=self._gain(_scaled(0.5, _STEP)),
            )
        return _Limit(
            "limit-launch",
            f"{message} The GPU is busy for only {seconds(busy)} of it, and waits for the host to "
            "launch kernels.",
            numbers={"step": step, "busy": busy, "share": share},
            promise="With no gaps, {} would be at most",
            gain=self._gain(lambda parts: parts._replace(step=busy)),
        )

    def _step_clause(self) -> str:
        return f"; the step takes {seconds(self._parts.step)}" if self._work.has_step else ""

    def _cpu_clause(self) -> str:
        subject = "Uncached, a batch" if self._parts.hits else "A batch"
        return f"{subject} takes {seconds(self._costs.batch_cpu)} of CPU"

    def _cpu_limit(self) -> _Limit:
        if self._with_workers is None:
            return self._few_readers_limit()
        machine = self._model.machine
        cores = count(machine.cores, "usable core")
        is_held_back = machine.cores * machine.local_ranks < _CORES_IN_USE * machine.host_cores
        step_needs_them = (
            not readers(self._config) and self._costs.step_cores > _STEP_NEEDS_CORES * machine.cores
        )
        if not (is_held_back or machine.cores <= 1 or step_needs_them):
            message = f"{self._cpu_clause()} in the dataset, on {cores}{self._step_clause()}."
            return self._costly_samples(message)
        of_host = f" of the machine's {machine.host_cores}" if is_held_back else ""
        return _Limit(
            "limit-cores",
            f"{self._cpu_clause()}{self._step_clause()}, and they share {cores}{of_host}.",
            numbers={"cores": machine.cores, "cpu": self._costs.batch_cpu},
            promise="Twice the cores would make {} up to",
            gain=self._gain(_scaled(0.5, _CORES)),
        )

    def _few_readers_limit(self) -> _Limit:
        used = max(1, readers(self._config))
        cores = count(self._model.machine.cores, "usable core")
        message = f"{self._cpu_clause()}, and reading has {used} of {cores}{self._step_clause()}."
        return self._costly_samples(message)

    def _costly_samples(self, message: str) -> _Limit:
        return _Limit(
            "limit-cpu",
            message,
            numbers={"cpu": self._costs.batch_cpu, "cores": self._model.machine.cores},
            promise="Half the CPU time would make {}",
            gain=self._gain(_scaled(0.5, _CPU)),
        )

    def _storage_limit(self) -> _Limit:
        cpu = self._costs.batch_cpu
        wait = self._costs.batch_wait
        return _Limit(
            "limit-storage",
            f"A batch waits {seconds(wait)} on storage and uses {seconds(cpu)} of CPU"
            f"{self._step_clause()}.",
            numbers={"wait": wait, "cpu": cpu},
            promise="Half the wait would make {}",
            gain=self._gain(_scaled(0.5, _STORAGE)),
            cause="has-cache-dir" if self._model.work.cache_dir else None,
        )

    def _startup_limit(self) -> _Limit:
        config = self._with_workers
        assert config is not None
        parts = self._model.parts(self._as_kept(config))
        return self._startup_of(config, persists=parts.persists)

    def _startup_of(self, config: Config, *, persists: bool) -> _Limit:
        shape = self._model.shape(config)
        about = "" if config in self._model.trials else "an estimated "
        restarts = self._work.epoch_count > 1 and not persists
        starting = (
            f"Starting and stopping {count(config.num_workers, 'worker')} takes "
            f"{about}{seconds(shape.startup)}{' each epoch' if restarts else ''}"
        )
        if self._config.num_workers:
            rest = f"the rest of an epoch {about}{seconds(shape.busy)}"
        else:
            epoch = (self._costs.batch_cpu + self._costs.batch_wait) * self._work.batches
            rest = f"making a whole epoch's batches without them about {seconds(epoch)}"
        return _Limit(
            "limit-startup",
            f"{starting}, and {rest}.",
            numbers={"startup": shape.startup},
            promise="With no start-up, {} would be",
            gain=self._gain(_scaled(0.0, _STARTUP)),
            cause=None if restarts else "paid-once",
        )

    def _transfer_limit(self) -> _Limit:
        config = self._with_workers
        assert config is not None
        parts = self._model.parts(config)
        moving = parts.send + parts.receive
        making = self._costs.batch_cpu + self._costs.batch_wait
        about = "" if config in self._model.trials else "an estimated "
        return _Limit(
            "limit-transfer",
            f"Moving a batch between processes takes {about}{seconds(moving)} of CPU, and making "
            f"it takes {seconds(making)}.",
            numbers={"transfer": moving, "making": making},
            promise="A quarter of it would make {}",
            gain=self._gain(_scaled(0.25, _TRANSFER)),
        )
