"""Tells what kind of sampler a loader has, and what that sampler wraps and holds."""

from collections.abc import Iterator
from typing import Any

from torch.utils import data

from loadtune.pipeline.nested import attributes
from loadtune.system.generators import is_generator

# These draw from the global generators only when they are first asked.
_PLAIN = (
    list,
    range,
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
# So do Accelerate's, which every loader of a Trainer has.
_ACCELERATE_SAMPLERS = ("SeedableRandomSampler", "BatchSamplerShard", "SkipBatchSampler")
# More than real samplers have. It ends the walk of one that wraps itself.
_MOST_LAYERS = 8


def is_torch_sampler(index_sampler: object) -> bool:
    """Whether it is one of torch's own samplers, a list or a range, batched by torch or not."""
    return type(inner_sampler(index_sampler)) in _PLAIN


def is_safe_to_read_ahead(index_sampler: object) -> bool:
    """Whether it can be read ahead with no care for the global generators, or for the loop."""
    return all(_is_well_known_class(type(layer)) for layer in layers_of(index_sampler))


def layers_of(sampler: object) -> Iterator[Any]:
    """Yields a sampler, and then each that it wraps."""
    for _ in range(_MOST_LAYERS):
        if sampler is None:
            return
        yield sampler
        own = attributes(sampler)
        sampler = own.get("batch_sampler", own.get("sampler"))


def inner_sampler(index_sampler: object) -> Any:
    """Unwraps torch's `BatchSampler`. Any other sampler is returned as it is."""
    return index_sampler.sampler if type(index_sampler) is data.BatchSampler else index_sampler


def own_generators(index_sampler: object) -> Iterator[Any]:
    """Yields the random generators that the sampler's layers hold as attributes."""
    for layer in layers_of(index_sampler):
        yield from filter(is_generator, attributes(layer).values())


def _is_well_known_class(kind: type) -> bool:
    if kind in _PLAIN or kind is data.BatchSampler:
        return True
    return kind.__module__ == "accelerate.data_loader" and kind.__name__ in _ACCELERATE_SAMPLERS
