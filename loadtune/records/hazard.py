"""A finding, together with the settings that it rules out."""

from dataclasses import dataclass

from loadtune.records.config import Config
from loadtune.records.findings import Finding


@dataclass(frozen=True)
class Hazard:
    finding: Finding
    min_workers: int = 0
    max_workers: int | None = None
    persistent: bool = True
    threads: bool = True
    pin_memory: bool = True
    # False where the settings are only unproven or wasteful: the user's own then stand.
    harmful: bool = True

    def covers(self, config: Config) -> bool:
        return (
            config.num_workers < self.min_workers
            or (self.max_workers is not None and config.num_workers > self.max_workers)
            or (config.persistent_workers and not self.persistent)
            or (config.threads > 0 and not self.threads)
            or (config.pin_memory and not self.pin_memory)
        )
