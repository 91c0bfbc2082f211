"""Sorts objects by how their state can be compared. Whatever is not listed here is looked into."""

import array
import concurrent.futures
import ctypes
import datetime
import decimal
import enum
import fractions
import functools
import io
import logging
import mmap
import multiprocessing.process
import multiprocessing.queues
import operator
import pathlib
import re
import socket
import struct
import threading
import types
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from multiprocessing.managers import BaseProxy
from typing import Any

import numpy as np
import torch

from loadtune.pipeline.nested import PRIMITIVES
from loadtune.system.code_owners import package_of
from loadtune.system.torch_internals import is_compiler_module

CONTAINERS = (dict, list, set, deque, tuple)
_CTYPES_SCALAR = ctypes.c_int.__mro__[1]
BUFFERS = (bytearray, array.array, memoryview, mmap.mmap, ctypes.Array, _CTYPES_SCALAR)
# What they hold is in another process, where a copy of this one would change it too.
SHARED = (BaseProxy, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue)

_CONSTANTS = (
    *PRIMITIVES,
    *(frozenset, slice, enum.Enum, pathlib.PurePath, re.Pattern, struct.Struct, uuid.UUID),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
    *(decimal.Decimal, fractions.Fraction, operator.itemgetter, operator.attrgetter),
    *(np.generic, np.dtype, np.ufunc, type(np.concatenate), np.random.SeedSequence),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
    *(types.CodeType, types.EllipsisType, types.GenericAlias, types.UnionType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.TracebackType, weakref.ReferenceType),
)
# Arrow's tables and arrays cannot be changed, and neither can type hints.
_PACKAGES_OF_CONSTANTS = frozenset({"pyarrow", "typing"})
_HANDLES = (
    *(io.IOBase, socket.socket, logging.Logger, logging.Handler),
    *(threading.Thread, threading.Condition, concurrent.futures.Executor),
    *(type(threading.Lock()), type(threading.RLock()), multiprocessing.process.BaseProcess),
)
# Their objects stand for a file, a process or a server, and their insides change with each use.
_PACKAGES_OF_HANDLES = frozenset(
    {"h5py", "lmdb", "sqlite3", "zipfile", "tarfile", "fsspec", "s3fs", "gcsfs", "subprocess"}
    | {"asyncio", "ssl", "http", "urllib", "urllib3", "requests", "httpx", "aiohttp", "grpc"}
    | {"boto3", "botocore", "redis", "pymongo", "psycopg", "psycopg2", "sqlalchemy"}
    | {"wandb", "mlflow", "tensorboard", "tensorboardX", "loguru", "tqdm", "rich"}
)
_MODULES_OF_HANDLES = (
    *("multiprocessing.connection", "multiprocessing.pool", "multiprocessing.synchronize"),
    *("_multiprocessing", "multiprocessing.heap", "torch.utils.tensorboard"),
    *("google.cloud", "azure."),
)
_WITHOUT_NATIVE_STATE = (object, types.SimpleNamespace, *CONTAINERS)


def _remembered(test: Callable[[type], bool]) -> Callable[[type], bool]:
    """`lru_cache`, with a signature under which mypy accepts any class."""
    return functools.lru_cache(maxsize=4096)(test)


@_remembered
def is_constant(kind: type) -> bool:
    """Whether its instances never change. A `Path` remembers its text, which changes nothing."""
    if issubclass(kind, _CONSTANTS) or kind is object:
        return True
    return package_of(kind) in _PACKAGES_OF_CONSTANTS


@_remembered
def is_handle(kind: type) -> bool:
    """Whether its instances are locks, or stand for something outside the process."""
    if issubclass(kind, io.StringIO | io.BytesIO | torch.nn.Module):
        return False
    if issubclass(kind, _HANDLES) or _is_from_lmdb(kind):
        return True
    modules = [str(base.__module__) for base in kind.__mro__]
    if any(module.partition(".")[0] in _PACKAGES_OF_HANDLES for module in modules):
        return True
    return any(each.startswith(_MODULES_OF_HANDLES) or is_compiler_module(each) for each in modules)


@_remembered
def has_native_state(kind: type) -> bool:
    """Whether its instances keep state in C, where no attribute shows it."""
    for base in kind.__mro__:
        if base in _WITHOUT_NATIVE_STATE or issubclass(base, BaseException):
            continue
        if package_of(base) == "collections":
            continue
        own = vars(base)
        is_written_in_c = not {"__dict__", "__slots__"} & own.keys() and not base.__dictoffset__
        if isinstance(own.get("__new__"), types.BuiltinFunctionType) or is_written_in_c:
            return base.__basicsize__ > object.__basicsize__
    return False


def is_used_up_by_reading(item: Any) -> bool:
    """Whether it is an iterator, or a file that cannot be rewound."""
    if isinstance(item, io.IOBase):
        return not item.closed and item.readable() and not item.seekable()
    if isinstance(item, types.GeneratorType):
        return item.gi_frame is not None
    return hasattr(type(item), "__next__")


def container_base(container: object) -> Any:
    """The built-in class of a container. Its methods run no code of a subclass."""
    return next(base for base in CONTAINERS if isinstance(container, base))


def container_values(container: Any) -> Iterable[Any]:
    """A dict's values, or another container's members."""
    base = container_base(container)
    return dict.values(container) if base is dict else base.__iter__(container)


def _is_from_lmdb(kind: type) -> bool:
    """LMDB's classes claim to be built in."""
    return kind.__module__ == "builtins" and kind.__name__ in ("Environment", "Transaction")
