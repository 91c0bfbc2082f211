"""Times whole training jobs side by side."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import loadtune
from loadtune import Config
from loadtune.live import dataset_memo
from loadtune.pipeline.device import to_device
from loadtune.records.config import loader_kwargs
from loadtune.system.accelerator import devices

Job = Callable[[], float]

_GRID_WORKERS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_GRID_PREFETCH = (2, 8)
# A run of the grid is stopped once it has taken this many times the best so far.
_HOPELESS = 1.1
# Settings that take this many times as long as the fastest beside them are not run again.
ONE_RUN_WILL_DO = 3.0


@dataclass
class Workload:
    """A dataset, and the step that trains on it."""

    dataset: Any
    epochs: int
    # Seconds of sleep in place of a GPU step; None trains `model` where it is.
    sleep: float | None = None
    model: nn.Module | None = None
    storage_is_sleep: bool = False
    context: str | None = None
    trains: bool = True
    arguments: dict[str, Any] = field(default_factory=lambda: {"batch_size": 32, "shuffle": True})

    def __post_init__(self) -> None:
        self.optimizer, self.device = None, torch.device("cpu")
        if self.model is not None:
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
            self.device = next(self.model.parameters()).device

    @property
    def stand_ins(self) -> str:
        used = (("step", self.sleep is not None), ("storage", self.storage_is_sleep))
        return ", ".join(name for name, is_sleep in used if is_sleep) or "none"

    def train_step(self, model: Any, batch: Any) -> None:
        if self.sleep is not None:
            time.sleep(self.sleep)
            return
        autocast = torch.autocast("cuda", torch.bfloat16, enabled=self.device.type == "cuda")
        with autocast, torch.set_grad_enabled(self.trains):
            loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        if self.trains:
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


def forget_earlier_jobs() -> None:
    """Each run is a new job, which must screen and tune for itself."""
    gc.collect()
    dataset_memo.forget_all()


def train(
    work: Workload,
    make: Callable[[], Any],
    epochs: int,
    limit: float = math.inf,
    close: Callable[[Any], None] | None = None,
    epoch_ends: list[float] | None = None,
) -> float:
    """Seconds from making the loader until its workers have gone.

    A caller that wants to keep the loader passes `close`, which must end its workers. The
    seconds until each epoch's end are added to `epoch_ends`.
    """
    forget_earlier_jobs()
    devices.synchronize(work.device)
    began = time.perf_counter()
    loader = make()
    for _ in range(epochs):
        for batch in loader:
            if work.device.type != "cpu":
                batch = to_device(batch, work.device)
            work.train_step(work.model, batch)
            if time.perf_counter() - began > limit:
                return math.inf
        if epoch_ends is not None:
            epoch_ends.append(time.perf_counter() - began)
    if close is not None:
        close(loader)
    del loader
    devices.synchronize(work.device)
    return time.perf_counter() - began


def stock(work: Workload, config: Config) -> Callable[[], Any]:
    context = work.context if config.num_workers else None
    return lambda: torch.utils.data.DataLoader(
        work.dataset, multiprocessing_context=context, **work.arguments, **loader_kwargs(config)
    )


def ours(work: Workload, **extra: Any) -> Callable[[], Any]:
    return lambda: loadtune.DataLoader(
        work.dataset, multiprocessing_context=work.context, **work.arguments, **extra
    )


def step_alone(work: Workload) -> Callable[[], Any]:
    loader = torch.utils.data.DataLoader(work.dataset, **work.arguments)
    if work.sleep and hasattr(work.dataset, "__len__"):
        return lambda: [None] * len(loader)
    if work.device.type != "cpu":
        batch = to_device(next(iter(loader)), work.device)
        return lambda: [batch] * len(loader)
    batches = list(loader)
    return lambda: batches


def tune(
    work: Workload, try_compile: bool | None = False, **extra: Any
) -> tuple[loadtune.Result, float]:
    began = time.perf_counter()
    result = loadtune.autotune(
        work.dataset,
        model=work.model,
        train_step=work.train_step,
        optimizer=work.optimizer,
        device=work.device,
        epochs=work.epochs,
        try_compile=try_compile,
        multiprocessing_context=work.context,
        progress=False,
        **work.arguments,
        **extra,
    )
    return result, time.perf_counter() - began


def best_of_grid(work: Workload) -> Config:
    """One run of every point, then two more of the three fastest."""
    is_sized = hasattr(work.dataset, "__len__")
    batches = len(stock(work, Config())()) if is_sized else max(_GRID_WORKERS)
    # A spawned worker takes longer to start than this whole job takes with none.
    most = 2 if work.context == "spawn" else batches
    # A good point early cuts the bad ones short.
    likely = 12 if work.storage_is_sleep else 3
    grid = [
        Config(num_workers=workers, prefetch_factor=depth)
        for workers in sorted(
            _GRID_WORKERS, key=lambda count: abs(count - likely) if count else likely - 2
        )
        for depth in _GRID_PREFETCH
        if workers <= most and (depth == 2 or (2 * workers < batches and not work.context))
    ]
    seconds: dict[Config, float] = {}
    for config in dict.fromkeys(grid):
        limit = _HOPELESS * min(seconds.values(), default=math.inf)
        seconds[config] = train(work, stock(work, config), work.epochs, limit)
    limit = _HOPELESS * min(seconds.values())
    top = [config for config in sorted(seconds, key=seconds.get)[:3] if seconds[config] < limit]
    if len(top) == 1:
        return top[0]
    runs = interleaved(work, {config: stock(work, config) for config in top}, work.epochs, 2)
    return min(top, key=lambda config: statistics.median([seconds[config], *runs[config]]))


def interleaved(
    work: Workload,
    loaders: Mapping[Hashable, Callable[[], Any]],
    epochs: int,
    repeats: int,
    limit: float = math.inf,
) -> dict[Any, list[float]]:
    runs: dict[Any, list[float]] = {name: [] for name in loaders}
    for repeat in range(repeats):
        for name in list(loaders)[:: -1 if repeat % 2 else 1]:
            if not repeat or runs[name][0] < ONE_RUN_WILL_DO * min(r[0] for r in runs.values()):
                runs[name].append(train(work, loaders[name], epochs, limit))
    return runs


def shown(runs: list[float]) -> str:
    """The median, with half the range."""
    spread = f" ±{(max(runs) - min(runs)) / 2:.2f}" if len(runs) > 1 else ""
    return f"{statistics.median(runs):.2f}{spread}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(title: str, *headings: str) -> None:
    print(f"\n## {title}\n")
    print_row(*headings)
    print("|---" * len(headings) + "|")
