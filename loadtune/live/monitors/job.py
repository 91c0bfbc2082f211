"""What is known of a running job: its timings, its screen, and any fault in taking them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from loadtune.levers.in_workers import LeverUsage
from loadtune.live.monitors import screen_cost
from loadtune.live.monitors.background_screen import BackgroundScreen
from loadtune.measure.job_windows import JobWindows
from loadtune.measure.meter import Timing
from loadtune.pipeline.events import TimingFailed
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.findings import Finding, own_fault
from loadtune.records.log import log
from loadtune.screen.narrowing import note_batch
from loadtune.search.regret import RegretBudget
from loadtune.search.space import Space
from loadtune.system.accelerator import devices
from loadtune.system.clock import perf_counter
from loadtune.system.launchers import in_process_group
from loadtune.system.process import fork


@dataclass(slots=True)
class JobCounts:
    """A loader's counts over all of its epochs."""

    epochs: int = 0
    batches: int = 0
    waited: float = 0.0
    seconds: float = 0.0
    # What monitoring has cost the loop, since this was last taken.
    own_seconds: float = 0.0


class JobState:
    """What the tuner and the passive monitor both keep. It holds nothing of any one epoch."""

    def __init__(
        self,
        source: Source,
        space: Space,
        screen: BackgroundScreen,
        resources: LoaderResources,
        regret: RegretBudget | None = None,
    ) -> None:
        self.source = source
        self.space = space
        self.screen = screen
        self.events = resources.events
        self.windows = JobWindows(space.work, in_step=in_process_group())
        self.regret = regret or RegretBudget()
        self.lever_usage = LeverUsage(resources, space)
        self.totals = JobCounts()
        self.fault: Finding | None = None
        self._delay = resources.delay

    def attempt(self, work: Callable[..., None], *arguments: object) -> None:
        """Calls `work`. If it raises, monitoring ends, since training must not fail for that."""
        if self.fault is not None:
            return
        began = perf_counter()
        try:
            work(*arguments)
        except Warning:
            # The user has asked for warnings to be raised.
            raise
        except Exception as error:
            log.debug("Timing this loader failed", exc_info=True)
            self.fault = own_fault(error)
            self.screen.leave()
            self.events.append(TimingFailed())
        self.totals.own_seconds += perf_counter() - began

    def count_batch(self, fetched: FetchedBatch, timing: Timing) -> None:
        if not self.totals.batches:
            note_batch(self.space, fetched.batch)
        self.totals.batches += 1
        self.totals.waited += timing.wait

    def find_gpu(self) -> None:
        """Looks for the GPU that the steps run on. The loop may move its batches there itself."""
        named = torch.device(self.space.work.device)
        gpu = devices.with_index(named) if devices.has_cuda_streams(named) else devices.gpu_in_use()
        if gpu is not None:
            self.windows.gpu_timer.device = gpu
            self.space.set_work(replace(self.space.work, device=str(gpu)))

    def screen_if_affordable(self, batch_seconds: float | None) -> None:
        """Starts the screen now if it will not block the loop, or else once the budget allows."""
        if not fork.can_isolate(self.source.method):
            if batch_seconds is None:
                return
            stall = screen_cost.seconds(batch_seconds / (self.space.work.batch_size or 1))
            if stall and not self.regret.must_spare(stall):
                return
        self.start_screen()

    def start_screen(self) -> None:
        """Starts the screen, unless it would disturb the timing of the user's own settings."""
        if self._delay is None or self._delay.is_over:
            self.screen.begin(self.source)

    def has_delay_just_ended(self) -> bool:
        """True once, when the speed-ups that were held back have begun."""
        if self._delay is None or not self._delay.is_over:
            return False
        self._delay = None
        return True

    def close(self) -> None:
        self.lever_usage.update()
        self.screen.leave()
