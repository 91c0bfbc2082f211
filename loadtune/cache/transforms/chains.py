"""A transform as a row of steps. A container is opened only if it is seen to do nothing else."""

import copy
import operator
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from loadtune.cache.transforms import monai
from loadtune.cache.transforms.trace import OutputUsed, TracedOutput, TraceSlot
from loadtune.pipeline.nested import attributes
from loadtune.state.draws import Draws

# A bound that no real pipeline reaches, and that ends one that holds itself.
_DEEPEST = 8


class Chain:
    """Calling `steps` in turn is the same as calling `transform`. With no `draws`, it is whole."""

    def __init__(self, transform: Any, draws: Draws | None) -> None:
        self.transform = transform
        self._containers: list[Any] = []
        self.steps = [transform] if draws is None else list(self._opened(transform, draws, 0))
        self._contents = self._look()
        # What is learnt of one chain holds for all with the same steps.
        names = (getattr(step, "__qualname__", None) or type(step).__name__ for step in self.steps)
        self.signature = ", ".join(map(str, names)) + ("(...)" if draws is None else "")
        # For each kind of image, the table that stands for the last steps.
        self.tables: dict[Any, Any] = {}

    def is_of(self, transform: Any) -> bool:
        # A bound method is a new object each time.
        is_method = type(transform).__name__.endswith("method")
        return transform is self.transform or (is_method and transform == self.transform)

    def has_changed(self) -> bool:
        now = self._look()
        return len(now) != len(self._contents) or not all(map(operator.is_, now, self._contents))

    def _look(self) -> list[Any]:
        values = [value for each in self._containers for value in attributes(each).values()]
        return [*values, *(step for value in values for step in _steps_in(value))]

    def _opened(self, item: Any, draws: Draws, depth: int) -> Iterator[Any]:
        if monai.runs_in_turn(item):
            yield from monai.steps_of(item, self._containers)
            return
        for name, value in attributes(item).items() if depth < _DEEPEST else ():
            if (steps := _steps_in(value)) and _only_passes_on(item, name, draws):
                self._containers.append(item)
                for step in steps:
                    yield from self._opened(step, draws, depth + 1)
                return
        yield item


def _steps_in(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        members = value.values() if isinstance(value, dict) else value
        return list(members) if all(map(callable, members)) else []
    return []


class _Stubs:
    """Stand in for a container's steps, and hand it sealed values."""

    def __init__(self) -> None:
        self.called, self.last, self.is_broken = 0, TracedOutput(TraceSlot(self, None)), False

    def step(self, place: int, /, *args: Any, **kwargs: Any) -> TracedOutput:
        if place != self.called or kwargs or len(args) != 1 or args[0] is not self.last:
            self.touch()
        self.called, self.last = place + 1, TracedOutput(TraceSlot(self, None))
        return self.last

    def touch(self, *_: Any) -> Any:
        self.is_broken = True
        raise OutputUsed

    pick = unpack = touch


def _only_passes_on(container: Any, name: str, draws: Draws) -> bool:
    """Whether a copy of it, with stubs for steps, calls each in turn and does nothing more."""
    stubs = _Stubs()
    real = attributes(container)[name]
    fakes = [partial(stubs.step, place) for place in range(len(real))]
    with draws.taken_back(), suppress(Exception, OutputUsed):
        twin = copy.copy(container)
        if twin is container:
            return False
        own = vars(twin)
        own[name] = dict(zip(real, fakes, strict=True)) if isinstance(real, dict) else fakes
        before = list(own.values())
        mark = draws.mark()
        with draws.closely():
            output = twin(stubs.last)
        is_still = len(own) == len(before) and all(map(operator.is_, own.values(), before))
        is_whole = output is stubs.last and stubs.called == len(fakes) and not stubs.is_broken
        return is_whole and is_still and draws.mark() == mark
    return False
