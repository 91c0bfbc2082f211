"""All that decides a loader's order of samples, as it stands at one moment."""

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

from loadtune.pipeline.nested import attributes
from loadtune.pipeline.samplers import is_plain, layers_of
from loadtune.records.loader_state import SavedMoment
from loadtune.state.summary import checksum
from loadtune.system import torch_internals
from loadtune.system.snapshot import generator_state, is_generator, set_generator_state


class _Global(NamedTuple):
    """How a global generator's state is read and written."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


GLOBALS = {
    "torch": _Global(torch.get_rng_state, torch.set_rng_state),
    "python": _Global(random.getstate, random.setstate),
    "numpy": _Global(partial(np.random.get_state, legacy=False), np.random.set_state),
}
# What samplers that give each rank its own share call that rank.
_RANK_NAMES = ("rank", "process_index", "num_replicas", "world_size")


@dataclass(frozen=True)
class SamplerState:
    """Taken in every epoch, so it is turned into text only when it is saved."""

    generators: dict[str, Any]
    epochs: dict[str, int]
    states: dict[str, Any]

    @classmethod
    def load(cls, saved: SavedMoment) -> "SamplerState":
        generators = {name: from_text(text) for name, text in saved["generators"].items()}
        return cls(generators, saved["epochs"], saved["states"])

    def saved(self) -> SavedMoment:
        states = copy.deepcopy(self.states)
        return {"generators": dict(self._texts), "epochs": dict(self.epochs), "states": states}

    @cached_property
    def _texts(self) -> dict[str, str]:
        return {name: to_text(state) for name, state in self.generators.items()}


class OrderSources:
    """A loader's samplers, or its iterable dataset; and the generators that they draw from."""

    def __init__(self, loader: Any) -> None:
        self.sampler = torch_internals.index_sampler(loader)
        self.generator = loader.generator
        is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        layers = [loader.dataset] if is_stream else layers_of(self.sampler)
        self.layers = {str(depth): layer for depth, layer in enumerate(layers)}
        own = {} if is_stream else self.layers
        self._stateful = {depth: layer for depth, layer in own.items() if has_state(layer)}
        self._globals = ["torch"] if not is_stream and is_plain(self.sampler) else list(GLOBALS)

    @property
    def has_states(self) -> bool:
        return bool(self._stateful)

    @property
    def know_their_rank(self) -> bool:
        return any(hasattr(layer, n) for layer in self.layers.values() for n in _RANK_NAMES)

    def seeds(self) -> str:
        own = (g for _, g in self._generators() if isinstance(g, torch.Generator))
        return repr([g.initial_seed() for g in (torch.default_generator, *own)])

    def epochs(self) -> dict[str, int]:
        found = ((depth, getattr(layer, "epoch", None)) for depth, layer in self.layers.items())
        return {depth: int(epoch) for depth, epoch in found if isinstance(epoch, int | np.integer)}

    def states(self) -> dict[str, Any]:
        """A sampler may have none to give yet. torch's loader never asks, so that is no error."""
        states = {}
        for depth, layer in self._stateful.items():
            with suppress(Exception):
                states[depth] = copy.deepcopy(layer.state_dict())
        return states

    def moment(self, *, with_globals: bool = False) -> SamplerState:
        generators = {name: generator_state(each) for name, each in self._generators()}
        generators |= {name: GLOBALS[name].get() for name in self._globals if with_globals}
        return SamplerState(generators, self.epochs(), self.states())

    def restore(self, moment: SamplerState, *, rewinds: bool = False) -> None:
        """Unless it `rewinds`, a sampler that is in its state is left alone: loading one may also
        set where its next pass begins."""
        held = {} if rewinds or not moment.states else self.states()
        for depth, state in moment.states.items():
            if depth in self._stateful and (
                rewinds or checksum(held.get(depth)) != checksum(state)
            ):
                self._stateful[depth].load_state_dict(copy.deepcopy(state))
        self.set_epochs(moment.epochs)
        own = dict(self._generators())
        for name, state in moment.generators.items():
            if name in GLOBALS:
                GLOBALS[name].set(state)
            elif name in own:
                set_generator_state(own[name], state)

    def set_epochs(self, epochs: dict[str, int]) -> None:
        for depth, layer in self.layers.items():
            if (now := self.epochs().get(depth)) is not None and now != epochs.get(depth, now):
                getattr(layer, "set_epoch", partial(setattr, layer, "epoch"))(epochs[depth])

    def are_past(self, moment: SamplerState) -> bool:
        """Whether the loop has gone on to a later epoch, with `set_epoch`."""
        return any(now > moment.epochs.get(depth, now) for depth, now in self.epochs().items())

    def _generators(self) -> Iterator[tuple[str, Any]]:
        if self.generator is not None:
            yield "loader", self.generator
        for depth, layer in self.layers.items():
            yield from ((depth + name, each) for name, each in named_generators(layer).items())


def named_generators(item: Any) -> dict[str, Any]:
    """By their attributes' names, each after a dot."""
    return {f".{name}": value for name, value in attributes(item).items() if is_generator(value)}


def has_state(item: Any) -> bool:
    """Asked of the class, since a wrapper that forwards every name may forward these wrongly."""
    return hasattr(type(item), "state_dict") and hasattr(type(item), "load_state_dict")


def to_text(state: Any) -> str:
    if isinstance(state, torch.Tensor):
        return base64.b64encode(state.numpy().tobytes()).decode()
    return json.dumps(state, default=lambda array: array.tolist(), separators=(",", ":"))


def from_text(text: str) -> Any:
    if text.startswith("{"):
        return json.loads(text)
    if text.startswith("["):
        version, words, spare_normal = json.loads(text)
        return version, tuple(words), spare_normal
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
