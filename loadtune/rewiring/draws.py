"""Tells whether code drew a random number, from any generator that can be watched."""

import ctypes
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from loadtune.screen.objects import is_library
from loadtune.screen.reach import Reach
from loadtune.system.calls import calls_heard
from loadtune.system.rng import MT19937_STATE_BYTES, rng_kept
from loadtune.system.snapshot import Snapshot, generator_state, state_digest

_numpy_random: Any = np.random
_CLOCKS = ("time", "time_ns")


class Draws:
    """Watches the global generators, and those that `dataset` could reach when this was made."""

    def __init__(self, dataset: Any) -> None:
        self.own = Reach({"dataset": dataset}, frozenset(), ()).generators
        self._entropy, self._clean_numpy = 0, b""

    def mark(self) -> tuple[Any, ...]:
        """Two marks are equal if nothing was drawn between them."""
        own = [state_digest(generator_state(generator)) for generator in self.own]
        tensor = torch.default_generator.get_state().numpy().tobytes()
        return tensor, self._numpy_mark(), own, self._entropy, random.getstate()

    @contextmanager
    def taken_back(self) -> Iterator[None]:
        snapshot = Snapshot()
        for generator in self.own:
            snapshot.keep(generator)
        try:
            with rng_kept():
                yield
        finally:
            snapshot.restore()

    @contextmanager
    def closely(self) -> Iterator[None]:
        """Also counts a new, unseeded generator, and a look at the clock. This is slow."""

        def on_call(frame: Any, event: str, callee: Any) -> None:
            if event == "c_call":
                name = getattr(callee, "__name__", "")
                is_clock = name in _CLOCKS and not is_library(frame.f_code.co_filename)
                self._entropy += is_clock or name == "urandom"
            elif event == "call" and frame.f_code is random.Random.seed.__code__:
                self._entropy += frame.f_locals.get("a") is None

        with calls_heard(on_call):
            yield

    def _numpy_mark(self) -> Any:
        """Taking NumPy's spare normal draw moves no state, and asking for that is slow."""
        bits = _numpy_random.get_bit_generator()
        if type(bits) is not np.random.MT19937:
            return state_digest(np.random.get_state(legacy=False))
        raw = ctypes.string_at(bits.ctypes.state_address, MT19937_STATE_BYTES)
        if raw != self._clean_numpy and not _numpy_random.get_state(legacy=False)["has_gauss"]:
            self._clean_numpy = raw
        return raw, raw == self._clean_numpy
