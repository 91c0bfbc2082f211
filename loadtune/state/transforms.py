"""Finds the generators that albumentations and MONAI keep in their transforms.

Each of torch's workers gets a copy of these, and repeats the others' draws. loadtune seeds them.
"""

import sys
from typing import Any

from loadtune.pipeline.nested import attributes
from loadtune.pipeline.source import Source
from loadtune.state.graph.walk import HELD, Graph
from loadtune.system.code_owners import package_of
from loadtune.system.generators import is_generator

# By package: the method by which a transform of theirs invites a seed.
_SEEDED_BY = {"albumentations": "set_random_seed", "monai": "set_random_state"}


def transform_generators(source: Source) -> list[Any]:
    """The transforms' generators, in an order that is the same in every process."""
    return [generator for generator, _ in generators_with_owners(source)]


def generators_with_owners(source: Source) -> list[tuple[Any, Any]]:
    """Each generator, with the transform that holds it.

    An iterable dataset has none, since its workers may need to agree on their draws.
    """
    if source.iterable or not _SEEDED_BY.keys() & sys.modules.keys():
        return []
    found: dict[int, tuple[Any, Any]] = {}
    for node in Graph.of(source, HELD).nodes:
        if not _takes_seed(type(node.item)):
            continue
        for generator in _generators_of(node.item):
            found.setdefault(id(generator), (generator, node.item))
    return list(found.values())


def has_no_seed(transform: object) -> bool:
    """Whether the transform is known to be unseeded. Only albumentations notes its seed."""
    return attributes(transform).get("seed", 0) is None


def _takes_seed(kind: type) -> bool:
    return any(_SEEDED_BY.get(package_of(base), "") in vars(base) for base in kind.__mro__)


def _generators_of(transform: object) -> list[object]:
    """Its generators. One that was never seeded may use a generator of its class."""
    values: dict[str, object] = {}
    for base in reversed(type(transform).__mro__):
        values.update(vars(base))
    values.update(attributes(transform))
    return list(filter(is_generator, values.values()))
