"""Has Linux hold each call that could change a file, until the arbiter has answered.

The filter also covers C libraries, and the commands that the process starts.
"""

import ctypes
import enum
import errno
import os
import re
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from loadtune.state.files.policy import WRITE_FLAGS
from loadtune.state.files.syscalls import Syscalls

# From linux/filter.h, linux/seccomp.h and linux/prctl.h.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_NUMBER_AT = 0
_ARCHITECTURE_AT = 4
_ARGUMENTS_AT = 16
_ALLOW = 0x7FFF0000
_ASK = 0x7FC00000
_FAIL = 0x00050000
_SET_MODE_FILTER = 1
_NEW_LISTENER = 8
_KEEP_SPECULATION = 4
_SET_NO_NEW_PRIVILEGES = 38
_SET_PTRACER = 0x59616D61
# The first kernel that can let a held call go ahead.
_OLDEST_KERNEL = (5, 5)
# A jump in a filter spans at most 255 instructions.
_MOST_DESCRIPTORS = 100

Instruction = tuple[int, int, int, int]


class ReportedReads(enum.Enum):
    """Which files opened for reading the arbiter hears of. Each costs a round trip to it."""

    NONE = enum.auto()
    # Python always sets O_CLOEXEC, and its audit hook reports those at less cost.
    WITHOUT_CLOEXEC = enum.auto()
    ALL = enum.auto()


class _Program(ctypes.Structure):
    """`struct sock_fprog`."""

    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


@cache
def is_available() -> bool:
    """Whether the kernel is new enough, and lets the arbiter read a path from our memory."""
    if sys.platform != "linux" or not sys.executable:
        return False
    try:
        Syscalls()
    except KeyError:
        return False
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    with suppress(OSError):
        if int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text()) > 1:
            return False
    return version >= _OLDEST_KERNEL


def show_memory_to(pid: int) -> None:
    """Lets that process read this one's memory. Without Yama, it can anyway."""
    _prctl(_SET_PTRACER, pid)


def install(readable: Sequence[int], logs: Sequence[int], reads: ReportedReads) -> int | None:
    """Filters this thread and those that it starts. Returns the listener, or None if refused.

    `readable` and `logs` are inherited descriptors: open for both reading and writing, or only
    for output.
    """
    syscalls = Syscalls()
    instructions = _filter(syscalls, readable, logs, reads)
    packed = b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    program = _Program(len(instructions), packed)
    _prctl(_SET_NO_NEW_PRIVILEGES, 1)
    arguments = syscalls.seccomp, _SET_MODE_FILTER, _NEW_LISTENER | _KEEP_SPECULATION
    listener = ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments), ctypes.byref(program))
    return listener if listener >= 0 else None


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _filter(
    syscalls: Syscalls, readable: Sequence[int], logs: Sequence[int], reads: ReportedReads
) -> list[Instruction]:
    """The program: for each system call, a test of its number and a block that answers it."""
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_AT),
        (_IF_EQUAL, 1, 0, syscalls.architecture),
        _answer(_ALLOW),
        (_LOAD, 0, 0, _NUMBER_AT),
    ]
    for number, (kind, has_folder) in syscalls.kinds.items():
        if kind == "open":
            block = _ask_by_flags(2 if has_folder else 1, reads)
        elif kind == "write":
            block = _ask_by_descriptor(readable)
        elif kind == "truncate":
            block = _ask_by_descriptor([*readable, *logs])
        elif kind == "unsupported":
            # Its flags are out of a filter's sight. Callers then use the older call.
            block = [_answer(_FAIL | errno.ENOSYS)]
        else:
            block = [_answer(_ASK)]
        program += [(_IF_EQUAL, 0, len(block), number), *block]
    return [*program, _answer(_ALLOW)]


def _answer(action: int) -> Instruction:
    return _RETURN, 0, 0, action


def _load_argument(index: int) -> Instruction:
    return _LOAD, 0, 0, _ARGUMENTS_AT + 8 * index


def _ask_by_flags(index: int, reads: ReportedReads) -> list[Instruction]:
    """Holds an `open` that writes, or is among `reads`. Its flags are argument `index`."""
    if reads is ReportedReads.ALL:
        return [_answer(_ASK)]
    # A nameless file changes nothing until it is linked, and that call is held.
    nameless = os.O_TMPFILE & ~os.O_DIRECTORY
    block = [_load_argument(index), (_IF_ANY_BIT, 0, 1, nameless), _answer(_ALLOW)]
    block += [(_IF_ANY_BIT, 0, 1, WRITE_FLAGS), _answer(_ASK)]
    if reads is ReportedReads.WITHOUT_CLOEXEC:
        block += [(_IF_ANY_BIT, 1, 0, os.O_CLOEXEC), _answer(_ASK)]
    return [*block, _answer(_ALLOW)]


def _ask_by_descriptor(descriptors: Sequence[int]) -> list[Instruction]:
    """Holds a call on one of these descriptors."""
    if len(descriptors) > _MOST_DESCRIPTORS:
        return [_answer(_ASK)]
    block = [_load_argument(0)]
    for descriptor in descriptors:
        block += [(_IF_EQUAL, 0, 1, descriptor), _answer(_ASK)]
    return [*block, _answer(_ALLOW)]
