"""`device_prefetch`: the next batch is copied to a CUDA device while the step runs."""

from loadtune.levers.lever import BatchCosts, CostModel, Job, Lever, Space
from loadtune.records.config import Config, readers
from loadtune.system.accelerator import devices


class DevicePrefetch(Lever):
    """Copies the next batch during the step, which takes the memory of one more batch."""

    field = "device_prefetch"
    distance = 0.15
    failures = ("gpu-memory",)

    def fits(self, job: Job) -> bool:
        return devices.has_cuda_streams(job.delivers_to)

    def values(self, base: Config, space: Space) -> list[bool]:
        # With no reader beside the loop, the next batch is never there to be copied early.
        return [True] if base.pin_memory and readers(base) else []

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        return parts._replace(copy=max(0.0, model.costs.pinned_copy - parts.step))
