"""Flattens MONAI's `Compose`, which looks at the values that it passes on and so fails on stubs."""

import copy
import sys
from typing import Any


class ComposedStep:
    """One step, run by a copy of its `Compose`, which maps it over a list of crops as before."""

    def __init__(self, compose: Any, step: Any) -> None:
        self.compose = copy.copy(compose)
        self.compose.transforms = (step.compose if type(step) is ComposedStep else step,)
        self.__qualname__ = getattr(step, "__qualname__", None) or type(step).__name__

    def __call__(self, value: Any) -> Any:
        return self.compose(value)


def is_sequential(item: Any) -> bool:
    """Whether it is a `Compose` that finishes each step before the next.

    `OneOf`, `RandomOrder` and `SomeOf` have a call of their own. A lazy one merges its steps.
    """
    compose = getattr(sys.modules.get("monai.transforms.compose"), "Compose", None)
    if compose is None or not issubclass(type(item), compose):
        return False
    return type(item).__call__ is compose.__call__ and item.lazy is False and bool(item.transforms)


def steps_of(compose: Any, containers: list[Any]) -> list[ComposedStep]:
    """Flattens a `Compose` and any within it, and adds each to `containers`."""
    containers.append(compose)
    steps: list[ComposedStep] = []
    for step in compose.transforms:
        if is_sequential(step) and _passes_lists_whole(compose):
            steps += [ComposedStep(compose, inner) for inner in steps_of(step, containers)]
        else:
            steps.append(ComposedStep(compose, step))
    return steps


def _passes_lists_whole(compose: Any) -> bool:
    """Whether a `Compose` within it is called once for a list or a tuple.

    Some versions call it for each member, and its steps would then draw in another order.
    """
    given = []

    class ComposeSpy(sys.modules["monai.transforms.compose"].Compose):  # type: ignore[misc, name-defined]
        """Notes what it is called with."""

        def __init__(self) -> None:
            # The constructor would draw a seed.
            self._lazy = False

        def __call__(self, *args: Any, **_: Any) -> None:
            given.append(args)

    ComposedStep(compose, ComposeSpy())((0, 1))
    return given == [((0, 1),)]
