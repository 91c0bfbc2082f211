"""What a live loader needs of the machine that it runs on."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.utils.data import DataLoader

from loadtune import levers
from loadtune.environment import Environment
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source, describe_work
from loadtune.records.config import Config
from loadtune.records.record import Work
from loadtune.screen.checks.static import handles_held
from loadtune.search.space import Space


class LiveEnvironment(Environment):
    """This machine, with real readers and a real dataset. The simulator overrides these."""

    def plan(
        self,
        source: Source,
        device: torch.device | None,
        config: Config,
        resources: LoaderResources,
    ) -> Plan:
        return levers.plan_for(source, device, config, resources)

    def describe_work(self, loader: DataLoader[Any], source: Source, **rest: Any) -> Work:
        return describe_work(loader, source, **rest)

    def handles_held(self, source: Source) -> Hashable:
        return handles_held(source)

    def check_batch(self, space: Space, batch: Any, device: torch.device | None) -> None:
        levers.check_batch(space, batch, device)
