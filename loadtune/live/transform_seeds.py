"""Seeds the generators of a dataset's transforms for each batch, wherever that is made."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from loadtune.pipeline.forecast import seed_of_epoch
from loadtune.pipeline.hooks import Hook
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source
from loadtune.state.draws import GeneratorStates
from loadtune.state.transforms import generators_with_owners, has_no_seed, transform_generators
from loadtune.system.rng import derive_seed
from loadtune.system.snapshot import generator_digest

T = TypeVar("T")
# torch's own first seed is random and far longer than any that people choose.
_LONGEST_CHOSEN_SEED = 2**44


@dataclass
class _Passes:
    """The passes that one transform has had, in whichever datasets and loaders."""

    count: int = 0
    # The seed of the first pass that found the generators in each state.
    first_seeds: dict[int, int] = field(default_factory=dict)
    last_generators: list[Any] = field(default_factory=list)


# By the id of a dataset's outermost transform, which may not be hashable.
_passes: dict[int, _Passes] = {}


def seed_of_pass(source: Source, epoch_seed: int, generator: torch.Generator | None) -> int | None:
    """The seed for the dataset's transforms in a new pass, or None if they hold no generator.

    `epoch_seed` came from the loader's `generator`. No generator is moved.
    """
    found = generators_with_owners(source)
    if not found:
        return None
    passes = _passes_of(found[0][1])
    seeded = [each for each, owner in found if not has_no_seed(owner)]
    state = derive_seed(*map(generator_digest, seeded))
    # Both libraries make new generators when they are given a seed.
    was_seeded_again = seeded and not set(map(id, seeded)) & set(map(id, passes.last_generators))
    passes.last_generators = seeded
    passes.count += 1
    if was_seeded_again and state in passes.first_seeds:
        return passes.first_seeds[state]
    is_torch_seeded = (generator or torch.default_generator).initial_seed() < _LONGEST_CHOSEN_SEED
    if seeded and not is_torch_seeded:
        # Then the transforms' own seed alone is to make the run repeatable.
        epoch_seed = seed_of_epoch(passes.count)
    seed = derive_seed(state, epoch_seed)
    passes.first_seeds.setdefault(state, seed)
    return seed


def _passes_of(transform: Any) -> _Passes:
    if id(transform) not in _passes:
        weakref.finalize(transform, _passes.pop, id(transform)).atexit = False
        _passes[id(transform)] = _Passes()
    return _passes[id(transform)]


class TransformSeeding(Hook):
    """Adds the generators to each request, but for those that `worker_init_fn` has seeded.

    Generators that were equal stay equal, as for one pipeline for images and one for masks.
    """

    def __init__(self) -> None:
        # In a worker: the generators before `worker_init_fn`, each with its digest.
        self._inherited: list[tuple[Any, int]] | None = None
        self._salted: tuple[tuple[Any, int], ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TransformSeeding, ()

    def on_worker_start(self, source: Source) -> None:
        self._inherited = [(each, generator_digest(each)) for each in transform_generators(source)]
        self._salted = None

    def around_fetch(self, source: Source, request: Request, fetch: Callable[[Request], T]) -> T:
        if request.transform_seed is None or request.seed is None:
            return fetch(request)
        if self._salted is None:
            self._salted = self._salted_generators(source)
        request = request._replace(generators=self._salted)
        if self._inherited is not None:
            return fetch(request)
        users_own = GeneratorStates([each for each, _ in self._salted], has_globals=False)
        try:
            return fetch(request)
        finally:
            users_own.restore()

    def _salted_generators(self, source: Source) -> tuple[tuple[Any, int], ...]:
        found = self._inherited
        if found is None:
            found = [(each, generator_digest(each)) for each in transform_generators(source)]
        digests = [digest for _, digest in found]
        untouched = (pair for pair in found if generator_digest(pair[0]) == pair[1])
        return tuple((generator, digests.index(digest)) for generator, digest in untouched)
