"""A patched process for tests to call into, so that pytest's own stays as it is."""

import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from loadtune.cache.decode.decoding import DecodeCache
from loadtune.system import local_disks

needs_disk = pytest.mark.skipif(
    local_disks.local_folder() is None, reason="needs Linux and a local disk"
)
# What is done to a file, and how far into it.
DAMAGE = st.none() | st.tuples(st.sampled_from(["cut", "flip", "pad"]), st.floats(0.05, 0.999))

_cache = None


def eager(cache):
    """The same cache, which now also stores what is quick to decode."""
    cache.policy = replace(cache.policy, least_gain=0)
    return cache


def _start(cache):
    global _cache
    _cache = cache
    torch.set_num_threads(1)


def _call(function, arguments):
    _cache.install()
    try:
        return function(*arguments)
    finally:
        _cache.batch_made()


class Worker:
    """Runs each call as a batch of `cache`'s loader."""

    def __init__(self, cache=None, method="fork"):
        self.cache = cache or eager(DecodeCache.private(2**30))
        context = multiprocessing.get_context(method)
        self._pool = ProcessPoolExecutor(1, context, _start, (self.cache,))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pool.shutdown()

    def start(self, function, *arguments):
        return self._pool.submit(_call, function, arguments)

    def call(self, function, *arguments):
        return self.start(function, *arguments).result()

    def hits_in_repeat(self, function, *arguments):
        """Checks that two calls here give what the unpatched library gives."""
        expected = outcome(function, *arguments)
        assert self.call(outcome, function, *arguments) == expected
        before = self.cache.usage().hits
        assert self.call(outcome, function, *arguments) == expected
        return self.cache.usage().hits - before


def outcome(function, *arguments):
    """The result or the error, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)
        result = attempt(function, *arguments)
    return result, [(each.category.__name__, str(each.message)) for each in caught]


def attempt(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        # Some messages hold an object's address.
        return type(error).__name__, str(error).partition(" at 0x")[0]


def spoil(array):
    """Describes an array, and then changes it in place as a dataset may."""
    if array is None:
        return None
    facts = type(array), array.dtype, array.shape, array.strides, str(array.flags), array.tobytes()
    array[...] = np.ones((), array.dtype)
    return facts


def damaged(data, damage):
    if damage is None:
        return data
    kind, share = damage
    at = int(len(data) * share)
    if kind == "cut":
        return data[:at]
    if kind == "pad":
        return data + bytes(at)
    return data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]


def noise(seed, size):
    return np.random.default_rng(seed).bytes(size)


def settle():
    """Waits until a file that has just been written has a stamp that can be trusted."""
    time.sleep(0.025)
