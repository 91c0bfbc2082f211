"""`gather`: a batch of plain tensors is made with one indexing operation."""

import statistics
from dataclasses import replace

from loadtune.levers.lever import BatchCosts, CostModel, Job, Lever, Plan, Space
from loadtune.pipeline.fetch.rows import RowFetcher
from loadtune.records import units
from loadtune.records.config import Config, reading_field
from loadtune.records.findings import Finding, finding
from loadtune.screen.tensors import plain_tensors

# Its share of the time that reading row by row takes: a cautious guess, until a trial has run.
_SHARE = 0.15


class Gather(Lever):
    """Indexes whole batches. It needs no core, so it gains even beside a step that takes all."""

    field = "gather"
    helps_step_bound = True

    def fits(self, job: Job) -> bool:
        return plain_tensors(job.source) is not None

    def install(self, plan: Plan) -> Plan:
        return replace(plan, fetcher=RowFetcher) if self.fits(Job(plan.source)) else plan

    def values(self, base: Config, space: Space) -> list[bool]:
        return [] if reading_field(base) else [True]

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        seen = [trial.batch_cpu_seconds or 0.0 for trial in model.trials_of(self.field)]
        return parts._replace(cpu=statistics.median(seen or [parts.cpu * _SHARE]), wait=0.0)

    def final_diagnosis(self, config: Config, model: CostModel) -> Finding:
        cpu = model.parts(config).cpu
        message = f"A batch is one indexing operation, which takes {units.seconds(cpu)}."
        cores = model.machine.cores
        return finding("limit-cpu", message, cause="only-indexing", cpu=cpu, cores=cores, gain=1.0)
