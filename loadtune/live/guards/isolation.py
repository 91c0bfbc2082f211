"""Keeps added workers away from the job's files, descriptors and random draws."""

from typing import Any

import torch

from loadtune.live.guards.context import GuardContext
from loadtune.pipeline.hooks import Fetch, FetchHook, ReaderHook
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.findings import Hazard
from loadtune.state.files.guard import (
    EnteredGuard,
    FileGuard,
    GuardAddress,
    WriteStopped,
    enter_guard,
)
from loadtune.state.files.seccomp import ReportedReads
from loadtune.state.graph.walk import Graph
from loadtune.state.inputs import reads_to_report
from loadtune.state.transforms import transform_generators
from loadtune.system.generators import generator_digest, seed_generator
from loadtune.system.process import descriptors
from loadtune.system.rng import derive_seed


class WorkerIsolation(ReaderHook):
    """Stops added workers before they change a file, and reports that as a hazard.

    With `reports_reads`, the workers also hear of the files that C code reads.
    """

    def __init__(self, context: GuardContext, source: Source, reports_reads: bool) -> None:
        self._context = context
        self._forks = source.method == "fork"
        self._reports_reads = reports_reads
        self._guard: FileGuard | None = None

    def on_reader_start(self) -> list[FetchHook]:
        # The loop may still need a temporary file that a sample names.
        self._guard = FileGuard(is_on=self._context.guards_files, deletes_made=False)
        inherited = descriptors.external_channels() if self._forks else set()
        return [_IsolateWorker(self._guard.address, self._reports_reads, inherited)]

    def on_error(self) -> None:
        try:
            if self._guard is not None:
                self._guard.raise_if_stopped()
        except WriteStopped as stopped:
            most = self._context.asked.num_workers
            hazard = Hazard(
                stopped.finding, max_workers=most, rules_out=("threads",), harmful=False
            )
            self._context.report(hazard)

    def on_reader_close(self) -> None:
        if self._guard is not None:
            self._guard.close()
        self._guard = None


class _IsolateWorker(FetchHook):
    """Has a worker let go of what the script may want closed or unlocked, and guards its files.

    It also reseeds the generators that `worker_init_fn` has not. The screen misses those that are
    seldom used.
    """

    def __init__(
        self, address: GuardAddress | None, reports_reads: bool, inherited: set[int]
    ) -> None:
        self._address = address
        self._reports_reads = reports_reads
        self._inherited = inherited
        self._guard: EnteredGuard | None = None
        # Each generator to reseed, with its number and its digest before `worker_init_fn`.
        self._generators: list[tuple[int, Any, int]] = []

    def on_worker_start(self, source: Source) -> None:
        descriptors.close_channels(self._inherited)
        descriptors.own_files()
        graph = Graph.of(source)
        if self._address is not None:
            reads = reads_to_report(graph) if self._reports_reads else ReportedReads.NONE
            self._guard = enter_guard(self._address, reads)
        if source.iterable:
            # Its workers may need to agree on a shuffle.
            return
        seeded_by_batch = set(map(id, transform_generators(source)))
        for number, generator in enumerate(graph.generators):
            if id(generator) not in seeded_by_batch:
                self._generators.append((number, generator, generator_digest(generator)))

    def after_worker_init(self, source: Source) -> None:
        info = torch.utils.data.get_worker_info()
        assert info is not None
        for number, generator, digest in self._generators:
            if generator_digest(generator) == digest:
                seed_generator(generator, derive_seed(info.seed, number))

    def around_fetch(self, source: Source, request: Request, fetch: Fetch) -> FetchedBatch:
        fetched = fetch(request)
        if self._guard is not None:
            # This raises if the guard has failed, and the batch may then be wrong.
            self._guard.take_reads()
        return fetched
