"""The format of `DataLoader.state_dict()`: dicts, lists, numbers and text, with a version."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

import msgspec

from loadtune.records.errors import LoadtuneError

FORMAT = "loadtune-loader"
FORMAT_VERSION = 2

Count = Annotated[int, msgspec.Meta(ge=0)]


class UnusableState(Exception):
    """A saved state cannot be resumed from. The message says why."""


class SavedSamplers(TypedDict):
    """The state of the samplers, which decides the order of an epoch."""

    # As text, which no `map_location` moves to a GPU.
    generators: dict[str, str]
    epochs: dict[str, int]
    # From the samplers' own `state_dict`.
    states: dict[str, Any]


class Seeding(TypedDict):
    """The `fingerprint` of a global generator, the loop's or worker 0's, as a pass began."""

    generator: Annotated[int, msgspec.Meta(ge=0, le=2)]
    fingerprint: int
    in_worker: bool
    # Of the first pass that began with this fingerprint.
    seed: int
    number: Count
    is_repeated: bool


class SavedEnding(TypedDict):
    """The pass that the loop was still in. If no batch of it is left, resuming it gives none."""

    # The samplers' epochs in that pass, and whether the loop is known to set them.
    epochs: dict[str, int]
    was_set: bool
    # Whether a framework is sure to come back.
    is_due: bool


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
    opened: SavedSamplers
    first: SavedSamplers | None
    ahead: SavedSamplers
    asked: Count
    # The samplers' own states before they gave batch `mark_at`.
    mark: dict[str, Any]
    mark_at: Count
    # Where the user's seeding made it repeat an earlier pass: as in `Request` and `SamplerEpoch`.
    repeats: list[Annotated[list[int | None], msgspec.Meta(min_length=3, max_length=3)]]
    salts: Annotated[list[int], msgspec.Meta(min_length=3, max_length=3)]


class SavedDraw(TypedDict):
    """The `state` of a global generator that an iterable dataset drew from, from `batch` on."""

    batch: int
    generator: str
    state: str
    # Whether the dataset had that generator to itself.
    is_branch: bool


class SavedStart(TypedDict):
    """An iterable dataset's own state and generators, before `iter` was called on it."""

    state: Any
    generators: dict[str, str]


class SavedCheck(TypedDict):
    """An iterator's state and the generators before a batch, with the `digests` of that batch."""

    iterator: Any
    generators: dict[str, str]
    digests: dict[str, int]


class SavedWorker(TypedDict):
    """One worker's copy of an iterable dataset, which has given `batches`."""

    batches: Count
    has_ended: bool
    # Its own state: at its end, or else before batch `at`, which `check` is about.
    state: Any
    at: Count
    check: SavedCheck | None
    start: SavedStart | None
    draws: list[SavedDraw]


def unread_worker() -> SavedWorker:
    return {
        "batches": 0,
        "has_ended": False,
        "state": None,
        "at": 0,
        "check": None,
        "start": None,
        "draws": [],
    }


class SavedIterable(TypedDict):
    """An iterable dataset's epoch. `marks` is None where only its batches could be counted."""

    batches: Count
    workers: Count
    marks: list[SavedWorker] | None
    # Whose batch comes next; and the workers whose marks are from the end of the epoch before.
    turn: Count
    waiting: list[Count]
    is_over: bool
    opened: SavedSamplers


class LoaderState(TypedDict):
    """A loader's whole state."""

    format: str
    format_version: int
    # Describes the dataset and the loader that it was saved from.
    data: dict[str, int | str | None]
    rank: Count
    # What the generators were seeded with, which tells whether another rank would draw the same.
    seeds: str
    epochs: Count
    # Whether the loop asks for a batch after the last, which may make the sampler draw.
    runs_out: bool
    now: SavedSamplers
    dataset: Any
    order: SavedOrder | None
    stream: SavedIterable | None
    ending: SavedEnding | None
    seedings: list[Seeding]
    # The JSON of a `TuningState`.
    tuning: str | None


def unsaved_state(reason: str) -> dict[str, Any]:
    """What `state_dict()` gives when saving has failed."""
    return {"format": FORMAT, "format_version": FORMAT_VERSION, "unsaved": reason}


def read_state(state: object) -> LoaderState | None:
    """Checks a saved state, and brings it to the current format.

    Returns None for an empty one, which is what a framework saves for a loader with no state.
    """
    if state is not None and not isinstance(state, Mapping):
        raise LoadtuneError(
            f"load_state_dict takes what state_dict() returned, not a {type(state).__name__}. "
            "To read it from a file, use torch.load."
        )
    if not state:
        return None
    version = state.get("format_version")
    if state.get("format") != FORMAT or not isinstance(version, int):
        raise UnusableState("it was not saved by a loadtune.DataLoader")
    if version > FORMAT_VERSION:
        raise UnusableState(
            f"its format_version is {version}, newer than the {FORMAT_VERSION} that this loadtune "
            "reads (upgrade loadtune)"
        )
    if "unsaved" in state:
        raise UnusableState(f"saving it had failed ({state['unsaved']})")
    try:
        return msgspec.convert(_from_format_1(state) if version == 1 else dict(state), LoaderState)
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        raise UnusableState(f"it is damaged ({error})") from error


def _from_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {**old, "ending": None, "seedings": []}
    order = old["order"]
    if order is not None:
        state["order"] = {**order, "repeats": [], "salts": [order["number"]] * 3}
    iterable = old["stream"]
    if iterable is not None and iterable["marks"] is not None:
        marks = [_worker_from_format_1(mark) for mark in iterable["marks"]]
        state["stream"] = {**iterable, "marks": marks}
    return state


def _worker_from_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    # Format 1 counted only the batches since the worker's state, so that state counts as one.
    at = 0 if old["state"] is None else 1
    own = {"state": old["state"], "at": at, "batches": at + old["since"]}
    return {**unread_worker(), **own, "has_ended": old["has_ended"]}
