"""Finds out whether a live loader may pin its batches."""

from typing import Any

import torch

from loadtune.levers.lever import Job
from loadtune.live.environment import LiveEnvironment
from loadtune.live.planner import Planner
from loadtune.pipeline.nested import has_unmovable_pinned_part
from loadtune.search.online import Controller
from loadtune.system.accelerator import devices

# An H200 took batches at 7.3 GB/s, or 55 pinned. A live loader cannot stop the loop to time that.
_COPIED_BYTES_PER_SECOND = 8e9
_PINNED_BYTES_PER_SECOND = 5e10


class PinningCheck:
    """Looks at the first batch that comes once the loop is known to use an accelerator."""

    def __init__(self, job: Job, planner: Planner, environment: LiveEnvironment) -> None:
        self.is_done = False
        # Whether pinning is left to the user.
        self.is_withheld = False
        self._trains_on = job.trains_on
        self._delivers = job.delivers_to is not None
        self._planner = planner
        self._environment = environment

    def check(self, batch: Any, controller: Controller) -> None:
        if self._trains_on is None and torch.cuda.is_initialized():
            self._trains_on = devices.accelerator()
        if not devices.can_pin(self._trains_on):
            return
        space = controller.space
        planner = self._planner
        self.is_done = True
        planner.device = planner.device or devices.gpu_in_use()
        stays_on_host = not self._delivers or has_unmovable_pinned_part(batch)
        # A loop that did not ask for pinned tensors may write to one whose copy is still queued.
        self.is_withheld = stays_on_host and not space.baseline.pin_memory
        if self.is_withheld:
            space.withdraw("pin_memory")
        self._environment.check_batch(space, batch, planner.device)
        size = space.work.batch_bytes or 0
        controller.note_costs(
            copy=size / _COPIED_BYTES_PER_SECOND, copy_pinned=size / _PINNED_BYTES_PER_SECOND
        )
