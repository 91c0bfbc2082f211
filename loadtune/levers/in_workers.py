"""What the levers have in common that work beneath the user's code, in workers."""

import sys
from dataclasses import replace
from functools import partial

from loadtune.cache import disk_findings
from loadtune.levers.lever import Config, CostModel, Lever, Plan, Savings, Space
from loadtune.levers.sample_cache import keeps_all_work
from loadtune.pipeline.delay import DelayedChannel, DelayedHook
from loadtune.pipeline.hooks import Fetch, FetchHook
from loadtune.pipeline.keys import Request
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import DEFAULT_PREFETCH, in_workers, without
from loadtune.records.findings import Finding
from loadtune.records.record import WorkerGains

# A cache that has grown by more than this has changed what an epoch costs.
_GROWTH = 1.1


class WorkerLever(Lever):
    """A lever that needs no `allow`. Those that apply are tried together, or not at all."""

    distance = 0.3
    # Whether it saves work that a loader with no workers would have too.
    saves_making = True

    def install(self, plan: Plan) -> Plan:
        with_lever = self.add_to(plan)
        delay = plan.resources.delay
        if delay is None or delay.is_over:
            return with_lever
        added = with_lever.fetch_hooks[len(plan.fetch_hooks) :]
        delayed = plan.with_fetch_hooks(*(DelayedHook(hook, delay) for hook in added))
        if with_lever.channel is None or with_lever.channel is plan.channel:
            return delayed
        return replace(delayed, channel=partial(DelayedChannel, with_lever.channel, delay))

    def add_to(self, plan: Plan) -> Plan:
        """Returns `plan` with this lever's channel, or hooks that can start at any batch."""
        raise NotImplementedError

    def applies(self, config: Config, space: Space, gains: WorkerGains) -> bool:
        """Whether it has anything to do, by what was measured on a copy of the dataset."""
        raise NotImplementedError

    def start_value(self, space: Space) -> int:
        """Its value for workers that start before anything has been measured."""
        return True

    def was_used(self, resources: LoaderResources, space: Space) -> bool:
        """Whether it has had anything to do for the loader with these `resources`."""
        raise NotImplementedError

    def usage(self, resources: LoaderResources) -> Finding | None:
        """What it has done for that loader, if there is more to say."""
        return None

    def gains_left(self, resources: LoaderResources) -> WorkerGains | None:
        """What its cache would still save if it had more room."""
        return None

    def discount(self, savings: Savings, resources: LoaderResources, model: CostModel) -> Savings:
        """Takes what this lever saves out of `savings`, which were measured without it."""
        return savings

    def stop_filling(self, resources: LoaderResources) -> None:
        """Has its cache, if it has one, take no more."""

    def is_replaced_in(self, config: Config) -> bool:
        """Whether another lever of `config` leaves this one nothing to do."""
        return False

    def values(self, base: Config, space: Space) -> list[int]:
        is_usual = base.num_workers and base.prefetch_factor == DEFAULT_PREFETCH
        if (
            not is_usual
            or space.facts.gains is None
            or not self.applies(base, space, space.facts.gains)
        ):
            return []
        if self.saves_making and not base.sample_cache and keeps_all_work(space):
            # Doing the work faster in every epoch is no rival to doing it once.
            return []
        value = self.start_value(space)
        return [value] if value else []

    def permits(self, config: Config, space: Space) -> bool:
        is_left_out = in_workers(config) and not getattr(config, self.field)
        return not (is_left_out and self.values(config, space))

    def is_predictable(self, model: CostModel) -> bool:
        return False


def put_beneath(space: Space) -> None:
    """Turns the worker levers on beneath all of a live loader's workers, untried."""
    levers = [lever for lever in _worker_levers(space) if lever.field in space.offered]
    values = {lever.field: lever.start_value(space) for lever in levers}
    space.set_beneath({name: value for name, value in values.items() if value})
    space.withdraw(*values)


class LeverUsage:
    """What a live loader's levers have done and cached. It outlasts what they hold."""

    def __init__(self, resources: LoaderResources, space: Space) -> None:
        self._resources = resources
        self._space = space
        self._used: set[str] = set()
        self._findings: dict[str, Finding] = {}
        self._cached_bytes = 0
        self.gains_left = WorkerGains()

    def update(self) -> None:
        if self._resources.is_delayed:
            return
        for lever in _worker_levers(self._space):
            if lever.was_used(self._resources, self._space):
                self._used.add(lever.field)
                if lever.saves_making and not self._space.facts.workers_are_faster:
                    self._space.update_facts(workers_are_faster=True)
            if note := lever.usage(self._resources):
                self._findings[lever.field] = note
            self.gains_left = lever.gains_left(self._resources) or self.gains_left

    def findings(self) -> list[Finding]:
        resources = self._resources
        if resources.disk is not None and not resources.is_delayed and not self._findings:
            return [disk_findings.unused_finding()]
        return list(self._findings.values())

    def with_used_levers(self, config: Config) -> Config:
        """`config`, with those of the worker levers that have had anything to do."""
        return without(self._space.as_run(config), self._space.beneath.keys() - self._used)

    def has_cache_grown(self) -> bool:
        """Whether the caches have grown enough since they last did to change an epoch's cost."""
        levers = (lever for lever in self._space.levers if isinstance(lever, Lever))
        cached = sum(lever.cached_bytes(self._resources) for lever in levers)
        has_grown = cached > _GROWTH * self._cached_bytes
        self._cached_bytes = cached if has_grown else min(cached, self._cached_bytes)
        return has_grown

    def stop_filling(self) -> None:
        """Has the caches take no more, since no later epoch would read it."""
        for lever in _worker_levers(self._space):
            lever.stop_filling(self._resources)

    def drop_replaced(self, config: Config) -> bool:
        """Frees the caches that `config` has no use for. Returns whether there are any such."""
        levers = [lever for lever in _worker_levers(self._space) if lever.is_replaced_in(config)]
        for lever in levers:
            self._resources.drop(lever.field)
            if self._resources.disk is None:
                self._findings.pop(lever.field, None)
        return bool(levers)

    def discounted(self, model: CostModel) -> CostModel:
        """A model of later epochs, in which other levers gain only what these leave to gain."""
        space = self._space
        before = space.facts.savings
        if before is None or not before.plain:
            return model
        savings = before
        for lever in _worker_levers(space):
            if lever.field in space.beneath:
                savings = lever.discount(savings, self._resources, model)
        costs = replace(model.costs, batch_cpu=model.costs.batch_cpu * savings.plain / before.plain)
        return model if savings == before else CostModel(costs, space.with_savings(savings))


def _worker_levers(space: Space) -> list[WorkerLever]:
    return [lever for lever in space.levers if isinstance(lever, WorkerLever)]


class LibraryPatches(FetchHook):
    """Calls `patch` as a worker starts, and again whenever the dataset has imported more."""

    _modules = 0

    def patch(self) -> None:
        raise NotImplementedError

    def on_worker_start(self, source: Source) -> None:
        self._patch_new_modules()

    def around_fetch(self, source: Source, request: Request, fetch: Fetch) -> FetchedBatch:
        self._patch_new_modules()
        return fetch(request)

    def _patch_new_modules(self) -> None:
        if len(sys.modules) != self._modules:
            self.patch()
            self._modules = len(sys.modules)
