"""One set of loader settings."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from loadtune.records import units
from loadtune.records.errors import LoadtuneError

# torch's own.
DEFAULT_PREFETCH = 2
STOCK_KEYWORDS = ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers")

Part = Literal["reading", "making", "queue", "pinning", "device", "step"]
COMPILE_MODES = ("cudagraphs", "reduce-overhead")
# The word in `allow` by which the user promises that the dataset and its files do not change.
UNCHANGING = "sample_cache"


class FieldTraits(NamedTuple):
    """The traits of a `Config` field that any layer may know. What it does is in `levers`."""

    # Its name in reports.
    word: str
    acts_on: Part
    # Whether it can be had with torch's own loader.
    is_stock: bool = False
    # Any one of these in `allow` lets loadtune choose it. With none, it is always allowed.
    allowed_by: tuple[str, ...] = ()
    # Where the loader must deliver its batches.
    needs: Literal["", "device", "CUDA device"] = ""
    # Whether it changes only what workers do beneath the user's code.
    in_workers: bool = False


# Those that ask most of the user and the machine come first, which `footprint` relies on.
FIELD_TRAITS = {
    "compile": FieldTraits("compiled", "step", is_stock=True),
    "compile_mode": FieldTraits("CUDA graphs", "step", is_stock=True, allowed_by=("cuda_graphs",)),
    "channels_last": FieldTraits(
        "channels last", "step", is_stock=True, allowed_by=("channels_last",)
    ),
    "sample_cache": FieldTraits("cached", "making", allowed_by=(UNCHANGING,)),
    "resident": FieldTraits("resident", "reading", allowed_by=(UNCHANGING,), needs="CUDA device"),
    "num_workers": FieldTraits("worker", "reading", is_stock=True),
    "threads": FieldTraits("thread", "reading", allowed_by=("threads",)),
    "prefetch_factor": FieldTraits("prefetch", "queue", is_stock=True),
    "persistent_workers": FieldTraits(
        "persistent", "queue", is_stock=True, allowed_by=("persistent_workers", UNCHANGING)
    ),
    "pin_memory": FieldTraits("pinned", "pinning", is_stock=True),
    "device_prefetch": FieldTraits("device prefetch", "device", needs="CUDA device"),
    "finish_on_device": FieldTraits("as uint8", "making", needs="device"),
    "across_epochs": FieldTraits("across epochs", "queue"),
    "gather": FieldTraits("gather", "reading"),
    "decode_cache": FieldTraits("decode cache", "making", in_workers=True),
    "fast_kernels": FieldTraits("fast kernels", "making", in_workers=True),
    "reuse_buffers": FieldTraits("reused buffers", "making", in_workers=True),
}


if TYPE_CHECKING:

    class Size(int):
        """Tells a type checker that a field takes text too, and always reads as an `int`."""

        def __get__(self, instance: object, owner: object) -> int: ...

        def __set__(self, instance: object, value: int | str) -> None: ...

else:
    Size = int

_NO_CACHE = Size(0)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings for a loader. The defaults are torch's.

    `sample_cache` and `decode_cache` are sizes: text such as "4GB", or a number of bytes.
    At 0 workers, the settings that only workers take are dropped. So is a mode with no `compile`.
    """

    num_workers: int = 0
    prefetch_factor: int | None = None
    pin_memory: bool = False
    persistent_workers: bool = False
    compile: bool = False
    threads: int = 0
    gather: bool = False
    device_prefetch: bool = False
    sample_cache: Size = _NO_CACHE
    finish_on_device: bool = False
    across_epochs: bool = False
    resident: bool = False
    compile_mode: str | None = None
    channels_last: bool = False
    reuse_buffers: bool = False
    decode_cache: Size = _NO_CACHE
    fast_kernels: bool = False

    def __post_init__(self) -> None:
        tidy: dict[str, object] = {
            name: whole_number(name, getattr(self, name), least=0) for name in _COUNTS
        }
        for name in SIZES:
            tidy[name] = units.size_in_bytes(name, getattr(self, name))
        tidy["prefetch_factor"] = DEFAULT_PREFETCH
        if self.prefetch_factor is not None:
            tidy["prefetch_factor"] = whole_number("prefetch_factor", self.prefetch_factor, least=1)
        if self.num_workers and self.threads:
            raise LoadtuneError("Config takes num_workers or threads, not both. Set one to 0.")
        for name in _SWITCHES:
            value = getattr(self, name)
            if value not in (True, False):
                raise LoadtuneError(f"{name} must be True or False, not {value!r}.")
            tidy[name] = bool(value)
        if self.compile_mode is not None and self.compile_mode not in COMPILE_MODES:
            modes = ", ".join(map(repr, COMPILE_MODES))
            raise LoadtuneError(f"compile_mode must be {modes} or None, not {self.compile_mode!r}.")
        if not self.num_workers:
            tidy.update(prefetch_factor=None, persistent_workers=False)
            tidy.update({name: getattr(Config, name) for name in IN_WORKERS})
        if not self.compile:
            tidy.update(compile_mode=None)
        # The class is frozen, so its fields cannot be assigned to.
        vars(self).update(tidy)

    def __repr__(self) -> str:
        arguments = (argument_code(name, value) for name, value in vars(self).items())
        return f"Config({', '.join(arguments)})"

    def __setstate__(self, state: dict[str, object]) -> None:
        """Gives the default to any field that was added after the config was pickled."""
        vars(self).update(vars(Config()) | state)


