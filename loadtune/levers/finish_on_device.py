"""`finish_on_device`: images travel as bytes, and a table makes the same floats on the device."""

from torch.utils.data import default_collate

from loadtune.cache.samples.batches import is_batchwise
from loadtune.levers.in_samples import (
    SampleLever,
    collating_seconds,
    for_a_batch,
    with_cached_fetcher,
)
from loadtune.levers.lever import BatchCosts, Config, CostModel, Job, Plan, Savings, Space


class FinishOnDevice(SampleLever):
    """Leaves images as bytes, so that a quarter as much is collated, sent, pinned and copied."""

    field = "finish_on_device"
    distance = 1.0
    failures = ("gpu-memory",)

    def why_not(self, job: Job) -> str | None:
        if job.delivers_to is None or job.delivers_to.type == "meta":
            return "it needs a device"
        if not job.source.batched or job.source.collate_fn is not default_collate:
            return "only torch's own collate_fn can be given uint8 images"
        if is_batchwise(job.source):
            return "the dataset reads whole batches, with __getitems__"
        return super().why_not(job)

    def why_not_with(self, config: Config, savings: Savings) -> str | None:
        if config.threads:
            return "threads share the random generators, so random transforms cannot be detected"
        return savings.why_not_finished if savings.tail is None else None

    def values(self, base: Config, space: Space) -> list[bool]:
        return [True] if self.builds_on(base, space) else []

    def install(self, plan: Plan) -> Plan:
        return with_cached_fetcher(plan, None, finishes=True) if finishes_images(plan) else plan

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        savings = model.savings
        share = savings.byte_share
        saved = for_a_batch(savings.tail or 0.0, savings, model)
        saved = min(0.9 * parts.cpu, saved + (1 - share) * collating_seconds(model))
        finishing = 0.0
        if model.work.device == "cpu":
            finishing = savings.finishing * (model.work.batch_size or 1)
        parts = parts._replace(cpu=parts.cpu - saved, saved=saved, sent=share)
        return parts._replace(send=parts.send * share, copy=parts.copy * share + finishing)


def finishes_images(plan: Plan) -> bool:
    """Whether the lever is on and still fits. A `collate_fn` can be replaced between epochs."""
    return plan.config.finish_on_device and FinishOnDevice().fits(
        Job(plan.source, None, plan.device)
    )
