"""What a lever is: its part in the search, whether it fits a job, and how it is installed."""

from typing import Any, NamedTuple

import torch

from loadtune.pipeline.readers import Plan
from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.findings import Hazard
from loadtune.records.projection import Parts
from loadtune.search.cost_model import CostModel
from loadtune.search.lever import SearchLever
from loadtune.search.space import Space

# A lever's file finds here all that its methods take.
__all__ = ["Config", "CostModel", "Job", "Lever", "Parts", "Plan", "Space"]


class Job(NamedTuple):
    """The data, the device that batches are used on, and the one that loadtune moves them to."""

    source: Source
    trains_on: torch.device | None = None
    delivers_to: torch.device | None = None


class Lever(SearchLever):
    """The base of every lever. `records.config.ABOUT` holds its words, and its need of `allow`."""

    def fits(self, job: Job) -> bool:
        return True

    def hazard(self, batch: Any, device: torch.device | None) -> Hazard | None:
        """Why it must stay off, judging by one real batch."""
        return None

    def install(self, plan: Plan) -> Plan:
        return plan
