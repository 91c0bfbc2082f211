"""What `autotune` needs of the machine that it runs on."""

import gc
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from loadtune.environment import Environment
from loadtune.measure import usage
from loadtune.pipeline.readers.reader import Plan, Reader
from loadtune.probe.trials.readers import FetchMode, trial_reader
from loadtune.records.record import WorkerGains
from loadtune.screen.checks.verdict import Verdict
from loadtune.state.sandbox import Sandbox
from loadtune.system.accelerator import devices
from loadtune.worker_gains import measure_gains


class ProbeEnvironment(Environment):
    """This machine, with the readers and gauges that trials use. The simulator overrides them."""

    def open_reader(
        self,
        plan: Plan,
        fetch_mode: FetchMode,
        sandbox: Sandbox,
        deadline: float,
        interruptible: bool,
    ) -> AbstractContextManager[Reader]:
        return trial_reader(plan, fetch_mode, sandbox, deadline, interruptible)

    def worker_gains(
        self, sandbox: Sandbox, verdict: Verdict, keys: Sequence[Any], seconds: float
    ) -> WorkerGains | None:
        return measure_gains(sandbox, verdict, keys, seconds)

    def start_load(self, running: Iterable[int] = ()) -> usage.TrialLoad:
        return usage.TrialLoad(running)

    def memory_bytes(self, pids: Iterable[int]) -> tuple[int | None, int | None]:
        return usage.memory_bytes(pids)

    def accelerator(self) -> torch.device | None:
        return devices.accelerator()

    def collect_garbage(self) -> None:
        gc.collect()
