"""One set of loader settings."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from loadtune.records.errors import LoadtuneError

DEFAULT_PREFETCH = 2
_SWITCHES = ("pin_memory", "persistent_workers", "compile", "gather", "device_prefetch")


@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings for a loader. The defaults are torch's.

    At 0 workers, the settings that only workers take are dropped.
    """

    num_workers: int = 0
    prefetch_factor: int | None = None
    pin_memory: bool = False
    persistent_workers: bool = False
    compile: bool = False
    threads: int = 0
    gather: bool = False
    device_prefetch: bool = False

    def __post_init__(self) -> None:
        workers = whole_number("num_workers", self.num_workers, least=0)
        threads = whole_number("threads", self.threads, least=0)
        prefetch = DEFAULT_PREFETCH
        if self.prefetch_factor is not None:
            prefetch = whole_number("prefetch_factor", self.prefetch_factor, least=1)
        if workers and threads:
            raise LoadtuneError("Config takes num_workers or threads, not both. Set one to 0.")
        for name in _SWITCHES:
            if getattr(self, name) not in (True, False):
                raise LoadtuneError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        tidy: dict[str, Any] = {name: bool(getattr(self, name)) for name in _SWITCHES}
        tidy.update(num_workers=workers, threads=threads, prefetch_factor=prefetch)
        if not workers:
            tidy.update(prefetch_factor=None, persistent_workers=False)
        for name, value in tidy.items():
            object.__setattr__(self, name, value)


def whole_number(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise LoadtuneError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def stock_part(config: Config) -> Config:
    """`config` without the levers that only loadtune's loader has."""
    return replace(config, threads=0, gather=False, device_prefetch=False)


def is_stock(config: Config) -> bool:
    return config == stock_part(config)


def needs_device(config: Config) -> bool:
    """Whether the loader must be told where batches go."""
    return config.device_prefetch


def reading_part(config: Config) -> Config:
    """`config` without what happens once a batch has reached the loop."""
    return replace(config, compile=False, device_prefetch=False)


def readers(config: Config) -> int:
    """How many workers or threads read beside the training loop."""
    return config.num_workers or config.threads


def batches_in_flight(config: Config) -> int:
    return config.num_workers * (config.prefetch_factor or 0)


def footprint(config: Config) -> tuple[int, ...]:
    """Orders settings from the fewest workers and least memory to the most."""
    return (
        config.compile,
        config.num_workers,
        config.threads,
        batches_in_flight(config),
        config.persistent_workers,
        config.pin_memory,
        config.device_prefetch,
        config.gather,
    )


def loader_kwargs(config: Config) -> dict[str, Any]:
    """Keywords for the stock loader. Every key is always there, so they override old values."""
    return {
        "num_workers": config.num_workers,
        "prefetch_factor": config.prefetch_factor,
        "pin_memory": config.pin_memory,
        "persistent_workers": config.persistent_workers,
    }


def label(config: Config) -> str:
    """A short name, such as "4 workers, prefetch 4, pinned"."""
    noun = "thread" if config.threads else "worker"
    parts = [f"{readers(config)} {noun}{'' if readers(config) == 1 else 's'}"]
    if config.prefetch_factor not in (None, DEFAULT_PREFETCH):
        parts.append(f"prefetch {config.prefetch_factor}")
    words = ("pinned", "persistent", "compiled", "gather", "device prefetch")
    parts += [word for name, word in zip(_SWITCHES, words, strict=True) if getattr(config, name)]
    return ", ".join(parts)
