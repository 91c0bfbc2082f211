"""Checks that a saved state fits the loader that loads it, and adapts it to another rank."""

from typing import Any

from torch.utils.data import DataLoader

from loadtune.live.resume.sampler_state import OrderSources
from loadtune.pipeline.samplers import inner_sampler, is_torch_sampler
from loadtune.pipeline.source import Source, epoch_length, length_of
from loadtune.records.loader_state import LoaderState, SavedSamplers, UnusableState

# Saved with each state. The keys are part of the format, and are also quoted to the user.
DataDescription = dict[str, int | str | None]
_KIND = "the kind of dataset"


def describe_data(
    loader: DataLoader[Any], source: Source, order_sources: OrderSources
) -> DataDescription:
    sampler = inner_sampler(order_sources.sampler)
    return {
        _KIND: "iterable" if source.iterable else "map-style",
        "the number of samples": length_of(source.dataset),
        "the batch size": source.batch_size,
        "the sampler": None if source.iterable else type(sampler).__name__,
        "the number of ranks": getattr(sampler, "num_replicas", None),
        "drop_last": str(source.drop_last),
        # Only a sampler that gives all of its epochs one length has a length to compare.
        "the number of batches": epoch_length(loader, source)
        if is_torch_sampler(sampler)
        else None,
    }


def check_same_data(saved: DataDescription, now: DataDescription) -> None:
    """Raises Unusable for the first difference."""
    for name, value in now.items():
        if saved.get(name, value) != value:
            raise UnusableState(f"it is from other data: {name} was {saved[name]}, and is {value}")


def adapt_to_this_rank(state: LoaderState, order_sources: OrderSources) -> None:
    """Strips another rank's state of what holds only for that rank.

    A framework may save one rank's state and give it to all. The count of batches holds for them.
    """
    order = state["order"]
    iterable = state["stream"]
    sampler_states: list[SavedSamplers | None] = [state["now"]]
    state["seedings"] = []
    if state["data"].get(_KIND) == "iterable":
        state["dataset"] = None
    if order is not None:
        order.update({"last_keys": None, "mark": {}, "mark_at": 0, "repeats": []})
        sampler_states += [order["opened"], order["first"], order["ahead"]]
    if iterable is not None:
        iterable.update({"marks": None, "turn": 0, "waiting": []})
        sampler_states.append(iterable["opened"])
    if state["seeds"] != order_sources.seeds() and not order_sources.know_their_rank:
        # Ranks that differ only in their seeds would all read the saved rank's samples.
        for sampler_state in filter(None, sampler_states):
            sampler_state.update({"generators": {}, "states": {}})
