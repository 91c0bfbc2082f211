"""`fast_kernels`: workers run faster versions of some library calls, with identical output."""

import multiprocessing
from collections.abc import Set
from dataclasses import replace
from functools import partial
from typing import Any

from loadtune import kernels
from loadtune.levers.in_workers import LibraryPatches, WorkerLever
from loadtune.levers.lever import BatchCosts, Config, CostModel, Plan, Savings, Space
from loadtune.pipeline.resources import LoaderResources
from loadtune.records.record import WorkerGains
from loadtune.system.process import patching

# Measured: what kernels leave of the time that turning an image into normalised floats takes.
_TAIL_SHARE = 0.25


class FastKernels(WorkerLever):
    """Patches in kernels. A worker compiles one once the library's own call has cost as much."""

    field = "fast_kernels"

    def applies(self, config: Config, space: Space, gains: WorkerGains) -> bool:
        return gains.kernels_save > 0

    def add_to(self, plan: Plan) -> Plan:
        resources = plan.resources
        # A flag for each kernel, which a worker sets once it has had a use for it.
        wanted = resources.get_or_make(
            self.field, partial(multiprocessing.RawArray, "B", len(kernels.NAMES))
        )
        names = _names(wanted) | set(resources.gains.kernels if resources.gains else ())
        if plan.source.method == "fork":
            # Workers inherit them, and so do not compile again in each epoch.
            kernels.prepare(names)
            patching.list_modules()
        return plan.with_fetch_hooks(_Kernels(wanted, names))

    def was_used(self, resources: LoaderResources, space: Space) -> bool:
        wanted = resources.get(self.field)
        return wanted is not None and bool(_names(wanted))

    def discount(self, savings: Savings, resources: LoaderResources, model: CostModel) -> Savings:
        if savings.tail is None:
            return savings
        if model.work.device == "cpu":
            return replace(savings, tail=None, why_not_finished="workers finish images as quickly")
        return replace(savings, tail=_TAIL_SHARE * savings.tail)

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        gains = model.gains
        saved = gains.share(gains.kernels_save) * model.costs.batch_cpu
        return parts._replace(
            cpu=max(parts.cpu - saved, parts.cpu / 2),
            hit_cpu=max(parts.hit_cpu - saved, parts.hit_cpu / 2),
            setup=parts.setup + gains.compiling,
        )


class _Kernels(LibraryPatches):
    """Starts with the kernels in `names`, and sets the flag of each other that proves of use."""

    def __init__(self, wanted: Any, names: Set[str]) -> None:
        self._wanted = wanted
        self._names = names

    def patch(self) -> None:
        kernels.install(self._note_wanted)
        kernels.prepare(self._names)

    def _note_wanted(self, name: str) -> None:
        self._wanted[kernels.NAMES.index(name)] = 1


def _names(wanted: Any) -> set[str]:
    return {name for name, is_set in zip(kernels.NAMES, wanted, strict=True) if is_set}
