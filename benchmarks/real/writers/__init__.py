"""Writes the data. Each writer takes an empty folder and a count, and no two samples are alike."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from loadtune.system.machine import allowed_cores

T = TypeVar("T")


def for_each_sample(make: Callable[[int, np.random.Generator], T], count: int) -> list[T]:
    """Calls `make` on all cores, with each sample's number and a generator seeded by it."""
    with ThreadPoolExecutor(len(allowed_cores())) as pool:
        return list(pool.map(make, range(count), map(np.random.default_rng, range(count))))
