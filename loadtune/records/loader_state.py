"""The format of `DataLoader.state_dict()`: dicts, lists, numbers and text, with a version."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

import msgspec

from loadtune.records.errors import LoadtuneError

FORMAT = "loadtune-loader"
FORMAT_VERSION = 1

Count = Annotated[int, msgspec.Meta(ge=0)]


class Unusable(Exception):
    """Says why a state cannot be carried on from."""


class SavedMoment(TypedDict):
    """What decides an order. Generators are text, which no `map_location` moves to a GPU."""

    generators: dict[str, str]
    epochs: dict[str, int]
    # From the samplers' own `state_dict`.
    states: dict[str, Any]


class SavedOrder(TypedDict):
    """A map-style epoch. The loop has had the batches below `reached`, but for those `owed`."""

    number: Count
    seed: int
    reached: Count
    owed: list[Count]
    # A checksum of the keys of the batch before `reached`.
    last_keys: int | None
    is_over: bool
    # When `iter()` was called, when the sampler was first asked, and after it was `asked` so often.
    opened: SavedMoment
    first: SavedMoment | None
    ahead: SavedMoment
    asked: Count
    # The samplers' own states before they gave batch `mark_at`.
    mark: dict[str, Any]
    mark_at: Count


class SavedWorker(TypedDict):
    """One worker's copy of a stream: its own `state`, and how many batches it has given `since`."""

    state: Any
    since: Count
    has_ended: bool


class SavedStream(TypedDict):
    """An iterable dataset's epoch. `marks` is None where the dataset has no state to give."""

    batches: Count
    workers: Count
    marks: list[SavedWorker] | None
    # Whose batch comes next; and the workers whose marks are from the end of the epoch before.
    turn: Count
    waiting: list[Count]
    is_over: bool
    opened: SavedMoment


class State(TypedDict):
    """`data` describes what it was saved from. `tuning` is the JSON of a `Learnt`."""

    format: str
    format_version: int
    data: dict[str, int | str | None]
    rank: Count
    # What the generators were seeded with, which tells whether another rank would draw the same.
    seeds: str
    epochs: Count
    # Whether the loop asks for a batch after the last, which may make the sampler draw.
    runs_out: bool
    now: SavedMoment
    dataset: Any
    order: SavedOrder | None
    stream: SavedStream | None
    tuning: str | None


def unsaved(reason: str) -> dict[str, Any]:
    return {"format": FORMAT, "format_version": FORMAT_VERSION, "unsaved": reason}


def read_state(state: Any) -> State | None:
    """None for an empty one, which is what a framework has of a loader that had no state."""
    if state is not None and not isinstance(state, Mapping):
        raise LoadtuneError(
            f"load_state_dict takes what state_dict() returned, not a {type(state).__name__}. "
            "To read it from a file, use torch.load."
        )
    if not state:
        return None
    version = state.get("format_version")
    if state.get("format") != FORMAT or not isinstance(version, int):
        raise Unusable("it was not saved by a loadtune.DataLoader")
    if version > FORMAT_VERSION:
        raise Unusable(
            f"its format_version is {version}, newer than the {FORMAT_VERSION} that this loadtune "
            "reads (upgrade loadtune)"
        )
    if "unsaved" in state:
        raise Unusable(f"saving it had failed ({state['unsaved']})")
    try:
        return msgspec.convert(dict(state), State)
    except msgspec.ValidationError as error:
        raise Unusable(f"it is damaged ({error})") from error
