"""Saving, seeding and swapping the global random generators of Python, NumPy and torch."""

import ctypes
import hashlib
import random
import threading
import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

MT19937_STATE_BYTES = 625 * 4
GENERATOR_NAMES = ("random", "np.random", "torch")
PYTHON, NUMPY, TORCH = range(3)
# NumPy's type stubs leave out the functions that swap its global generator.
_numpy_random: Any = np.random
_left_alone: set[int] = set()


def may_borrow_rngs() -> bool:
    """From any other thread, putting the generators back could rewind the loop's own draws."""
    return threading.current_thread() is threading.main_thread()


def derive_seed(*parts: object) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def split_seed(seed: int) -> tuple[int, int, int]:
    """NumPy and torch run the same algorithm, so one seed would give both the same bits."""
    return seed, seed >> 32, seed & 0xFFFFFFFF


def seed_rngs(seed: int, places: Container[int] = (PYTHON, NUMPY, TORCH)) -> None:
    seeders = random.seed, np.random.seed, torch.default_generator.manual_seed
    for place, own_seed in enumerate(split_seed(seed)):
        if place in places and place not in _left_alone:
            seeders[place](own_seed)


def leave_alone(places: Iterable[int]) -> None:
    """In a worker: from now on, `seed_rngs` passes over these generators."""
    _left_alone.update(places)


class RngState:
    """The three CPU generators, as they stood when this was made."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state(legacy=False)
        self._torch = torch.default_generator.get_state()

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.default_generator.set_state(self._torch)

    def digests(self) -> tuple[int, int, int]:
        numpy_state = [np.asarray(value).tolist() for value in self._numpy["state"].values()]
        return (
            hash(self._python[1]),
            zlib.crc32(repr(numpy_state).encode()),
            zlib.crc32(self._torch.numpy().tobytes()),
        )

    def moved_since(self, earlier: "RngState") -> set[int]:
        """The places, as in `GENERATOR_NAMES`, of the generators that are not as they were."""
        pairs = enumerate(zip(self.digests(), earlier.digests(), strict=True))
        return {place for place, (now, was) in pairs if now != was}


@contextmanager
def rng_kept() -> Iterator[None]:
    saved = RngState()
    try:
        yield
    finally:
        saved.restore()


class BorrowedRngs:
    """Lends the global generators to a piece of work, cheaply enough to do for every batch."""

    def __init__(self) -> None:
        self._spare = np.random.MT19937(0)
        self._clean_state = b""

    def __enter__(self) -> None:
        self._python = random.getstate()
        self._torch = torch.default_generator.get_state()
        self._numpy = _numpy_random.get_bit_generator()
        self._numpy_state = self._state_if_needed()
        _numpy_random.set_bit_generator(self._spare)

    def __exit__(self, *_: object) -> None:
        random.setstate(self._python)
        torch.default_generator.set_state(self._torch)
        _numpy_random.set_bit_generator(self._numpy)
        if self._numpy_state is not None:
            np.random.set_state(self._numpy_state)

    def _state_if_needed(self) -> Any:
        """Swapping generators drops NumPy's spare normal draw, so save the state if it has one.

        Asking is slow. A generator that has not moved since it had none still has none.
        """
        raw = b""
        if type(self._numpy) is np.random.MT19937:
            raw = ctypes.string_at(self._numpy.ctypes.state_address, MT19937_STATE_BYTES)
            if raw == self._clean_state:
                return None
        state = np.random.get_state(legacy=False)
        if state["has_gauss"]:
            return state
        self._clean_state = raw
        return None


def branch_rngs(salts: Sequence[int]) -> RngState:
    """New states, each fixed by its global one: ranks that agree on one agree on its branch."""
    with rng_kept():
        python, numpy, tensor = map(derive_seed, RngState().digests(), salts)
        random.seed(python)
        np.random.seed(numpy >> 32)
        torch.default_generator.manual_seed(tensor)
        return RngState()
