"""`threads`: each batch is split between threads, so the first one comes early too."""

from dataclasses import replace

from loadtune.levers.lever import BatchCosts, Config, CostModel, Job, Lever, Plan, Space
from loadtune.pipeline.readers.threads import ThreadReader
from loadtune.records.config import reading_field

# Steps of a half or less: a thread too many costs little.
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
# Round figures for CPython's executor: handing a thread a task, and starting one.
_TASK_SECONDS = 3e-5
_START_SECONDS = 2e-4


class Threads(Lever):
    """Reads in threads, which are cheap to start but share the GIL and the random state."""

    field = "threads"
    hint = "threads-would-help"

    def fits(self, job: Job) -> bool:
        return not job.source.iterable

    def install(self, plan: Plan) -> Plan:
        return replace(plan, reader=ThreadReader)

    def values(self, base: Config, space: Space) -> tuple[int, ...]:
        return () if reading_field(base) else _COUNTS

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        count = config.threads
        tasks = min(count, model.work.batch_size or 1) * _TASK_SECONDS
        parts = parts._replace(readers=count, threaded=True, send=tasks, receive=tasks)
        return parts._replace(startup=count * _START_SECONDS, storage=model.storage_pace(count))

    def is_predictable(self, model: CostModel) -> bool:
        # Whether CPU work gains depends on the GIL, which only a trial can tell.
        return model.costs.batch_wait > model.costs.batch_cpu
