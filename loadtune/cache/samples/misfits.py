"""The reasons why a sample, or a whole dataset, cannot be cached."""

from enum import Enum
from typing import NamedTuple


class MisfitCause(Enum):
    """The kind of a reason. Its value is stored as `Savings.cause`, and chooses the advice."""

    OTHER = ""
    DRAWS = "draws"
    BATCH_DRAWS = "batch-draws"
    OUTPUT = "output"
    NEIGHBOURS = "neighbours"
    NO_LIST = "no-list"
    UNSTEADY = "unsteady"
    HISTORY = "history"
    FALLBACK = "fallback"
    COPY = "copy"
    BUDGET = "budget"


class Misfit(NamedTuple):
    """A reason in words for the user, its kind, and the line of the user's code at fault."""

    why: str
    cause: MisfitCause = MisfitCause.OTHER
    location: str = ""


def is_draw(misfit: Misfit | None) -> bool:
    return misfit is not None and misfit.cause is MisfitCause.DRAWS
