"""Reads, sets and seeds any one random generator of Python, NumPy or torch."""

import pickle
import random
import zlib
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seed % 2**32)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def state_digest(state: object) -> int:
    """A checksum of a generator's state."""
    if isinstance(state, torch.Tensor):
        state = state.numpy()
    return zlib.crc32(pickle.dumps(state))


def generator_digest(generator: Any) -> int:
    return state_digest(generator_state(generator))


def is_same_state(one: Any, other: Any) -> bool:
    """Whether two states of a generator are equal. Much quicker than comparing their digests."""
    if one is other:
        return True
    if isinstance(one, torch.Tensor):
        return one.numpy().tobytes() == other.numpy().tobytes()
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, dict):
        return all(is_same_state(part, other.get(name)) for name, part in one.items())
    return one == other


def is_generator(item: object) -> bool:
    """Whether it is a random generator whose state can be saved."""
    return isinstance(item, GENERATORS) and not isinstance(item, random.SystemRandom)
