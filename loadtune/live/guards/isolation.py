"""Keeps added workers away from the job's files, descriptors and random draws."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from loadtune.live.guards.terms import GuardTerms
from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.keys import Request
from loadtune.pipeline.readers import MakeReader, Plan, ReaderWrapper
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.findings import Hazard, finding, stay_in_process
from loadtune.state.files.guard import (
    EnteredGuard,
    FileGuard,
    GuardAddress,
    WriteStopped,
    enter_guard,
)
from loadtune.state.files.seccomp import Reads
from loadtune.state.graph.walk import Graph
from loadtune.state.inputs import reads_to_report
from loadtune.state.transforms import transform_generators
from loadtune.system import limits
from loadtune.system.clock import perf_counter
from loadtune.system.process import descriptors
from loadtune.system.rng import derive_seed
from loadtune.system.snapshot import generator_digest, seed_generator

# Rules of thumb: room for the script's next files; and the share of time that counting may take.
_SPARE_DESCRIPTORS = 16
_COUNTING_SHARE = 0.005


class WorkerIsolation(ReaderWrapper):
    """Workers that are stopped before they change a file, and that give way when the script comes
    to need their descriptors. With `reports_reads`, they hear of the files that C code reads."""

    def __init__(
        self, terms: GuardTerms, reports_reads: bool, make: MakeReader, plan: Plan, seed: Any
    ) -> None:
        self._terms = terms
        self._next_count = 0.0
        # The loop may still need a temporary file that a sample names.
        self._guard = FileGuard(is_on=terms.guards_files, deletes_made=False)
        address = self._guard.address
        fetcher = partial(_IsolatedFetcher, plan.fetcher, address, reports_reads)
        try:
            self.inner = make(replace(plan, fetcher=fetcher), seed)
        except BaseException:
            self._guard.close()
            raise

    def take(self, seconds: float) -> Any:
        self._count_descriptors()
        try:
            return self.inner.take(seconds)
        except StopIteration:
            raise
        except Exception:
            self._report_stopped_write()
            raise

    def close(self, grace: float = 0.0) -> None:
        try:
            self.inner.close(grace)
        finally:
            self._guard.close()

    def _report_stopped_write(self) -> None:
        try:
            self._guard.raise_if_stopped()
        except WriteStopped as stopped:
            most = self._terms.own_workers
            hazard = Hazard(stopped.finding, 0, most, ("threads",), harmful=False)
            self._terms.on_harm(hazard)

    def _count_descriptors(self) -> None:
        if (now := perf_counter()) > self._next_count:
            free = limits.descriptors_free()
            self._next_count = now + (perf_counter() - now) / _COUNTING_SHARE
            if free is not None and free < _SPARE_DESCRIPTORS + 2 * len(self.pids):
                message = f"Only {free} file descriptors were left for the script."
                self._terms.on_harm(
                    stay_in_process(finding("descriptor-limit", message, free=free))
                )
                self._next_count = math.inf


class _IsolatedFetcher(Fetcher):
    """In a worker, it lets go of what the script may want closed or unlocked. It also reseeds the
    generators that `worker_init_fn` has not, which the screen misses if they are seldom used."""

    def __init__(
        self,
        make: Callable[[Source, bool], Fetcher],
        address: GuardAddress | None,
        reports_reads: bool,
        source: Source,
        alone: bool,
    ) -> None:
        self.source = source
        self._inner = make(source, alone)
        self._address = address
        self._reports_reads = reports_reads
        self._guard: EnteredGuard | None = None
        self._inherited = descriptors.awaited_elsewhere() if source.method == "fork" else set()

    def enter_worker(self, worker: int) -> None:
        descriptors.let_go(self._inherited)
        descriptors.own_files()
        graph = Graph.of(self.source)
        if self._address is not None:
            reads = reads_to_report(graph) if self._reports_reads else Reads.NONE
            self._guard = enter_guard(self._address, reads)
        # A stream's workers may need to agree on a shuffle.
        own = [] if self.source.iterable else graph.generators
        seeded_by_batch = set(map(id, transform_generators(self.source)))
        copied = list(map(generator_digest, own))
        self._inner.enter_worker(worker)
        info: Any = torch.utils.data.get_worker_info()
        for number, generator in enumerate(own):
            is_as_copied = generator_digest(generator) == copied[number]
            if is_as_copied and id(generator) not in seeded_by_batch:
                seed_generator(generator, derive_seed(info.seed, number))

    def fetch(self, request: Request) -> FetchedBatch:
        fetched = self._inner.fetch(request)
        if self._guard is not None:
            # This raises if the guard has failed, and the batch may then be wrong.
            self._guard.take_reads()
        return fetched
