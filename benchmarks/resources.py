"""What tuning costs in time and memory, and whether any of that grows."""

import gc
import threading
import time
import tracemalloc

import psutil
import torch

import loadtune
from benchmarks.timing import print_head, print_row
from benchmarks.workloads import Waiting
from loadtune.pipeline.source import Source
from loadtune.screen.keys import spread_keys
from loadtune.screen.screening import Screening, ScreenOptions


def _holdings() -> tuple[int, int, int, float]:
    gc.collect()
    own = psutil.Process()
    children, memory = len(own.children(recursive=True)), own.memory_info().rss / 2**20
    return children, threading.active_count(), own.num_fds(), memory


def _growth(before: tuple[int, int, int, float]) -> list[str]:
    time.sleep(0.2)
    return [f"{now - then:+.3g}" for then, now in zip(before, _holdings(), strict=True)]


def run(ordinary: torch.utils.data.Dataset) -> None:
    print_head("Growth", "After", "Children", "Threads", "Descriptors", "Memory, MiB")
    small = Waiting(64, 0.0)
    loadtune.autotune(small, batch_size=16)
    before = _holdings()
    for _ in range(50):
        loadtune.autotune(small, batch_size=16, budget=1)
    print_row("50 autotune calls", *_growth(before))
    loader = loadtune.DataLoader(Waiting(256, 0.0005), batch_size=16, num_workers=2)
    for epoch in range(120):
        before = _holdings() if epoch == 20 else before
        for _ in loader:
            pass
    print_row("100 live epochs", *_growth(before))

    print_head(
        "Dataset length, with shuffle=True", "Samples", "Tuning, s", "Peak Python memory, MiB"
    )
    for length in (10_000, 100_000_000):
        dataset = Waiting(length, 0.0005)
        arguments = {"shuffle": True, "train_step": lambda model, batch: time.sleep(0.01)}
        began = time.perf_counter()
        loadtune.autotune(dataset, **arguments)
        seconds = time.perf_counter() - began
        tracemalloc.start()
        loadtune.autotune(dataset, **arguments)
        print_row(
            f"{length:,}", f"{seconds:.1f}", f"{tracemalloc.get_traced_memory()[1] / 2**20:.2f}"
        )
        tracemalloc.stop()

    described = torch.utils.data.DataLoader(ordinary, batch_size=32)
    began = time.perf_counter()
    Screening(
        Source.of(described), spread_keys(described), ScreenOptions(loadtune.Config()), 30
    ).wait()
    print(f"\nThe screen takes {time.perf_counter() - began:.2f} s on the JPEGs.")
