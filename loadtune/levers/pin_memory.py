"""`pin_memory`: batches wait in memory that the device can copy from by itself."""

from dataclasses import replace
from typing import Any

import torch

from loadtune.levers.lever import BatchCosts, Config, CostModel, Job, Lever, Plan
from loadtune.records.errors import NO_DESCRIPTORS_TO_PIN
from loadtune.records.findings import Hazard, finding
from loadtune.state.values.summary import differing, summarise
from loadtune.system import torch_internals
from loadtune.system.accelerator import devices


class PinMemory(Lever):
    """Pins batches, so that their copy is faster and does not hold up the host."""

    field = "pin_memory"
    distance = 0.5
    failures = ("pinning", NO_DESCRIPTORS_TO_PIN)

    def fits(self, job: Job) -> bool:
        return devices.can_pin(job.trains_on)

    def hazard(self, batch: Any, device: torch.device | None) -> Hazard | None:
        try:
            with devices.selected(device):
                changed = differing(summarise(batch), summarise(torch_internals.pin_batch(batch)))
        except Exception as error:
            message = f"Pinning fails with {type(error).__name__}."
        else:
            if not changed:
                return None
            message = f"Pinning changes the batch at {min(changed) or 'its top level'}."
        return Hazard(finding("batch-changes", message), rules_out=(self.field,), harmful=False)

    def install(self, plan: Plan) -> Plan:
        return replace(plan, pins=devices.can_pin(devices.accelerator()))

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        pinned = model.costs.pinned_copy
        if not parts.readers:
            # The loop does the pinning itself.
            return parts._replace(copy=pinned + parts.copy / 2)
        # A pinned copy takes the device's time only, so it can hide behind the host's launches.
        idle = 0.0 if parts.busy is None else parts.step - parts.busy
        return parts._replace(copy=max(0.0, pinned - idle))
