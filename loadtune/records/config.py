"""One set of loader settings."""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from numbers import Integral
from typing import Any, Literal, NamedTuple

from loadtune.records import units
from loadtune.records.errors import LoadtuneError

# torch's own.
DEFAULT_PREFETCH = 2
STOCK_KEYWORDS = ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers")

Part = Literal["reading", "queue", "pinning", "device", "step"]


class About(NamedTuple):
    """What any layer may know of a `Config` field. What the field does is in `levers`."""

    word: str
    acts_on: Part
    # Whether it can be had with torch's own loader.
    is_stock: bool = False
    needs_allow: bool = False


# Those that ask most of the user and the machine come first.
ABOUT = {
    "compile": About("compiled", "step", is_stock=True),
    "num_workers": About("worker", "reading", is_stock=True),
    "threads": About("thread", "reading", needs_allow=True),
    "prefetch_factor": About("prefetch", "queue", is_stock=True),
    "persistent_workers": About("persistent", "queue", is_stock=True, needs_allow=True),
    "pin_memory": About("pinned", "pinning", is_stock=True),
    "device_prefetch": About("device prefetch", "device"),
    "gather": About("gather", "reading"),
}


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


_SWITCHES = [field.name for field in fields(Config) if field.default is False]
_OURS_OFF = {name: getattr(Config, name) for name, about in ABOUT.items() if not about.is_stock}


def whole_number(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise LoadtuneError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def stock_part(config: Config) -> Config:
    """`config` without the levers that only loadtune's loader has."""
    return replace(config, **_OURS_OFF)


def is_stock(config: Config) -> bool:
    return not any(getattr(config, name) for name in _OURS_OFF)


def settings_for(config: Config, *parts: Part) -> dict[str, Any]:
    """The fields that act on these parts of a job."""
    return {name: getattr(config, name) for name, about in ABOUT.items() if about.acts_on in parts}


def needs_device(config: Config) -> bool:
    """Whether the loader must be told where batches go."""
    return any(settings_for(config, "device").values())


def changes_step(config: Config) -> bool:
    return any(settings_for(config, "step").values())


@lru_cache(maxsize=4096)
def kind_of(config: Config) -> str | None:
    """The field that decides how batches are read. None for torch's way with no workers."""
    return next((name for name, value in settings_for(config, "reading").items() if value), None)


def readers(config: Config) -> int:
    """How many workers or threads read beside the training loop."""
    return config.num_workers or config.threads


def batches_in_flight(config: Config) -> int:
    return config.num_workers * (config.prefetch_factor or 0)


def footprint(config: Config) -> tuple[int, ...]:
    """Orders settings from the fewest workers and least memory to the most."""
    return tuple(getattr(config, name) or 0 for name in ABOUT)


def loader_kwargs(config: Config) -> dict[str, Any]:
    """Keywords for the stock loader. Every key is always there, so they override old values."""
    return {name: getattr(config, name) for name in STOCK_KEYWORDS}


def label(config: Config) -> str:
    """A short name, such as "4 workers, prefetch 4, pinned"."""
    parts = [units.count(readers(config), "thread" if config.threads else "worker")]
    if config.prefetch_factor not in (None, DEFAULT_PREFETCH):
        parts.append(f"{ABOUT['prefetch_factor'].word} {config.prefetch_factor}")
    return ", ".join([*parts, *(ABOUT[name].word for name in _SWITCHES if getattr(config, name))])
