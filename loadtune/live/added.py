"""Makes a real job's plans, with a guard wherever reading is not where the user had it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from loadtune import levers
from loadtune.cache.decoding import DecodeCache
from loadtune.live.dataset_memo import memo_of
from loadtune.live.guards.dropped import DroppedWorkersGuard
from loadtune.live.guards.isolation import WorkerIsolation
from loadtune.live.guards.shared_state import SharedStateGuard
from loadtune.live.guards.terms import GuardTerms
from loadtune.live.guards.threads import ThreadStateGuard
from loadtune.live.transform_seeds import TransformSeeding
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.seeding import SAME_SEED
from loadtune.pipeline.source import Source
from loadtune.pipeline.switching import Pace
from loadtune.records.config import Config, readers
from loadtune.records.findings import Hazard
from loadtune.screen.tensors import plain_tensors
from loadtune.state.modes import Modes


def job_plan(
    source: Source, device: torch.device | None, config: Config, resources: LoaderResources
) -> Plan:
    """The plan for a real job's batches, with no guard."""
    plan = levers.plan_for(source, device, config, resources)
    if (cache := resources.get(DecodeCache)) is not None:
        memo_of(source.dataset).decoded = cache.store
    return plan.with_hook(TransformSeeding())


class AddedReaders:
    """Makes a loader's plans. `on_harm` hears why the user's own settings must come back."""

    def __init__(
        self,
        device: torch.device | None,
        asked: Config,
        on_harm: Callable[[Hazard], None],
        ignore: tuple[str, ...],
        resources: LoaderResources,
        piped_bytes: int = 0,
    ) -> None:
        self.device = device
        self.resources = resources
        self.terms = GuardTerms(on_harm, ignore, asked.num_workers)
        self._piped_bytes = piped_bytes
        self.pace = Pace()
        self._epoch_modes = Modes()

    def epoch_begins(self) -> None:
        """At `iter()`, which is when the user's own workers would be forked."""
        self._epoch_modes = Modes.now()

    def plan(
        self,
        source: Source,
        home: Config,
        config: Config,
        as_run: Config | None = None,
        **changes: Any,
    ) -> Plan:
        """`as_run` is `config` with any levers that are on beneath it."""
        plan = job_plan(source, self.device, as_run or config, self.resources)
        plan = replace(plan, config=config, **changes)
        terms = self.terms
        if config.num_workers and config.num_workers <= terms.own_workers:
            return replace(plan, is_asked_for=True, warns_of_seed=SAME_SEED not in terms.ignore)
        leaves_process = terms.watches_state and readers(config) > 0 and not readers(home)
        if config.num_workers:
            isolation = partial(WorkerIsolation, terms, leaves_process, plan.reader)
            piped_bytes = max(plan.piped_bytes, self._piped_bytes)
            plan = replace(plan, reader=isolation, piped_bytes=piped_bytes)
        if leaves_process:
            guard = SharedStateGuard if config.num_workers else ThreadStateGuard
            return replace(plan, reader=partial(guard, terms, plan.reader))
        drops_workers = terms.watches_state and home.num_workers > 0 and not readers(config)
        if drops_workers and not source.iterable and plain_tensors(source) is None:
            modes = self._epoch_modes if source.method == "fork" else Modes()
            return replace(plan, fetcher=partial(DroppedWorkersGuard, terms, modes, plan.fetcher))
        return plan
