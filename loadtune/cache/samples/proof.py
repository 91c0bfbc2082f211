"""Decides whether what one read made may be kept.

A fallback after a failed read, or a rare branch that draws, takes another route through the
dataset's code than the samples that the cache was tried on. Such an entry is kept only once a
second read has given the same.
"""

import sys
import zlib
from collections import namedtuple
from collections.abc import Set
from dis import opname
from inspect import CO_GENERATOR
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from loadtune.cache.samples.codec import Packed
from loadtune.system.code_owners import is_users_file

# Code raises and catches these to find its way. Any other is taken for a failure.
_ROUTINE_ERRORS = (LookupError, AttributeError, TypeError, StopIteration, GeneratorExit)
_ROUTINE_RAISERS = frozenset({"next", "__next__", "getattr", "__getattr__", "__getitem__", "index"})
_RETURNS = frozenset(number for number, name in enumerate(opname) if "RETURN" in name)
# Rule of thumb: a larger part with nothing but zeros stands in for an image that was not read.
_LEAST_BLANK_BYTES = 64
_MAKES_NAMED_TUPLE = namedtuple("Any", "").__new__.__code__.co_names
_DATACLASS_METHODS = frozenset({"__init__", "__eq__", "__hash__", "__repr__"})

# By id. Each holds its code, so that no other gets that id.
_sites: dict[int, tuple[CodeType, list[int]]] = {}
# The ids of those that are not followed. Most calls are between two of them, and need no look.
UNFOLLOWED: set[int] = set()


class Route:
    """The turns that one read takes in the dataset's code: from each call or return to the next.

    Pass `on_call` and `UNFOLLOWED` to `Draws.closely`.
    """

    def __init__(self) -> None:
        self.turns: set[int] = set()
        # Whether the dataset's code has handled an error.
        self.has_failure = False
        # Off during the steps that a hit does again.
        self.is_followed = True
        self._outer_error = sys.exc_info()[1]
        self._last = 0

    def is_among(self, proved: Set[int]) -> bool:
        """It has no turns where another profiler kept it from hearing any."""
        return bool(self.turns) and self.turns <= proved

    def on_call(self, frame: FrameType, event: str, callee: Any) -> None:
        if not self.is_followed:
            return
        if event == "return" and _is_followed(frame.f_back) and _has_raised(frame):
            self._note_error(frame.f_code.co_name)
        caller = frame.f_back if event == "call" else frame
        if caller is None or not (sites := _sites_in(caller.f_code)):
            return
        site = sites[caller.f_lasti // 2]
        self.turns.add((self._last * 31 + site) & 0xFFFFFFFF)
        self._last = site
        if event == "c_exception":
            self._note_error(getattr(callee, "__name__", ""))
        error = sys.exc_info()[1]
        if error is not None and error is not self._outer_error:
            self.has_failure = self.has_failure or not isinstance(error, _ROUTINE_ERRORS)

    def _note_error(self, function: str) -> None:
        """A handler that calls nothing never shows its error, so the call that raised counts."""
        self.has_failure = self.has_failure or function not in _ROUTINE_RAISERS


def is_blank(entry: Packed) -> bool:
    largest = max(entry, key=len)
    return len(largest) >= _LEAST_BLANK_BYTES and not np.frombuffer(largest, np.uint8).any()


def _is_followed(frame: FrameType | None) -> bool:
    return frame is not None and bool(_sites_in(frame.f_code))


def _has_raised(frame: FrameType) -> bool:
    """For a frame that is being left."""
    code = frame.f_code
    return not code.co_flags & CO_GENERATOR and code.co_code[frame.f_lasti] not in _RETURNS


def _sites_in(code: CodeType) -> list[int]:
    """A number for each instruction, the same in every process. Empty for code that is not
    followed: a library's, but for datasets."""
    # Hashing a code object takes longer than all else that is done for a call.
    if (known := _sites.get(id(code))) is None:
        known = _sites[id(code)] = code, _numbered(code) if _is_datasets(code) else []
        if not known[1]:
            UNFOLLOWED.add(id(code))
    return known[1]


def _numbered(code: CodeType) -> list[int]:
    """The instructions of one expression share a number. Which of them is running during a call
    depends on whether the callee is in C, and a worker may have replaced that."""
    start = zlib.crc32(f"{code.co_name} {code.co_firstlineno}".encode() + code.co_code)
    sites = [start + place for place in range(len(code.co_code) // 2)]
    firsts: dict[Any, int] = {}
    # Python 3.10 has no positions, and one instruction for a call.
    for place, position in enumerate(getattr(code, "co_positions", tuple)()):
        if None not in position:
            sites[place] = firsts.setdefault(position, sites[place])
    return sites


def _is_datasets(code: CodeType) -> bool:
    # Named tuples and dataclasses have generated code, with no file to tell whose it is.
    is_of_dataclass = code.co_filename == "<string>" and code.co_name in _DATACLASS_METHODS
    if is_of_dataclass or code.co_names == _MAKES_NAMED_TUPLE:
        return False
    if is_users_file(code.co_filename):
        return True
    return code.co_name in ("__getitem__", "__getitems__") and _reads_a_dataset(Dataset, code)


def _reads_a_dataset(kind: type, code: CodeType) -> bool:
    """Whether `code` is the method of its name in this class, or in a subclass."""
    if getattr(vars(kind).get(code.co_name), "__code__", None) is code:
        return True
    subclasses: list[type] = type.__subclasses__(kind)
    return any(_reads_a_dataset(subclass, code) for subclass in subclasses)
