"""Flattens a transform, such as a `Compose` or a `Sequential`, into the list of its steps."""

import copy
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from loadtune.cache.samples.transforms import monai
from loadtune.cache.samples.transforms.lookup_table import ImageFormat, LookupTable
from loadtune.cache.samples.transforms.placeholders import OutputUsedError, Placeholder, Slot
from loadtune.pipeline.nested import attributes
from loadtune.state.draws import DrawDetector

Step = Callable[[Any], Any]

# A bound that no real pipeline reaches, and that ends one that holds itself.
_DEEPEST = 8


class Chain:
    """The `steps` that, called in turn, do the same as `transform`.

    A container is flattened only if it is seen to do nothing but call its steps. With no `draws`
    to watch it by, the whole transform is one step.
    """

    def __init__(self, transform: Any, draws: DrawDetector | None) -> None:
        self.transform = transform
        self._containers: list[Any] = []
        self.steps: list[Step] = [transform]
        if draws is not None:
            self.steps = list(self._flatten(transform, draws, depth=0))
        self._first_contents = self._contents()
        # What is learnt of one chain holds for all with the same signature.
        self.signature = ", ".join(map(_name_of, self.steps))
        if draws is None:
            self.signature += "(...)"
        # The tables that replace its last steps. None for a format that no table can serve.
        self.tables: dict[ImageFormat, LookupTable | None] = {}

    def is_of(self, transform: Any) -> bool:
        # A bound method is a new object each time.
        is_method = type(transform).__name__.endswith("method")
        return transform is self.transform or (is_method and transform == self.transform)

    def has_changed(self) -> bool:
        """Whether a container has been given another step or attribute since it was flattened."""
        return not _are_identical(self._contents(), self._first_contents)

    def _contents(self) -> list[Any]:
        values = [value for each in self._containers for value in attributes(each).values()]
        return [*values, *(step for value in values for step in _steps_in(value))]

    def _flatten(self, item: Any, draws: DrawDetector, depth: int) -> Iterator[Step]:
        if monai.is_sequential(item):
            yield from monai.steps_of(item, self._containers)
            return
        steps = _inner_steps(item, draws) if depth < _DEEPEST else []
        if not steps:
            yield item
            return
        self._containers.append(item)
        for step in steps:
            yield from self._flatten(step, draws, depth + 1)


def _name_of(step: Step) -> str:
    return str(getattr(step, "__qualname__", None) or type(step).__name__)


def _are_identical(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _inner_steps(item: Any, draws: DrawDetector) -> list[Step]:
    """The steps that `item` calls in turn. Empty if it has none, or does anything more."""
    for name, value in attributes(item).items():
        steps = _steps_in(value)
        if steps and _only_calls_steps(item, name, draws):
            return steps
    return []


def _steps_in(value: object) -> list[Step]:
    if not isinstance(value, dict | list | tuple):
        return []
    members = value.values() if isinstance(value, dict) else value
    return list(members) if all(map(callable, members)) else []


class _StubSteps:
    """Replaces a container's steps, and checks that each gets the last one's output, unused."""

    def __init__(self) -> None:
        self.calls = 0
        self.last_output = Placeholder(Slot(self, None))
        self.has_failed = False

    def call(self, index: int, /, *args: Any, **kwargs: Any) -> Placeholder:
        if index != self.calls or kwargs or len(args) != 1 or args[0] is not self.last_output:
            self._fail()
        self.calls += 1
        self.last_output = Placeholder(Slot(self, None))
        return self.last_output

    def get_member(self, slot: Slot, key: Any) -> NoReturn:
        self._fail()

    def iterate(self, slot: Slot) -> NoReturn:
        self._fail()

    def on_use(self, slot: Slot) -> NoReturn:
        self._fail()

    def _fail(self) -> NoReturn:
        self.has_failed = True
        raise OutputUsedError


def _only_calls_steps(container: Any, name: str, draws: DrawDetector) -> bool:
    """Whether a copy of `container`, with stubs for its steps, only calls them in turn."""
    stubs = _StubSteps()
    real = attributes(container)[name]
    fakes = [partial(stubs.call, index) for index in range(len(real))]
    with draws.generators_kept(), suppress(Exception, OutputUsedError):
        twin = copy.copy(container)
        if twin is container:
            return False
        own = vars(twin)
        own[name] = dict(zip(real, fakes, strict=True)) if isinstance(real, dict) else fakes
        before = list(own.values())
        mark = draws.mark()
        with draws.tracing_calls():
            output = twin(stubs.last_output)
        if stubs.has_failed or stubs.calls != len(fakes) or output is not stubs.last_output:
            return False
        return _are_identical(list(own.values()), before) and draws.mark() == mark
    return False
