"""A loader's arguments beyond torch's, and what follows from them before any batch is read."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from loadtune.live.environment import LiveEnvironment
from loadtune.pipeline.delay import Delay
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source, settings_of
from loadtune.records.config import FIELD_TRAITS, UNCHANGING, Config, is_allowed, without
from loadtune.records.options import DiskOptions
from loadtune.records.record import Machine, Record, Savings, Work
from loadtune.report.wording import errors
from loadtune.system.accelerator import devices
from loadtune.system.accelerator.gpu import look_at_gpu


class Fallback(NamedTuple):
    """What a loader needs of a result, beside its settings."""

    # The user's own settings.
    asked: Config
    # The settings that the result found unsafe.
    unsafe: Config | None
    batch_seconds: float
    # The best settings that need no promise about the dataset.
    plain: Config

    @classmethod
    def of(cls, record: Record) -> "Fallback":
        stock = record.stock.config
        return cls(
            asked=record.baseline,
            unsafe=record.baseline if errors(record) else None,
            batch_seconds=record.costs.batch_cpu + record.costs.batch_wait if record.costs else 0.0,
            plain=without(stock, levers_on_trust(stock, record)),
        )


def levers_on_trust(config: Config, record: Record) -> list[str]:
    """The levers that only the user's promise of an unchanging dataset has allowed."""
    allow = record.work.allow
    others = [word for word in allow if word != UNCHANGING]
    added = [
        name
        for name in FIELD_TRAITS
        if getattr(config, name) and not getattr(record.baseline, name)
    ]
    return [name for name in added if is_allowed(name, allow) and not is_allowed(name, others)]


def is_turned_off() -> bool:
    return os.environ.get("LOADTUNE_OFF", "").strip().lower() not in ("", "0", "false", "no")


class Survey(NamedTuple):
    """A loader's work, its machine and the user's settings."""

    work: Work
    machine: Machine
    baseline: Config


@dataclass(frozen=True)
class Options:
    """The keywords that loadtune adds to DataLoader, once they have been checked."""

    # The settings of a loader that never tunes.
    fixed: Config | None = None
    allow: tuple[str, ...] = ()
    device: torch.device | None = None
    epochs: int | None = None
    steps: int | None = None
    ignore: tuple[str, ...] = ()
    max_cache: int | None = None
    max_workers: int | None = None
    disk: DiskOptions | None = None
    # Set where `fixed` comes from a result, and not from the user.
    fallback: Fallback | None = None
    # Set where that result has tried its cache on this very dataset.
    savings: Savings | None = None
    # Set where the user's own settings are to be timed before anything is sped up.
    delay: Delay | None = None

    @property
    def is_live(self) -> bool:
        """Whether the loader tunes itself."""
        return self.fixed is None and not is_turned_off()

    def resources(self) -> LoaderResources:
        """What a loader with these options holds before its first epoch."""
        disk = None if is_turned_off() else self.disk
        return LoaderResources(
            self.savings,
            max_cache=self.max_cache,
            disk=disk,
            has_one_epoch=self.epochs == 1,
            delay=self.delay,
        )

    def survey(
        self, loader: DataLoader[Any], source: Source, environment: LiveEnvironment
    ) -> Survey:
        work = environment.describe_work(
            loader,
            source,
            epochs=self.epochs,
            steps=self.steps,
            allow=self.allow,
            ignore=self.ignore,
            max_cache=self.max_cache,
            **(self.disk._asdict() if self.disk else {}),
            max_workers=self.max_workers,
            device=str(self.device or devices.CPU),
            has_step=True,
        )
        # Naming a GPU starts CUDA, so it is named only once the program has done that itself.
        gpu = None
        if torch.cuda.is_initialized():
            gpu = look_at_gpu(self.device or torch.device("cuda"), None, None)
        machine = environment.machine(source.method, gpu=gpu)
        return Survey(work, machine, self.fixed or settings_of(loader))
