"""Records which way one read goes through the dataset's code.

A fallback after a failed read, or a rare branch that draws, takes another path than the samples
that the cache was tried on. Such a sample is cached only once a second read has given the same.
"""

import sys
import zlib
from collections import namedtuple
from collections.abc import Set
from dis import opname
from inspect import CO_GENERATOR
from types import CodeType, FrameType

from torch.utils.data import Dataset

from loadtune.system.code_owners import is_users_file

# Code raises and catches these to find its way. Any other is taken for a failure.
_ROUTINE_ERRORS = (LookupError, AttributeError, TypeError, StopIteration, GeneratorExit)
_ROUTINE_RAISERS = frozenset({"next", "__next__", "getattr", "__getattr__", "__getitem__", "index"})
_RETURNS = frozenset(number for number, name in enumerate(opname) if "RETURN" in name)
_MAKES_NAMED_TUPLE = namedtuple("Any", "").__new__.__code__.co_names
_DATACLASS_METHODS = frozenset({"__init__", "__eq__", "__hash__", "__repr__"})

# What `_sites_in` has found, by the code's id. The code is held, so that no other gets that id.
_sites: dict[int, tuple[CodeType, list[int]]] = {}
# The ids of the code that is not followed. Most calls are within it, and need no look.
UNFOLLOWED: set[int] = set()


class CodePath:
    """A read's edges in the dataset's code, each from one call or return to the next.

    An edge is a hash of the two. `Draws` passes each call to `on_call`, but for `UNFOLLOWED` code.
    """

    def __init__(self) -> None:
        self.edges: set[int] = set()
        self.has_caught_error = False
        # Off during the steps that a hit does again.
        self.is_following = True
        self._outer_error = sys.exc_info()[1]
        self._last_site = 0

    def is_within(self, verified: Set[int]) -> bool:
        """Whether all its edges are `verified`. It has none if another profiler hid them."""
        return bool(self.edges) and self.edges <= verified

    def on_call(self, frame: FrameType, event: str, callee: object) -> None:
        if not self.is_following:
            return
        if event == "return" and _is_followed(frame.f_back) and _has_raised(frame):
            self._note_error(frame.f_code.co_name)
        caller = frame.f_back if event == "call" else frame
        if caller is None:
            return
        sites = _sites_in(caller.f_code)
        if not sites:
            return
        site = sites[caller.f_lasti // 2]
        self.edges.add((self._last_site * 31 + site) & 0xFFFFFFFF)
        self._last_site = site
        if event == "c_exception":
            self._note_error(getattr(callee, "__name__", ""))
        error = sys.exc_info()[1]
        is_new_error = error is not None and error is not self._outer_error
        if is_new_error and not isinstance(error, _ROUTINE_ERRORS):
            self.has_caught_error = True

    def _note_error(self, function: str) -> None:
        """Notes that a call has raised. A handler that calls nothing never shows its error."""
        if function not in _ROUTINE_RAISERS:
            self.has_caught_error = True


def _is_followed(frame: FrameType | None) -> bool:
    return frame is not None and bool(_sites_in(frame.f_code))


def _has_raised(frame: FrameType) -> bool:
    """Whether a frame that is ending does so with an error, and not with a return."""
    code = frame.f_code
    return not code.co_flags & CO_GENERATOR and code.co_code[frame.f_lasti] not in _RETURNS


def _sites_in(code: CodeType) -> list[int]:
    """A number for each instruction, the same in every process.

    It is empty for code that is not followed, which is all of a library's but its datasets.
    """
    # Hashing a code object takes longer than all else that is done for a call.
    if (known := _sites.get(id(code))) is None:
        sites = _number_sites(code) if _is_dataset_code(code) else []
        known = code, sites
        _sites[id(code)] = known
        if not sites:
            UNFOLLOWED.add(id(code))
    return known[1]


def _number_sites(code: CodeType) -> list[int]:
    """Numbers the instructions, so that those of one expression share a number.

    Which of them is running during a call depends on whether the callee is in C, and a worker may
    have replaced that.
    """
    start = zlib.crc32(f"{code.co_name} {code.co_firstlineno}".encode() + code.co_code)
    sites = [start + index for index in range(len(code.co_code) // 2)]
    firsts: dict[object, int] = {}
    # Python 3.10 has no positions, and one instruction for a call.
    for index, position in enumerate(getattr(code, "co_positions", tuple)()):
        if None not in position:
            sites[index] = firsts.setdefault(position, sites[index])
    return sites


def _is_dataset_code(code: CodeType) -> bool:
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
