"""Measures which PyTorch DataLoader settings are fastest on this machine, and says why."""

import importlib as _importlib
import typing as _typing

from loadtune.records.version import __version__

if _typing.TYPE_CHECKING:
    from loadtune.api import autotune
    from loadtune.live.dataloader import DataLoader
    from loadtune.records.config import Config
    from loadtune.records.errors import LoadtuneError
    from loadtune.records.findings import Finding
    from loadtune.result import Result

__all__ = ["Config", "DataLoader", "Finding", "LoadtuneError", "Result", "__version__", "autotune"]

# Loaded on first use, so that `loadtune --help` needs no torch.
_HOMES = {
    "autotune": "loadtune.api",
    "DataLoader": "loadtune.live.dataloader",
    "Config": "loadtune.records.config",
    "LoadtuneError": "loadtune.records.errors",
    "Finding": "loadtune.records.findings",
    "Result": "loadtune.result",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'loadtune' has no attribute {name!r}")
    return getattr(_importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
