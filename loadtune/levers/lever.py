"""What a lever is: its part in the search, whether it fits a job, and how it is installed."""

from typing import Any, NamedTuple

import torch

from loadtune.cache.store.entries import Lookups
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.findings import Hazard
from loadtune.records.projection import BatchCosts
from loadtune.records.record import Savings
from loadtune.search.lever import SearchLever
from loadtune.search.model.cost_model import CostModel
from loadtune.search.space import Space

# A lever's file finds here all that its methods take.
__all__ = ["BatchCosts", "Config", "CostModel", "Job", "Lever", "Plan", "Savings", "Space"]


class Job(NamedTuple):
    """The data, the device that batches are used on, and the one that loadtune moves them to."""

    source: Source
    trains_on: torch.device | None = None
    delivers_to: torch.device | None = None
    # Whether the next epoch's keys can be worked out from the sampler.
    is_foreseeable: bool = False
    # Whether ranks take turns at the same samples.
    is_sharded: bool = False


class Lever(SearchLever):
    """The base of every lever. `records.config.ABOUT` holds its words, and its need of `allow`."""

    # Whether a live loader turns it on by prediction, beneath whatever it is trying.
    is_base = False

    def fits(self, job: Job) -> bool:
        return self.why_not(job) is None

    def why_not(self, job: Job) -> str | None:
        """Why it does not fit, where a user who asks for it should be told."""
        return None

    def why_not_with(self, config: Config, savings: Savings) -> str | None:
        """Why it does not fit, given the other settings and the cache trial."""
        return None

    def hazard(self, batch: Any, device: torch.device | None) -> Hazard | None:
        """Why it must stay off, judging by one real batch."""
        return None

    def is_on(self, plan: Plan) -> bool:
        return bool(getattr(plan.config, self.field))

    def install(self, plan: Plan) -> Plan:
        """Returns `plan`, with this lever's reader, fetcher, channel or hooks."""
        return plan

    def cached_bytes(self, resources: LoaderResources) -> int:
        """What it has cached for the loader with these `resources`."""
        return 0

    def lookups(self, resources: LoaderResources) -> Lookups:
        """The hits and misses of its cache for that loader. It takes no lock."""
        return Lookups()
