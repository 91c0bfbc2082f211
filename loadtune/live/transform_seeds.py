"""Seeds the generators of a dataset's transforms for each batch, wherever that is made."""

import weakref
from dataclasses import dataclass, field

import torch

from loadtune.pipeline.forecast import seed_of_epoch
from loadtune.pipeline.hooks import Fetch, FetchHook
from loadtune.pipeline.keys import Request
from loadtune.pipeline.source import Source
from loadtune.pipeline.stage import FetchedBatch
from loadtune.state.draws import GeneratorStates
from loadtune.state.transforms import generators_with_owners, has_no_seed, transform_generators
from loadtune.system.generators import generator_digest
from loadtune.system.rng import derive_seed

# torch's own first seed is random and far longer than any that people choose.
_LONGEST_CHOSEN_SEED = 2**44


@dataclass
class _TransformHistory:
    """The passes that one transform has had, in whichever datasets and loaders."""

    count: int = 0
    # The seed of the first pass that found the generators in each state.
    first_seeds: dict[int, int] = field(default_factory=dict)
    last_generators: list[object] = field(default_factory=list)


# By the id of a dataset's outermost transform, which may not be hashable.
_histories: dict[int, _TransformHistory] = {}


def seed_of_pass(source: Source, epoch_seed: int, generator: torch.Generator | None) -> int | None:
    """Derives the seed of the dataset's transforms for a new pass, if they hold any generator.

    `epoch_seed` came from the loader's `generator`. No generator is moved.
    """
    found = generators_with_owners(source)
    if not found:
        return None
    _, outermost = found[0]
    history = _history_of(outermost)
    seeded = [each for each, owner in found if not has_no_seed(owner)]
    state = derive_seed(*map(generator_digest, seeded))
    # Albumentations and MONAI both make new generators when they are given a seed.
    are_all_new = set(map(id, seeded)).isdisjoint(map(id, history.last_generators))
    history.last_generators = seeded
    history.count += 1
    if seeded and are_all_new and state in history.first_seeds:
        return history.first_seeds[state]
    is_torch_seeded = (generator or torch.default_generator).initial_seed() < _LONGEST_CHOSEN_SEED
    if seeded and not is_torch_seeded:
        # Then the transforms' own seed alone is to make the run repeatable.
        epoch_seed = seed_of_epoch(history.count)
    seed = derive_seed(state, epoch_seed)
    history.first_seeds.setdefault(state, seed)
    return seed


def _history_of(transform: object) -> _TransformHistory:
    key = id(transform)
    if key not in _histories:
        finalizer = weakref.finalize(transform, _histories.pop, key)
        finalizer.atexit = False
        _histories[key] = _TransformHistory()
    return _histories[key]


class TransformSeeding(FetchHook):
    """Adds the transforms' generators to each request, so that they are seeded for its batch.

    Those that `worker_init_fn` has seeded are left out. Generators that were equal get the same
    salt and so stay equal, as for one pipeline for images and one for masks.
    """

    def __init__(self) -> None:
        # Set only in a worker: each generator with its digest from before `worker_init_fn`.
        self._inherited: list[tuple[object, int]] | None = None
        self._salted: tuple[tuple[object, int], ...] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        # A worker must find the generators in its own copy of the dataset.
        return TransformSeeding, ()

    def on_worker_start(self, source: Source) -> None:
        self._inherited = _generators_with_digests(source)
        self._salted = None

    def around_fetch(self, source: Source, request: Request, fetch: Fetch) -> FetchedBatch:
        if request.transform_seed is None or request.seed is None:
            return fetch(request)
        if self._salted is None:
            self._salted = self._salted_generators(source)
        request = request._replace(generators=self._salted)
        if self._inherited is not None:
            return fetch(request)
        # In the loop's process they are the user's own, and must be left as they were.
        before = GeneratorStates([each for each, _ in self._salted], has_globals=False)
        try:
            return fetch(request)
        finally:
            before.restore()

    def _salted_generators(self, source: Source) -> tuple[tuple[object, int], ...]:
        found = self._inherited
        if found is None:
            found = _generators_with_digests(source)
        digests = [digest for _, digest in found]
        return tuple(
            (generator, digests.index(digest))
            for generator, digest in found
            if generator_digest(generator) == digest
        )


def _generators_with_digests(source: Source) -> list[tuple[object, int]]:
    return [(each, generator_digest(each)) for each in transform_generators(source)]
