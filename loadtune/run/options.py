"""What the user asked of `loadtune run`."""

from dataclasses import dataclass

from loadtune.records.options import DiskOptions


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The flags that bear on the script's loaders. From `allow` on, they are a live loader's."""

    tune: bool
    max_batches: int | None
    every: float | None
    allow: tuple[str, ...]
    epochs: int | None
    steps: int | None
    ignore: tuple[str, ...]
    max_cache: int | None
    max_workers: int | None
    disk: DiskOptions | None = None
