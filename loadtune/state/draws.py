"""Tells whether code drew a random number, from any generator that can be watched."""

import random
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch

from loadtune.system.calls import calls_traced
from loadtune.system.code_owners import is_users_file
from loadtune.system.generators import (
    generator_digest,
    generator_state,
    seed_generator,
    set_generator_state,
    state_digest,
)
from loadtune.system.rng import RngState, derive_seed, numpy_random, twister_bytes

# By the names of built-in functions.
_CLOCKS = frozenset({"time", "time_ns", "now"})
_ENTROPY = frozenset({"urandom", "getrandom"})
_NOTED = _CLOCKS | _ENTROPY | {"seed", "getpid"}
_SEEDING = random.Random.seed.__code__
_WORKER_INFO = torch.utils.data.get_worker_info.__code__

OnCall = Callable[[FrameType, str, Any], None]


class GeneratorStates:
    """Saves the states of some generators; with `has_globals`, of the global ones too."""

    def __init__(self, generators: Sequence[object], *, has_globals: bool) -> None:
        self._states = [(generator, generator_state(generator)) for generator in generators]
        self._globals = RngState() if has_globals else None

    def restore(self) -> None:
        for generator, state in self._states:
            set_generator_state(generator, state)
        if self._globals is not None:
            self._globals.restore()


class DrawDetector:
    """Watches the global generators, and the dataset's `own`."""

    def __init__(self, own: Sequence[Any]) -> None:
        self.own = own
        # Both are counted only within `tracing_calls`.
        # How often code made an unseeded generator, or looked at the clock.
        self.entropy = 0
        # How often it asked which process or worker this is.
        self.looks_at_process = 0
        # The last state of NumPy's generator that was seen to hold no spare normal draw.
        self._clean_numpy = b""

    def position(self) -> tuple[object, ...]:
        """A value that changes whenever any of the generators moves."""
        own = list(map(generator_digest, self.own))
        tensor = torch.default_generator.get_state().numpy().tobytes()
        return tensor, self._numpy_position(), own, random.getstate()

    def mark(self) -> tuple[object, ...]:
        """Like `position`, but it also changes with `entropy`."""
        return self.entropy, self.position()

    def save(self) -> GeneratorStates:
        return GeneratorStates(self.own, has_globals=True)

    def save_own(self) -> GeneratorStates:
        return GeneratorStates(self.own, has_globals=False)

    def seed_own(self, salt: object) -> None:
        for number, generator in enumerate(self.own):
            seed_generator(generator, derive_seed(salt, number))

    @contextmanager
    def generators_kept(self) -> Iterator[None]:
        """Puts every generator back after the block."""
        saved = self.save()
        try:
            yield
        finally:
            saved.restore()

    @contextmanager
    def tracing_calls(
        self, also: OnCall | None = None, dull: Set[int] = frozenset()
    ) -> Iterator[None]:
        """Traces the block's calls, to count what leaves no mark on a generator.

        It costs up to a microsecond for each call. `also` hears of each call and return, but for
        those between the code objects whose ids are in `dull`.
        """

        def on_call(frame: FrameType, event: str, callee: Any) -> None:
            if event == "c_return":
                return
            code = frame.f_code
            if event == "c_call":
                if (name := getattr(callee, "__name__", "")) in _NOTED:
                    self._note(frame, name, callee)
                if id(code) in dull:
                    return
            elif code is _SEEDING and event == "call":
                # `a` is the seed. Without one, the system gives it.
                if frame.f_locals.get("a") is None:
                    self.entropy += 1
            elif code is _WORKER_INFO and event == "call":
                self.looks_at_process += 1
            elif id(code) in dull:
                caller = frame.f_back
                if caller is not None and id(caller.f_code) in dull:
                    return
            if also is not None:
                also(frame, event, callee)

        with calls_traced(on_call):
            yield

    def _note(self, frame: FrameType, name: str, callee: object) -> None:
        is_users = is_users_file(frame.f_code.co_filename)
        is_reseeding = name == "seed" and type(getattr(callee, "__self__", None)) is torch.Generator
        if name in _ENTROPY or is_reseeding or (name in _CLOCKS and is_users):
            self.entropy += 1
        elif name == "getpid" and is_users:
            self.looks_at_process += 1

    def _numpy_position(self) -> object:
        """The state of NumPy's global generator, and whether it holds a spare normal draw."""
        bits = numpy_random.get_bit_generator()
        if type(bits) is not np.random.MT19937:
            return state_digest(np.random.get_state(legacy=False))
        raw = twister_bytes(bits)
        # Taking the spare draw moves no state. Asking for it is slow, so known states are spared.
        if raw != self._clean_numpy and not numpy_random.get_state(legacy=False)["has_gauss"]:
            self._clean_numpy = raw
        return raw, raw == self._clean_numpy
