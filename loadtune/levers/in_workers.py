"""What the levers have in common that work beneath the user's code, in workers."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from loadtune.levers.lever import Config, CostModel, Lever, Savings, Space
from loadtune.levers.sample_cache import keeps_all_work
from loadtune.pipeline.hooks import Hook
from loadtune.pipeline.keys import Request
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source
from loadtune.records.config import DEFAULT_PREFETCH, in_workers, without
from loadtune.records.findings import Finding
from loadtune.records.record import Pick, Record, WorkerGains
from loadtune.search.explain.notes import in_order

T = TypeVar("T")


class WorkerLever(Lever):
    """It needs no `allow`. Those that apply to a job are tried together, or not at all."""

    distance = 0.3
    # Whether it saves work that a loader with no workers would have too.
    saves_making = True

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

    def discount(self, savings: Savings, resources: LoaderResources, model: CostModel) -> Savings:
        """`savings` were measured without this lever. Takes out what it saves by itself."""
        return savings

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
        return [value] if (value := self.start_value(space)) else []

    def may_be_as_in(self, config: Config, space: Space) -> bool:
        is_left_out = in_workers(config) and not getattr(config, self.field)
        return not (is_left_out and self.values(config, space))

    def is_predictable(self, model: CostModel) -> bool:
        return False


def put_beneath(space: Space) -> None:
    """For a live loader, which has these levers on from its first batch and never tries them."""
    levers = [lever for lever in _worker_levers(space) if lever.field in space.offered]
    values = {lever.field: lever.start_value(space) for lever in levers}
    space.set_beneath({name: value for name, value in values.items() if value})
    space.withdraw(*values)


class LeverUsage:
    """What the levers beneath a live loader's workers have done. It outlasts what they hold."""

    def __init__(self, resources: LoaderResources, space: Space) -> None:
        self._holdings = resources
        self._space = space
        self._used: set[str] = set()
        self._findings: dict[str, Finding] = {}

    def update(self) -> None:
        for lever in _worker_levers(self._space):
            if lever.was_used(self._holdings, self._space):
                self._used.add(lever.field)
                if lever.saves_making:
                    self._space.update_facts(workers_are_faster=True)
            if (note := lever.usage(self._holdings)) is not None:
                self._findings[lever.field] = note

    def discounted(self, model: CostModel) -> CostModel:
        """A model of later epochs, in which other levers gain only what these leave to gain."""
        space = self._space
        before = self._space.facts.savings
        if before is None or not before.plain:
            return model
        savings = before
        for lever in _worker_levers(space):
            if lever.field in space.beneath:
                savings = lever.discount(savings, self._holdings, model)
        costs = replace(model.costs, batch_cpu=model.costs.batch_cpu * savings.plain / before.plain)
        return model if savings == before else CostModel(costs, space.with_savings(savings))

    def forget_findings(self) -> None:
        self._findings.clear()

    def told_in(self, record: Record) -> Record:
        """`record`, with those of the levers that have had anything to do."""
        self.update()
        findings = in_order([*record.findings, *self._findings.values()], record.work.ignore)
        record = replace(record, findings=findings)
        best = record.best
        if (config := self._with_levers(best.config)) == best.config:
            return record
        best = replace(best, config=config)
        if record.best.config == record.baseline:
            # The user's own workers were never timed without them.
            best = Pick(config=config, job_seconds=best.job_seconds)
        trials = (replace(each, config=self._with_levers(each.config)) for each in record.trials)
        return replace(record, best=best, trials=tuple(trials))

    def _with_levers(self, config: Config) -> Config:
        as_run = self._space.as_run(config)
        return without(as_run, self._space.beneath.keys() - self._used)


def _worker_levers(space: Space) -> list[WorkerLever]:
    return [lever for lever in space.levers if isinstance(lever, WorkerLever)]


class LibraryPatches(Hook):
    """Calls `patch` as a worker starts, and again whenever the dataset has imported more."""

    _modules = 0

    def patch(self) -> None:
        raise NotImplementedError

    def on_worker_start(self, source: Source) -> None:
        self._patch_new_modules()

    def around_fetch(self, source: Source, request: Request, fetch: Callable[[Request], T]) -> T:
        self._patch_new_modules()
        return fetch(request)

    def _patch_new_modules(self) -> None:
        if len(sys.modules) != self._modules:
            self.patch()
            self._modules = len(sys.modules)
