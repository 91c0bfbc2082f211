"""What opening a disk cache costs, in time and memory, as its entries grow tenfold."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import xxhash

from benchmarks.timing import print_head, print_row
from loadtune.cache.disk.store import DiskCache

_ENTRIES = (10_000, 100_000, 1_000_000)
_BODY = bytes(100)
_LOOKUPS = 10_000


def _name(number: int) -> bytes:
    return xxhash.xxh3_128_digest(str(number).encode())


def _open(folder: str) -> DiskCache:
    cache = DiskCache(folder, max_disk=2**30)
    cache.before_workers()
    return cache


def run(scratch: Path) -> None:
    headings = ("Opening and a first hit, ms", "Memory, KiB", "Index file, MiB", "A hit, µs")
    print_head("Opening a disk cache", "Entries", *headings)
    for count in _ENTRIES:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            store = _open(folder).decoded
            for number in range(count):
                store.put(_name(number), b"", [_BODY], len(_BODY))
            began = time.perf_counter()
            store = _open(folder).decoded
            assert store.get(_name(count - 1)) is not None
            opening = time.perf_counter() - began

            names = [_name(number) for number in range(0, count, count // _LOOKUPS)]
            began = time.perf_counter()
            assert all(store.get(name) is not None for name in names)
            hit = (time.perf_counter() - began) / len(names)

            tracemalloc.start()
            store = _open(folder).decoded
            assert all(store.get(name) is not None for name in names)
            _, memory = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            index = sum(path.stat().st_size for path in Path(folder).rglob("*.index"))
        cells = opening * 1e3, memory / 2**10, index / 2**20, hit * 1e6
        print_row(f"{count:,}", *(f"{cell:.1f}" for cell in cells))
