"""Reads and restores all that decides a loader's order: generators, epochs and samplers' states."""

import base64
import copy
import json
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from loadtune.pipeline.nested import attributes
from loadtune.pipeline.samplers import is_torch_sampler, layers_of
from loadtune.pipeline.source import sampler_length
from loadtune.records.loader_state import SavedSamplers
from loadtune.state.values.digest import checksum
from loadtune.system import torch_internals
from loadtune.system.generators import generator_state, is_generator, set_generator_state


class _GlobalGenerator(NamedTuple):
    """How a global generator's state is read and written."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


# By the names that they are saved under.
GLOBAL_GENERATORS = {
    "torch": _GlobalGenerator(torch.get_rng_state, torch.set_rng_state),
    "python": _GlobalGenerator(random.getstate, random.setstate),
    "numpy": _GlobalGenerator(partial(np.random.get_state, legacy=False), np.random.set_state),
}
# A sampler that gives each rank its own share has one of these attributes.
_RANK_NAMES = ("rank", "process_index", "num_replicas", "world_size")


@dataclass(frozen=True)
class SamplerState:
    """A snapshot of a loader's `OrderSources`.

    Each epoch takes some, so the generators are turned into text only when one is saved.
    """

    generators: dict[str, Any]
    # By the layer's depth: its `epoch` attribute, and the result of its own `state_dict`.
    epochs: dict[str, int]
    states: dict[str, Any]

    @classmethod
    def load(cls, saved: SavedSamplers) -> "SamplerState":
        generators = {name: decode_rng_state(text) for name, text in saved["generators"].items()}
        return cls(generators, saved["epochs"], saved["states"])

    def saved(self) -> SavedSamplers:
        states = copy.deepcopy(self.states)
        return {"generators": dict(self._texts), "epochs": dict(self.epochs), "states": states}

    @cached_property
    def _texts(self) -> dict[str, str]:
        return {name: encode_rng_state(state) for name, state in self.generators.items()}


class OrderSources:
    """A loader's samplers, or its iterable dataset; and the generators that they draw from."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.sampler = torch_internals.index_sampler(loader)
        self.generator = loader.generator
        # By their depth, as text: the index sampler and those that it wraps, or the dataset.
        self.layers: dict[str, Any]
        self._stateful: dict[str, Any] = {}
        self._globals = list(GLOBAL_GENERATORS)
        self._length: int | None = None
        if isinstance(loader.dataset, IterableDataset):
            self.layers = {"0": loader.dataset}
            return
        self.layers = {str(depth): layer for depth, layer in enumerate(layers_of(self.sampler))}
        self._stateful = {depth: layer for depth, layer in self.layers.items() if has_state(layer)}
        if is_torch_sampler(self.sampler):
            self._globals = ["torch"]

    @property
    def has_own_states(self) -> bool:
        """Whether any sampler has its own `state_dict`."""
        return bool(self._stateful)

    @property
    def know_their_rank(self) -> bool:
        return any(hasattr(layer, name) for layer in self.layers.values() for name in _RANK_NAMES)

    def length(self) -> int | None:
        """Counts the index sampler's items, if it has a length. That can be slow, so it is kept."""
        if not self._length:
            self._length = sampler_length(self.sampler)
        return self._length

    def seeds(self) -> str:
        """Describes what torch's generators were seeded with, to compare with another rank's."""
        own = (each for _, each in self._generators() if isinstance(each, torch.Generator))
        return repr([each.initial_seed() for each in (torch.default_generator, *own)])

    def epochs(self) -> dict[str, int]:
        """Reads the `epoch` of each layer that has one."""
        found = ((depth, getattr(layer, "epoch", None)) for depth, layer in self.layers.items())
        return {depth: int(epoch) for depth, epoch in found if isinstance(epoch, int | np.integer)}

    def own_states(self) -> dict[str, Any]:
        """Calls the `state_dict` of each sampler that has one."""
        states = {}
        for depth, layer in self._stateful.items():
            # A sampler may have none to give yet. torch's loader never asks, so that is no error.
            with suppress(Exception):
                states[depth] = copy.deepcopy(layer.state_dict())
        return states

    def snapshot(self, *, with_globals: bool = False) -> SamplerState:
        """Takes a snapshot, `with_globals` also of the global generators that the order may use."""
        generators = {name: generator_state(each) for name, each in self._generators()}
        if with_globals:
            generators |= {name: GLOBAL_GENERATORS[name].get() for name in self._globals}
        return SamplerState(generators, self.epochs(), self.own_states())

    def restore(self, snapshot: SamplerState, *, rewinds: bool = False) -> None:
        """Puts a snapshot back.

        Unless it `rewinds`, a sampler that is in its saved state already is left alone, since
        loading a state may also set where its next pass begins.
        """
        current = self.own_states() if snapshot.states and not rewinds else {}
        for depth, saved in snapshot.states.items():
            if depth not in self._stateful:
                continue
            if rewinds or checksum(current.get(depth)) != checksum(saved):
                self._stateful[depth].load_state_dict(copy.deepcopy(saved))
        self.set_epochs(snapshot.epochs)
        set_generators(snapshot.generators, dict(self._generators()))

    def set_epochs(self, epochs: dict[str, int]) -> None:
        for depth, layer in self.layers.items():
            # Read anew each time, since a layer may pass `set_epoch` on to the next.
            current = self.epochs().get(depth)
            if current is None or current == epochs.get(depth, current):
                continue
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(epochs[depth])
            else:
                layer.epoch = epochs[depth]

    def are_past(self, snapshot: SamplerState) -> bool:
        """Whether the loop has gone on to a later epoch than the snapshot's, with `set_epoch`."""
        return any(now > snapshot.epochs.get(depth, now) for depth, now in self.epochs().items())

    def _generators(self) -> Iterator[tuple[str, Any]]:
        if self.generator is not None:
            yield "loader", self.generator
        for depth, layer in self.layers.items():
            for name, generator in named_generators(layer).items():
                yield depth + name, generator


def named_generators(item: object) -> dict[str, Any]:
    """Finds the generators among an object's attributes, by names such as ".rng"."""
    return {f".{name}": value for name, value in attributes(item).items() if is_generator(value)}


def set_generators(states: dict[str, Any], own: dict[str, Any]) -> None:
    """Gives each state to the generator of its name: a global one, or one of `own`."""
    for name, rng_state in states.items():
        if name in GLOBAL_GENERATORS:
            GLOBAL_GENERATORS[name].set(rng_state)
        elif name in own:
            set_generator_state(own[name], rng_state)


def has_state(item: object) -> bool:
    """Whether it has its own `state_dict` and `load_state_dict`."""
    # The class is asked, since a wrapper that forwards every name may forward these wrongly.
    return hasattr(type(item), "state_dict") and hasattr(type(item), "load_state_dict")


def encode_rng_state(state: object) -> str:
    """Encodes a generator's state: torch's in base64, and NumPy's and Python's in JSON."""
    if isinstance(state, torch.Tensor):
        return base64.b64encode(state.numpy().tobytes()).decode()
    return json.dumps(state, default=lambda array: array.tolist(), separators=(",", ":"))


def decode_rng_state(text: str) -> Any:
    """Decodes the result of `encode_rng_state`. NumPy's state is a dict, and Python's a tuple."""
    if text.startswith("{"):
        return json.loads(text)
    if text.startswith("["):
        version, words, spare_normal = json.loads(text)
        return version, tuple(words), spare_normal
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
