"""What tuning needs of the machine that it runs on."""

from collections.abc import Sequence
from typing import Any

from loadtune.pipeline.source import Source
from loadtune.records.record import Gpu, Machine
from loadtune.screen.screening import Screening, ScreenOptions
from loadtune.system.machine import look_at_machine


class Environment:
    """This machine. `autotune` and the live loader each add their readers to it.

    A simulated machine overrides these methods, and supplies its clock to `system.clock`.
    """

    def machine(
        self,
        start_method: str,
        *,
        local_ranks: int | None = None,
        core_sharers: int | None = None,
        gpu: Gpu | None = None,
    ) -> Machine:
        return look_at_machine(
            start_method, local_ranks=local_ranks, core_sharers=core_sharers, gpu=gpu
        )

    def start_screen(
        self, source: Source, keys: Sequence[Any], options: ScreenOptions, seconds: float
    ) -> Screening:
        return Screening(source, keys, options, seconds)
