"""What the levers that change how a sample is made have in common."""

from dataclasses import replace
from functools import partial

from loadtune.cache.samples.batches import is_batchwise
from loadtune.cache.samples.dataset import BatchwiseFetcher, CachedFetcher, CacheSetup
from loadtune.cache.samples.trials.user_lines import location_of_reading
from loadtune.cache.store.memory import MemoryStore
from loadtune.levers.lever import Config, CostModel, Job, Lever, Plan, Savings, Space
from loadtune.pipeline.channels.channel import PIPED_BYTES, Channel
from loadtune.records.config import DEFAULT_PREFETCH, reading_field
from loadtune.records.findings import Finding
from loadtune.screen.tensors import plain_tensors
from loadtune.search.explain.uncached import located

# Round figures: stacking samples into fresh memory.
_COLLATED_BYTES_PER_SECOND = 3e9
_COLLATING_SECONDS = 3e-6


class SampleLever(Lever):
    """A lever that acts inside a sample. It is offered where the cache trial gave the same bits."""

    is_base = True

    def why_not(self, job: Job) -> str | None:
        source = job.source
        if source.iterable:
            return located(
                "an iterable dataset has no index", location_of_reading(source.dataset, "__iter__")
            )
        return (
            "the samples are tensors in memory already"
            if plain_tensors(source) is not None
            else None
        )

    def objection(self, config: Config, space: Space, headroom: float) -> Finding | None:
        return space.stateful_finding()

    def builds_on(self, base: Config, space: Space) -> bool:
        """Whether it is worth adding to `base`."""
        # Queues of other depths would multiply the candidates for little.
        is_usual = base.prefetch_factor in (None, DEFAULT_PREFETCH)
        is_usual = is_usual and reading_field(base) in (None, "num_workers", "threads")
        return (
            is_usual
            and space.facts.savings is not None
            and not self.why_not_with(base, space.facts.savings)
        )


def with_cached_fetcher(plan: Plan, store: MemoryStore | None, finishes: bool) -> Plan:
    """Has `plan` read through `store`; and if it `finishes` images later, leave them as bytes."""
    resources = plan.resources
    lessons = (resources.savings or Savings()).lessons
    make = partial(CacheSetup, lessons, store, finishes, checks_hits=not resources.is_trial)
    setup = resources.get_or_make((CacheSetup, store, finishes), make)
    kind = BatchwiseFetcher if is_batchwise(plan.source) else CachedFetcher
    return replace(plan, fetcher=partial(kind, setup), channel=partial(Channel, PIPED_BYTES))


def collating_seconds(model: CostModel) -> float:
    work = model.work
    seconds = (work.batch_bytes or 0) / _COLLATED_BYTES_PER_SECOND
    return min(seconds + (work.batch_size or 1) * _COLLATING_SECONDS, model.costs.batch_cpu / 2)


def for_a_batch(seconds: float, savings: Savings, model: CostModel) -> float:
    """Scales a time for one sample in the cache trial to a batch, as whole batches were timed."""
    reading = model.costs.batch_cpu - collating_seconds(model)
    return reading * seconds / max(savings.plain, 1e-7)
