"""Finds how many of each transform's last steps a lookup table can replace, and what that saves."""

from typing import Any, NamedTuple

import torch

from loadtune.cache.samples.transforms import lookup_table
from loadtune.cache.samples.transforms.chains import Chain
from loadtune.cache.samples.transforms.cuts import TransformCuts
from loadtune.cache.samples.transforms.lookup_table import ImageFormat
from loadtune.cache.samples.trials.steps import watch_of
from loadtune.system.clock import thread_time


class StepInput(NamedTuple):
    """An 8-bit image that a step was given."""

    image_format: ImageFormat
    pixels: torch.Tensor


class TableSavings(NamedTuple):
    """The time of the steps that tables replace, the tables' own, and the bytes not sent."""

    step_seconds: float
    table_seconds: float
    saved_bytes: float


class TableFinder:
    """Tries tables on each call of a transform that it is shown."""

    def __init__(self, cuts: TransformCuts) -> None:
        self._cuts = cuts
        # By signature: the first step that a table replaces, or None if none can.
        self._starts: dict[str, int | None] = {}
        # For each call that a table could end, with its chain's signature.
        self._savings: list[tuple[str, TableSavings]] = []

    def starts(self) -> dict[str, int]:
        """The first step that a table replaces, for each transform that can have one."""
        return {
            signature: start
            for signature, start in self._starts.items()
            if start is not None and signature not in self._cuts.uncuttable
        }

    def mean_savings(self, samples: int) -> TableSavings:
        """For one of the `samples` that were read, with the tables that are still in the cuts."""
        used = [each for signature, each in self._savings if signature in self._cuts.table_starts]
        return TableSavings(
            step_seconds=sum(each.step_seconds for each in used) / samples,
            table_seconds=sum(each.table_seconds for each in used) / samples,
            saved_bytes=sum(each.saved_bytes for each in used) / samples,
        )

    def add_call(
        self, chain: Chain, inputs: dict[int, StepInput], seconds: list[float], output: Any
    ) -> None:
        """Checks and times the table on one call. `inputs` and `seconds` are by step."""
        if chain.signature not in self._starts:
            self._starts[chain.signature] = self._earliest_start(chain, inputs, output)
        start = self._starts[chain.signature]
        if start is None or start not in inputs:
            return
        image_format, pixels = inputs[start]
        table = chain.tables.get(image_format)
        if table is None:
            table = self._cuts.make_table(chain, start, image_format)
        if table is None:
            return
        began = thread_time()
        lookup_table.look_up(pixels[None], table)
        table_seconds = thread_time() - began
        savings = TableSavings(sum(seconds[start:]), table_seconds, output.nbytes - pixels.nbytes)
        self._savings.append((chain.signature, savings))
        if not lookup_table.reproduces(table, pixels, output):
            self._starts[chain.signature] = None

    def _earliest_start(
        self, chain: Chain, inputs: dict[int, StepInput], output: Any
    ) -> int | None:
        if not lookup_table.is_float(output):
            return None
        earliest = None
        for start in sorted(inputs, reverse=True):
            image_format = inputs[start].image_format
            watch = watch_of(chain.steps[start:])
            with self._cuts.draws.tracing_calls():
                table = self._cuts.make_table(chain, start, image_format)
            if table is None or watch.changes():
                break
            earliest = start
            chain.tables[image_format] = table
        return earliest
