"""What the levers that rewire a sample have in common."""

from dataclasses import replace
from functools import partial

from loadtune.cache.samples.batches import is_batchwise
from loadtune.cache.samples.dataset import BatchwiseFetcher, CachedFetcher, CacheSetup
from loadtune.cache.store.memory import Store
from loadtune.cache.transforms.user_lines import place_of_reading
from loadtune.levers.lever import Config, CostModel, Job, Lever, Plan, Savings, Space
from loadtune.pipeline.channels.channel import PIPED_BYTES
from loadtune.records.config import DEFAULT_PREFETCH, kind_of
from loadtune.records.findings import Finding
from loadtune.screen.tensors import plain_tensors
from loadtune.search.explain.uncached import IN_MEMORY, NO_INDEX, located

# Round figures: stacking samples into fresh memory.
_COLLATED_BYTES_PER_SECOND = 3e9
_COLLATING_SECONDS = 3e-6


class RewiringLever(Lever):
    """It is offered only where a rehearsal has shown the same bits."""

    is_standing = True

    def why_not(self, job: Job) -> str | None:
        source = job.source
        if source.iterable:
            return located(NO_INDEX, place_of_reading(source.dataset, "__iter__"))
        return IN_MEMORY if plain_tensors(source) is not None else None

    def objection(self, config: Config, space: Space, headroom: float) -> Finding | None:
        return space.stateful_finding()

    def builds_on(self, base: Config, space: Space) -> bool:
        """Leaves out queues of other depths, which would multiply the candidates for little."""
        is_usual = base.prefetch_factor in (None, DEFAULT_PREFETCH)
        is_usual = is_usual and kind_of(base) in (None, "num_workers", "threads")
        return (
            is_usual
            and space.facts.savings is not None
            and not self.why_not_with(base, space.facts.savings)
        )


def rewired(plan: Plan, store: Store | None, finishes: bool) -> Plan:
    resources = plan.resources
    lessons = (resources.savings or Savings()).lessons
    make = partial(CacheSetup, lessons, store, finishes, remakes=not resources.is_trial)
    setup = resources.kept((CacheSetup, store, finishes), make)
    fetcher = partial(BatchwiseFetcher if is_batchwise(plan.source) else CachedFetcher, setup)
    plan = replace(plan, fetcher=fetcher)
    return replace(plan, finishes=finishes, piped_bytes=PIPED_BYTES)


def collating_seconds(model: CostModel) -> float:
    work = model.work
    seconds = (work.batch_bytes or 0) / _COLLATED_BYTES_PER_SECOND
    return min(seconds + (work.batch_size or 1) * _COLLATING_SECONDS, model.costs.batch_cpu / 2)


def for_a_batch(seconds: float, savings: Savings, model: CostModel) -> float:
    """The rehearsal's few samples give the share. The cost of whole batches gives the size."""
    reading = model.costs.batch_cpu - collating_seconds(model)
    return reading * seconds / max(savings.plain, 1e-7)
