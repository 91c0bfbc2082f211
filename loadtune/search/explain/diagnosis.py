"""What limits the job under the chosen settings, and the largest gain still to be had."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from loadtune.records.config import (
    Config,
    is_allowed,
    is_rewired,
    label,
    readers,
    settings_for,
    stock_part,
)
from loadtune.records.findings import ADVICE, SPECIAL_ADVICE, Finding, finding
from loadtune.records.projection import BatchCosts, epoch_seconds
from loadtune.records.record import is_launch_bound
from loadtune.records.units import count, percent, seconds
from loadtune.search.advisor import Advisor

# Within this of the step alone, no loader could gain enough to be worth the user's work.
_NEAR_FLOOR = 1.2
# With fewer of the cores in use than this share, more workers would beat cheaper samples.
_CORES_IN_USE = 0.75

Change = Callable[[BatchCosts], BatchCosts]
# What describes a limit, and the parts that it is made of.
Cause = tuple[Callable[[], Finding], tuple[str, ...]]
_STEP = ("step", "copy", "step_cpu")


class BlockedGain(NamedTuple):
    """Faster settings that a hazard, a limit or `allow` keeps shut."""

    config: Config
    gain: float
    advice: str


def diagnose(advisor: Advisor, config: Config, openings: Sequence[BlockedGain] = ()) -> Finding:
    return _Diagnosis(advisor, config).finding(openings)


def _scaled(share: float, *names: str) -> Change:
    names += ("hit_cpu",) * ("cpu" in names) + ("hit_wait",) * ("wait" in names)
    return lambda parts: parts._replace(**{name: share * getattr(parts, name) for name in names})


class _Diagnosis:
    """Weighs each cause by what cutting it to a quarter would gain, with settings chosen anew."""

    def __init__(self, advisor: Advisor, config: Config) -> None:
        self._model = advisor.model
        self._config = config
        self._costs = advisor.model.costs
        self._work = advisor.model.work
        self._parts = self._model.parts(config)
        step = settings_for(config, "step")
        self._step = self._parts.step
        self._busy = self._parts.busy
        self._job = max(self._model.predict(config) - self._parts.setup, 1e-9)
        words = (on.last_word(config, self._model) for on in advisor.space.levers_in(config))
        self._last_word = next(filter(None, words), None)
        rivals = [*advisor.ranking(), *advisor.untried()]
        self._rivals = [config, *(c for c in rivals if settings_for(c, "step") == step)]
        self._best = self._fastest(None)
        with_workers = [config] if config.num_workers else [c for c in rivals if c.num_workers]
        tried = [c for c in with_workers if c in self._model.trials]
        self._workers = min(tried or with_workers, key=self._model.predict, default=None)

    def finding(self, openings: Sequence[BlockedGain]) -> Finding:
        causes: list[Cause] = [] if self._costs.step is None else [(self._step_limit, _STEP)]
        if self._job > _NEAR_FLOOR * self._model.floor(self._config) and not self._last_word:
            causes += self._loader_causes()

        def weight(cause: Cause) -> tuple[float, float]:
            cut, removed = (self._gain(_scaled(share, *cause[1])) for share in (0.25, 0.0))
            # Start-up that keeps workers out altogether has to go before they gain anything.
            keeps_out = cause[1] == ("startup",) and not readers(self._config)
            return round(removed if keeps_out else cut, 2), removed

        limit = max(causes, key=weight)[0]() if causes else self._last_word or self._cpu_limit()
        opening = max(openings, key=lambda opening: opening.gain, default=None)
        if opening is not None:
            persists = self._only_persists(opening.config)
            if (persists and limit.code == "limit-startup") or opening.gain > limit.numbers["gain"]:
                limit = self._opened(opening)
        return replace(limit, message=self._lead() + limit.message)

    def _only_persists(self, config: Config) -> bool:
        parts = self._model.parts(config)
        return parts.persists and bool(parts.hits) == bool(self._parts.hits) and not parts.threaded

    def _loader_causes(self) -> list[Cause]:
        causes: list[Cause] = []
        if self._uses_the_cores():
            causes.append((self._cpu_limit, ("cpu",)))
        if self._costs.batch_wait > 0.1 * self._costs.batch_cpu:
            causes.append((self._storage_limit, ("wait", "storage", "slow_seconds")))
        if self._workers is not None and not self._parts.threaded:
            causes.append((self._startup_limit, ("startup",)))
            causes.append((self._transfer_limit, ("send", "receive")))
        return causes

    def _fastest(self, change: Change | None) -> float:
        jobs = (self._model.structural(config, change) for config in self._rivals)
        return max(min(jobs) - self._parts.setup, 1e-9)

    def _gain(self, change: Change) -> float:
        return max(1.0, self._best / self._fastest(change))

    def _uses_the_cores(self) -> bool:
        """Where workers are ruled out, one core is all that reading can have."""
        beside = readers(self._config)
        used = beside + self._costs.step_cores if beside else max(1.0, self._costs.step_cores)
        return self._workers is None or used >= _CORES_IN_USE * self._model.machine.cores

    def _lead(self) -> str:
        model = self._model
        rival = self._workers
        if self._parts.hits:
            first = epoch_seconds(self._parts, self._work, model.machine.cores)[0]
            share = min(1.0, first / model.structural(self._config))
            return f"The first epoch fills the cache: an estimated {percent(share)} of the job. "
        if is_rewired(self._config):
            return ""
        # Where only a lever of ours beats workers, the stock loader still wants them.
        alone = stock_part(self._config)
        if readers(self._config) or rival is None or model.predict(rival) <= model.predict(alone):
            return ""
        how = "took" if {rival, alone} <= model.trials.keys() else "are predicted to take"
        return (
            f"Workers cost more than they save here: with {label(rival)}, runs {how} "
            f"{model.predict(rival) / model.predict(alone):.2f} times as long. "
        )

    def _advised(self, item: Finding, advice: str, promise: str, gain: float) -> Finding:
        """`promise` says what would give the gain."""
        whole = "the job" if self._work.has_step else "delivery"
        size = f"{promise.format(whole)} {gain:.{2 if gain < 2 else 1}f} times as fast (predicted)."
        return replace(item, advice=f"{advice} {size}", numbers=item.numbers | {"gain": gain})

    def _halved(self, item: Finding, what: str, *parts: str, advice: str = "") -> Finding:
        promise = f"Half the {what} would make {{}}"
        return self._advised(item, advice or item.advice, promise, self._gain(_scaled(0.5, *parts)))

    def _opened(self, opening: BlockedGain) -> Finding:
        costs = self._costs
        if settings_for(opening.config, "step") != settings_for(self._config, "step"):
            limit = self._step_limit()
        elif self._only_persists(opening.config) and not self._parts.persists:
            limit = self._startup_limit(opening.config)
        else:
            waits = costs.batch_wait > costs.batch_cpu
            limit = self._storage_limit() if waits else self._one_core()
        promise = f"With {label(opening.config)}, {{}} would be"
        return self._advised(limit, opening.advice, promise, opening.gain)

    def _step_limit(self) -> Finding:
        step = self._step
        busy = self._busy
        share = min(1.0, step * self._work.total_batches / self._job)
        verb = "is" if self._config in self._model.trials else "is predicted to be"
        message = f"The step itself, {seconds(step)}, {verb} {percent(share)} of the job."
        if busy is None or not is_launch_bound(step, busy):
            item = finding("limit-step", message, step=step, share=share)
            return self._halved(item, "step", *_STEP)
        message += (
            f" The GPU is busy for only {seconds(busy)} of it, and waits for the host to launch "
            "kernels."
        )
        item = finding("limit-launch", message, step=step, busy=busy, share=share)
        gain = self._gain(lambda parts: parts._replace(step=busy))
        is_open = is_allowed("compile_mode", self._work.allow)
        advice = item.advice if is_open else f"{item.advice} {SPECIAL_ADVICE['allow-graphs']}"
        return self._advised(item, advice, "With no gaps, {} would be at most", gain)

    def _beside_step(self) -> str:
        return f"; the step takes {seconds(self._step)}" if self._work.has_step else ""

    def _a_batch(self) -> str:
        cpu = seconds(self._costs.batch_cpu)
        return f"{'Uncached, a' if self._parts.hits else 'A'} batch takes {cpu}"

    def _one_core(self) -> Finding:
        cpu = self._costs.batch_cpu
        used = max(1, readers(self._config))
        message = (
            f"{self._a_batch()} of CPU, and reading has {used} of "
            f"{count(self._model.machine.cores, 'usable core')}{self._beside_step()}."
        )
        return finding("limit-cpu", message, cpu=cpu, cores=self._model.machine.cores)

    def _cpu_limit(self) -> Finding:
        machine = self._model.machine
        cpu = self._costs.batch_cpu
        cores = count(machine.cores, "usable core")
        held_back = machine.cores * machine.local_ranks < _CORES_IN_USE * machine.host_cores
        step_needs_them = not readers(self._config) and self._costs.step_cores > 0.6 * machine.cores
        if self._workers is None:
            item = self._one_core()
        elif held_back or machine.cores <= 1 or step_needs_them:
            of_host = f" of the machine's {machine.host_cores}" if held_back else ""
            message = (
                f"{self._a_batch()} of CPU{self._beside_step()}, and they share {cores}{of_host}."
            )
            item = finding("limit-cores", message, cores=machine.cores, cpu=cpu)
            gain = self._gain(_scaled(0.5, "cpu", "send", "step_cpu"))
            return self._advised(item, item.advice, "Twice the cores would make {} up to", gain)
        else:
            message = f"{self._a_batch()} of CPU in the dataset, on {cores}{self._beside_step()}."
            item = finding("limit-cpu", message, cpu=cpu, cores=machine.cores)
        advice = SPECIAL_ADVICE["cheaper-images"] if self._work.float_images else ""
        advice = SPECIAL_ADVICE["already-cached"] if self._parts.hits else advice
        return self._halved(item, "CPU time", "cpu", advice=advice)

    def _storage_limit(self) -> Finding:
        cpu = self._costs.batch_cpu
        wait = self._costs.batch_wait
        message = (
            f"A batch waits {seconds(wait)} on storage and uses {seconds(cpu)} of CPU"
            f"{self._beside_step()}."
        )
        item = finding("limit-storage", message, wait=wait, cpu=cpu)
        return self._halved(item, "wait", "wait", "storage", "slow_seconds")

    def _startup_limit(self, config: Config | None = None) -> Finding:
        """Of `config` if its workers did not persist; by default, of the workers as they are."""
        persists = not config and self._workers and self._model.parts(self._workers).persists
        config = config or self._workers
        work = self._work
        assert config is not None
        shape = self._model.shape(config)
        making = self._costs.batch_cpu + self._costs.batch_wait
        about = "" if config in self._model.trials else "an estimated "
        restarts = work.epoch_count > 1 and not persists
        message = (
            f"Starting and stopping {count(config.num_workers, 'worker')} takes "
            f"{about}{seconds(shape.startup)}"
            f"{' each epoch' if restarts else ''}, and "
        )
        if self._config.num_workers:
            message += f"the rest of an epoch {about}{seconds(shape.busy)}."
        else:
            whole = seconds(making * work.batches)
            message += f"making a whole epoch's batches without them about {whole}."
        item = finding("limit-startup", message, startup=shape.startup)
        advice = ADVICE["limit-startup"] if restarts else SPECIAL_ADVICE["paid-once"]
        gain = self._gain(_scaled(0.0, "startup"))
        return self._advised(item, advice, "With no start-up, {} would be", gain)

    def _transfer_limit(self) -> Finding:
        assert self._workers is not None
        parts = self._model.parts(self._workers)
        moving = parts.send + parts.receive
        making = self._costs.batch_cpu + self._costs.batch_wait
        about = "" if self._workers in self._model.trials else "an estimated "
        message = (
            f"Moving a batch between processes takes {about}{seconds(moving)} of CPU, and making "
            f"it takes {seconds(making)}."
        )
        item = finding("limit-transfer", message, transfer=moving, making=making)
        is_wide = self._work.float_images and parts.sent == 1
        advice = SPECIAL_ADVICE["smaller-images"] if is_wide else item.advice
        gain = self._gain(_scaled(0.25, "send", "receive"))
        return self._advised(item, advice, "A quarter of it would make {}", gain)
