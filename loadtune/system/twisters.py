"""Reads and stamps the global generators by the first word of their state.

All three are Mersenne Twisters. The first draw after seeding rewrites that word. Its low 31 bits
play no part in any later draw, so they can be changed without changing a single number.
"""

import ctypes
import random
import zlib

import numpy as np
import torch

from loadtune.system import torch_internals
from loadtune.system.rng import NUMPY, PYTHON, TORCH, numpy_random, split_seed, twister_bytes

_TOP_BIT = 1 << 31


def numpy_bytes() -> bytes:
    """The state of NumPy's global generator, which `get_state` is several times slower to give."""
    bits = numpy_random.get_bit_generator()
    if type(bits) is np.random.MT19937:
        return twister_bytes(bits)
    return repr(bits.state).encode()


def fingerprints() -> tuple[int, int, int]:
    """A checksum of each global generator, the same in any process, by `GENERATOR_NAMES`."""
    torch_state = torch.default_generator.get_state().numpy()
    return hash(random.getstate()[1]), zlib.crc32(numpy_bytes()), zlib.crc32(torch_state.data)


def drawn_since(seed: int) -> tuple[int, ...]:
    """The indices of the generators that are not as `seed_rngs(seed)` leaves them."""
    torch_words = torch_internals.twister_words(torch.default_generator.get_state())
    words = random.getstate()[1][0], int.from_bytes(numpy_bytes()[:4], "little"), torch_words[0]
    _, numpy_seed, torch_seed = split_seed(seed)
    seeded = _TOP_BIT, numpy_seed, torch_seed
    return tuple(index for index in (PYTHON, NUMPY, TORCH) if words[index] != seeded[index])


def stamp(index: int) -> None:
    """Gives a generator another state, from which it draws the same numbers."""
    if index == PYTHON:
        version, words, spare_normal = random.getstate()
        random.setstate((version, (_stamped(words[0]), *words[1:]), spare_normal))
    elif index == TORCH:
        state = torch.default_generator.get_state()
        torch_words = torch_internals.twister_words(state)
        torch_words[0] = _stamped(int(torch_words[0]))
        torch.default_generator.set_state(state)
    else:
        _stamp_numpy()


def _stamp_numpy() -> None:
    bits = numpy_random.get_bit_generator()
    if type(bits) is np.random.MT19937:
        word = ctypes.c_uint32.from_address(bits.ctypes.state_address)
        word.value = _stamped(word.value)
    else:
        # Another algorithm has no bits to spare, so it loses one number.
        bits.random_raw()


def _stamped(word: int) -> int:
    """The word, with 1 added to its low 31 bits."""
    return (word & _TOP_BIT) | ((word + 1) % _TOP_BIT)