_COUNTS = ("num_workers", "threads")
SIZES = ("sample_cache", "decode_cache")
IN_WORKERS = tuple(name for name, traits in FIELD_TRAITS.items() if traits.in_workers)
_SWITCHES = [field.name for field in fields(Config) if field.default is False]
_OURS_OFF = {
    name: getattr(Config, name) for name, traits in FIELD_TRAITS.items() if not traits.is_stock
}
_MAKING = [name for name, traits in FIELD_TRAITS.items() if traits.acts_on == "making"]
# In a label, these are told by their numbers.
_NUMBERED = ("num_workers", "threads", "prefetch_factor")


def whole_number(name: str, value: object, *, least: int) -> int:
    """Checks the argument `name`, which may be any kind of integer, and returns it as an `int`."""
    if type(value) is int and value >= least:
        return value
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise LoadtuneError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def argument_code(name: str, value: Any) -> str:
    """One keyword argument of `Config` as Python code, such as `sample_cache="510MB"`."""
    code = units.size_code(value) if name in SIZES else repr(value)
    return f"{name}={code}"


def stock_part(config: Config) -> Config:
    """`config` without the levers that only loadtune's loader has."""
    return replace(config, **_OURS_OFF)


def is_stock(config: Config) -> bool:
    """Whether torch's own loader can run `config`."""
    return not any(getattr(config, name) for name in _OURS_OFF)


def settings_for(config: Config, *parts: Part) -> dict[str, Any]:
    """The fields that act on these parts of a job."""
    return {
        name: getattr(config, name)
        for name, traits in FIELD_TRAITS.items()
        if traits.acts_on in parts
    }


def needs_device(config: Config) -> bool:
    """Whether the loader must be told where batches go."""
    return any(getattr(config, name) for name, traits in FIELD_TRAITS.items() if traits.needs)


def without(config: Config, names: Iterable[str]) -> Config:
    """`config` with these fields at their defaults."""
    return replace(config, **{name: getattr(Config, name) for name in names})


def changes_sample_cost(config: Config) -> bool:
    """Whether a sample costs something other than what the user's own code does."""
    return any(getattr(config, name) for name in _MAKING)


def in_workers(config: Config) -> dict[str, Any]:
    """The levers that are on beneath the user's code, with their values."""
    return {name: getattr(config, name) for name in IN_WORKERS if getattr(config, name)}


def sends_as_torch(config: Config) -> bool:
    """Whether each tensor from a worker takes a descriptor, and room in /dev/shm."""
    return not config.reuse_buffers


def trial_group(config: Config) -> tuple[str | None, bool]:
    """The key of the configs that read and make batches alike. Trials tell of their own only."""
    return reading_field(config), changes_sample_cost(config)


def is_allowed(name: str, allow: Iterable[str]) -> bool:
    """Whether loadtune may choose the field `name`, given the user's `allow`."""
    words = FIELD_TRAITS[name].allowed_by
    return not words or any(word in words for word in allow)


def changes_step(config: Config) -> bool:
    return any(settings_for(config, "step").values())


@lru_cache(maxsize=4096)
def reading_field(config: Config) -> str | None:
    """The field that decides how batches are read. None for torch's way with no workers."""
    return next((name for name, value in settings_for(config, "reading").items() if value), None)


def readers(config: Config) -> int:
    """How many workers or threads read beside the training loop."""
    return config.num_workers or config.threads


def batches_in_flight(config: Config) -> int:
    return config.num_workers * (config.prefetch_factor or 0)


def footprint(config: Config) -> tuple[int, ...]:
    """Orders settings from the fewest workers and least memory to the most."""
    values = ((name, getattr(config, name)) for name in FIELD_TRAITS)
    return tuple((value or 0) if name in _NUMBERED else bool(value) for name, value in values)


def loader_kwargs(config: Config) -> dict[str, Any]:
    """Keywords for the stock loader. Every key is always there, so they override old values."""
    return {name: getattr(config, name) for name in STOCK_KEYWORDS}


def label(config: Config) -> str:
    """A short name, such as "4 workers, prefetch 4, pinned"."""
    parts = [units.count(readers(config), "thread" if config.threads else "worker")]
    if config.prefetch_factor not in (None, DEFAULT_PREFETCH):
        parts.append(f"{FIELD_TRAITS['prefetch_factor'].word} {config.prefetch_factor}")
    others = (name for name, value in vars(config).items() if value and name not in _NUMBERED)
    return ", ".join([*parts, *(FIELD_TRAITS[name].word for name in others)])
