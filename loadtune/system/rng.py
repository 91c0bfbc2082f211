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

_MT19937_STATE_BYTES = 625 * 4
GENERATOR_NAMES = ("random", "np.random", "torch")
# Their indices in `GENERATOR_NAMES`.
PYTHON = 0
NUMPY = 1
TORCH = 2
# NumPy's type stubs leave out the functions that swap its global generator.
numpy_random: Any = np.random
_left_alone: set[int] = set()


def may_borrow_rngs() -> bool:
    """Whether this thread may use the global generators and then put them back.

    On any thread but the main one, that could rewind the loop's own draws.
    """
    return threading.current_thread() is threading.main_thread()


def derive_seed(*parts: object) -> int:
    """A 64-bit seed that depends only on the text of `parts`."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def split_seed(seed: int) -> tuple[int, int, int]:
    """A seed for each global generator, in the order of `GENERATOR_NAMES`.

    NumPy and torch run the same algorithm, so one seed would give both the same bits.
    """
    return seed, seed >> 32, seed & 0xFFFFFFFF


def seed_rngs(seed: int, indices: Container[int] = (PYTHON, NUMPY, TORCH)) -> None:
    """Seeds the global generators at `indices`."""
    seeders = random.seed, np.random.seed, torch.default_generator.manual_seed
    for index, own_seed in enumerate(split_seed(seed)):
        if index in indices and index not in _left_alone:
            seeders[index](own_seed)


def leave_alone(indices: Iterable[int]) -> None:
    """In a worker: from now on, `seed_rngs` passes over these generators."""
    _left_alone.update(indices)


def twister_bytes(bits: np.random.MT19937) -> bytes:
    """The state of NumPy's Mersenne Twister, several times faster than `get_state` gives it."""
    return ctypes.string_at(bits.ctypes.state_address, _MT19937_STATE_BYTES)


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
        """A checksum of each state. Seeds are derived from these, so they must not change."""
        numpy_state = [np.asarray(value).tolist() for value in self._numpy["state"].values()]
        return (
            hash(self._python[1]),
            zlib.crc32(repr(numpy_state).encode()),
            zlib.crc32(self._torch.numpy().tobytes()),
        )

    def moved_since(self, earlier: "RngState") -> set[int]:
        """The indices, as in `GENERATOR_NAMES`, of the generators that are not as they were."""
        pairs = enumerate(zip(self.digests(), earlier.digests(), strict=True))
        return {index for index, (now, was) in pairs if now != was}


@contextmanager
def rng_kept() -> Iterator[None]:
    """Puts the global generators back after the block."""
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
        self._numpy = numpy_random.get_bit_generator()
        self._numpy_state = self._state_if_needed()
        numpy_random.set_bit_generator(self._spare)

    def __exit__(self, *_: object) -> None:
        random.setstate(self._python)
        torch.default_generator.set_state(self._torch)
        numpy_random.set_bit_generator(self._numpy)
        if self._numpy_state is not None:
            np.random.set_state(self._numpy_state)

    def _state_if_needed(self) -> Any:
        """NumPy's state, if it holds a spare normal draw, which swapping would drop.

        Asking is slow. A generator that has not moved since it had none still has none.
        """
        raw = b""
        if type(self._numpy) is np.random.MT19937:
            raw = twister_bytes(self._numpy)
            if raw == self._clean_state:
                return None
        state = np.random.get_state(legacy=False)
        if state["has_gauss"]:
            return state
        self._clean_state = raw
        return None


def branch_rngs(salts: Sequence[int]) -> RngState:
    """Derives a new state from each global generator's, and leaves those as they were.

    Ranks that agree on a generator agree on its branch.
    """
    with rng_kept():
        python, numpy, tensor = map(derive_seed, RngState().digests(), salts)
        random.seed(python)
        np.random.seed(numpy >> 32)
        torch.default_generator.manual_seed(tensor)
        return RngState()
