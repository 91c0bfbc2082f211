"""`across_epochs`: readers go on to the next epoch's first batches, by a guess that is checked."""

from dataclasses import replace

from loadtune.levers.lever import BatchCosts, Config, CostModel, Job, Lever, Plan, Savings, Space
from loadtune.levers.next_epoch_prefetcher import NextEpochPrefetcher
from loadtune.records.config import DEFAULT_PREFETCH
from loadtune.records.findings import Finding
from loadtune.state.graph.walk import HELD, Graph
from loadtune.system.generators import is_generator

# What holds values that another process can change, out of any watch's sight.
_SHARING = ("multiprocessing", "ctypes", "_ctypes", "mmap")


class AcrossEpochs(Lever):
    """Spares the loop the wait for a whole batch to be made at the start of each epoch."""

    field = "across_epochs"
    distance = 0.15
    is_base = True

    def why_not(self, job: Job) -> str | None:
        if job.source.iterable or not job.is_foreseeable:
            return "only the order of torch's own samplers can be guessed"
        if not job.source.in_order:
            return "with in_order=False, the next epoch's batches could overtake this one's"
        for node in Graph.of(job.source, HELD).nodes:
            path = node.path
            item = node.item
            if is_generator(item):
                return f"a wrong guess would use up random numbers from {path}"
            if any(str(k.__module__).startswith(_SHARING) for k in type(item).__mro__):
                return f"the loop may change {path} between epochs"
        return None

    def why_not_with(self, config: Config, savings: Savings) -> str | None:
        outlast = config.persistent_workers or config.threads
        return None if outlast else "it needs persistent workers, or threads"

    def values(self, base: Config, space: Space) -> list[bool]:
        is_usual = base.prefetch_factor in (None, DEFAULT_PREFETCH) and space.work.epoch_count > 1
        return [True] if is_usual and not self.why_not_with(base, Savings()) else []

    def objection(self, config: Config, space: Space, headroom: float) -> Finding | None:
        return space.stateful_finding()

    def install(self, plan: Plan) -> Plan:
        plan = replace(plan, keeps_reader=True)
        # A trial's epochs have no next one to guess.
        if plan.resources.is_trial:
            return plan
        return plan.with_reader_hooks(NextEpochPrefetcher(plan.source, plan.config))

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        return parts._replace(overlaps=True, persists=True)
