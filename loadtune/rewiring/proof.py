"""Decides whether what one read made may be kept.

A fallback after a failed read, or a rare branch that draws, takes another route through the
dataset's code than the samples that the cache was tried on. Such an entry is kept only once a
second read has given the same.
"""

import sys
import zlib
from collections import namedtuple
from collections.abc import Set
from functools import lru_cache
from types import CodeType, FrameType

import numpy as np
from torch.utils.data import Dataset

from loadtune.rewiring.packing import Packed
from loadtune.system.code_owners import is_users_file

# Code raises and catches these to find its way. Any other is taken for a failure.
_ROUTINE_ERRORS = (LookupError, AttributeError, TypeError, StopIteration, GeneratorExit)
# Rule of thumb: a larger part with nothing but zeros stands in for an image that was not read.
_LEAST_BLANK_BYTES = 64
_MAKES_NAMED_TUPLE = namedtuple("Any", "").__new__.__code__.co_names


class Route:
    """The turns that one read takes in the dataset's code: from each call or return to the next.

    Pass `on_call` to `Draws.closely`.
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

    def on_call(self, frame: FrameType, event: str) -> None:
        caller = frame.f_back if event == "call" else frame
        if not self.is_followed or caller is None or not (code := _number_of(caller.f_code)):
            return
        site = code + caller.f_lasti
        self.turns.add((self._last * 31 + site) & 0xFFFFFFFF)
        self._last = site
        error = sys.exc_info()[1]
        if error is not None and error is not self._outer_error:
            self.has_failure = self.has_failure or not isinstance(error, _ROUTINE_ERRORS)


def is_blank(entry: Packed) -> bool:
    largest = max(entry, key=len)
    return len(largest) >= _LEAST_BLANK_BYTES and not np.frombuffer(largest, np.uint8).any()


@lru_cache(maxsize=4096)
def _number_of(code: CodeType) -> int:
    """The same in every process. 0 for code that is not followed: a library's, but for datasets."""
    # A library's named tuple is made by generated code, which has no file to tell whose it is.
    if code.co_names == _MAKES_NAMED_TUPLE:
        return 0
    is_dataset = code.co_name == "__getitem__" and _reads_a_dataset(Dataset, code)
    if not is_users_file(code.co_filename) and not is_dataset:
        return 0
    return zlib.crc32(f"{code.co_name} {code.co_firstlineno}".encode() + code.co_code) or 1


def _reads_a_dataset(kind: type, code: CodeType) -> bool:
    """Whether `code` is the `__getitem__` of this class, or of a subclass."""
    if getattr(vars(kind).get("__getitem__"), "__code__", None) is code:
        return True
    return any(_reads_a_dataset(subclass, code) for subclass in type.__subclasses__(kind))
