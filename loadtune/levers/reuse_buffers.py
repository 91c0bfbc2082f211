"""`reuse_buffers`: batches cross from workers in shared memory that is used again."""

import os
from dataclasses import replace
from functools import partial

from loadtune.levers.in_workers import WorkerLever
from loadtune.levers.lever import BatchCosts, Config, CostModel, Job, Plan, Space
from loadtune.pipeline.channels.buffer_channel import LEAST_BYTES, BufferChannel
from loadtune.pipeline.resources import LoaderResources
from loadtune.records.record import WorkerGains

# What is left of sending and receiving a batch. A rough figure, until a trial has run.
_SHARE = 0.35


class ReuseBuffers(WorkerLever):
    """Reuses shared memory, so that no page is faulted in again and no descriptor is passed."""

    field = "reuse_buffers"
    saves_making = False

    def why_not(self, job: Job) -> str | None:
        return None if hasattr(os, "memfd_create") else "it needs Linux"

    def applies(self, config: Config, space: Space, gains: WorkerGains) -> bool:
        # Where only loadtune's loader may have workers, this lever marks the settings as its own.
        is_needed = any(hazard.is_stock_only for hazard in space.hazards)
        return is_needed or _has_large_batches(space)

    def add_to(self, plan: Plan) -> Plan:
        config = plan.config
        channel = partial(BufferChannel, config.num_workers, config.prefetch_factor or 0)
        return replace(plan, channel=channel)

    def was_used(self, resources: LoaderResources, space: Space) -> bool:
        return _has_large_batches(space)

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        return parts._replace(send=_SHARE * parts.send, receive=_SHARE * parts.receive)


def _has_large_batches(space: Space) -> bool:
    return (space.work.batch_bytes or 0) >= LEAST_BYTES
