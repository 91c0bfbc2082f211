"""`resident`: plain tensors are kept on a CUDA device, and each batch is indexed there."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from loadtune.levers.lever import BatchCosts, Config, CostModel, Job, Lever, Plan, Savings, Space
from loadtune.pipeline.events import CacheStopped
from loadtune.pipeline.fetch.rows import RowFetcher
from loadtune.pipeline.source import Source
from loadtune.records import units
from loadtune.records.config import readers, reading_field
from loadtune.records.findings import Finding, finding
from loadtune.screen.tensors import plain_tensors
from loadtune.system import torch_internals
from loadtune.system.accelerator import devices

# Of what is free beside the step's peak. The rest is for evaluation, and for fragmentation.
_MOST_OF_FREE = 0.5
# By then the optimizer has its state, and torch's allocator holds the step's peak.
_STEPS_TO_PEAK = 3
# Its share of the time that reading row by row takes: a cautious guess, until a trial has run.
_SHARE = 0.1


class Resident(Lever):
    """Keeps the dataset on the device, so that only the row numbers cross to it."""

    field = "resident"
    failures = ("gpu-memory",)
    helps_step_bound = True
    hint = "cache-would-help"

    def why_not(self, job: Job) -> str | None:
        tensors = plain_tensors(job.source)
        if tensors is None or not all(t.is_cpu for t in tensors):
            return "the dataset is not a TensorDataset on the CPU, with torch's own collate_fn"
        if job.delivers_to is None or not devices.has_cuda_streams(job.delivers_to):
            return "it needs a CUDA device"
        cached = devices.cached_bytes(job.delivers_to)
        return None if _has_room(tensors, job.delivers_to, cached) else _NO_ROOM

    def why_not_with(self, config: Config, savings: Savings) -> str | None:
        return "it takes no workers or threads" if readers(config) else None

    def values(self, base: Config, space: Space) -> list[bool]:
        return [] if reading_field(base) or base.pin_memory else [True]

    def install(self, plan: Plan) -> Plan:
        if plan.device is None or plain_tensors(plan.source) is None:
            return plan
        copies = plan.resources.get_or_make(self.field, partial(_Copies, plan))
        return replace(plan, fetcher=partial(_ResidentFetcher, copies), pins=False)

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        seen = [trial.batch_cpu_seconds or 0.0 for trial in model.trials_of(self.field)]
        upload = (model.costs.copy or 0.0) * (model.work.epoch_batches or 1)
        parts = parts._replace(cpu=statistics.median(seen or [parts.cpu * _SHARE]), wait=0.0)
        return parts._replace(copy=0.0, sent=0.0, setup=parts.setup + upload)

    def final_diagnosis(self, config: Config, model: CostModel) -> Finding:
        cpu = model.parts(config).cpu
        message = f"The tensors are on the device, and a batch takes {units.seconds(cpu)} to index."
        cores = model.machine.cores
        return finding("limit-cpu", message, cause="only-indexing", cpu=cpu, cores=cores, gain=1.0)


_NO_ROOM = "the tensors would take over half of the device's free memory"


def _has_room(tensors: Sequence[torch.Tensor], device: torch.device, reusable: int) -> bool:
    """Whether `tensors` fit. The driver counts `reusable` bytes as used, though they are free."""
    free = torch.cuda.mem_get_info(device)[0] + reusable
    return sum(tensor.nbytes for tensor in tensors) <= _MOST_OF_FREE * free


class _Copies:
    """Copies the tensors to the device once the step has shown its needs, and when they change."""

    def __init__(self, plan: Plan) -> None:
        assert plan.device is not None
        self.device = plan.device
        self._events = plan.resources.events
        self._copies: list[torch.Tensor] = []
        self._versions: list[tuple[int, int]] = []
        self._originals: Sequence[torch.Tensor] = ()
        self._steps_left = 0 if plan.resources.is_trial else _STEPS_TO_PEAK
        self._has_failed = False
        # Whatever torch caches from here on is what the step needs.
        torch.cuda.empty_cache()
        if plan.resources.is_trial:
            self.of(plain_tensors(plan.source) or ())

    def of(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The copies of `tensors`, or none while batches are to be made on the host."""
        now = [(id(tensor), torch_internals.tensor_version(tensor)) for tensor in tensors]
        if self._steps_left:
            self._steps_left -= 1
        elif now != self._versions and not self._has_failed:
            replaced = sum(copy.nbytes for copy in self._copies)
            self._copies = []
            self._versions = now
            self._originals = tensors
            if _has_room(tensors, self.device, replaced):
                self._copies = [tensor.to(self.device) for tensor in tensors]
            else:
                self._has_failed = True
                message = f"Beside the step, {_NO_ROOM}."
                stop = finding("cache-stopped", message, cause="no-device-room")
                self._events.append(CacheStopped(stop))
        return self._copies


class _ResidentFetcher(RowFetcher):
    """Takes its rows from the copies, where there are any."""

    def __init__(self, copies: _Copies, source: Source, alone: bool) -> None:
        super().__init__(source, alone)
        self._copies = copies

    def take_rows(self, tensors: Sequence[torch.Tensor], rows: torch.Tensor) -> list[torch.Tensor]:
        return super().take_rows(self._copies.of(tensors) or tensors, rows)
