"""Cheap ways to tell a change in libraries' objects whose state a walk cannot see.

Each way is a sign: a function whose result changes when the object's state does.
"""

import argparse
import io
import itertools
import os
import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from loadtune.state.values import arrays
from loadtune.system import torch_internals
from loadtune.system.code_owners import package_of

# Rule of thumb: more than any table of a tokenizer's settings or special tokens.
_LEAST_VOCABULARY = 1000
# By package: the attribute in which a handle counts its changes.
_COUNTS = {"sqlite3": "total_changes", "tqdm": "n"}


def is_namespace(item: object) -> bool:
    """Whether a library's class only holds attributes of the user's."""
    return issubclass(type(item), argparse.Namespace | types.SimpleNamespace)


def sign_of(item: object, *, is_wrapped: bool) -> Callable[[], object] | None:
    """The sign for `item`, if its kind has one. `is_wrapped` says that a library holds it."""
    kind = type(item)
    if kind is itertools.count:
        return item.__repr__
    if package_of(kind) == "tokenizers" and kind.__name__ == "Tokenizer":
        return partial(_tokenizer_settings, item, is_wrapped)
    return None


def vocabulary_attributes(item: object) -> list[str]:
    """The attributes of a transformers tokenizer that hold its vocabulary, which only grows."""
    if not any(base.__name__ == "PreTrainedTokenizerBase" for base in type(item).__mro__):
        return []
    tables = ((name, value) for name, value in vars(item).items() if type(value) in (dict, list))
    return [name for name, table in tables if len(table) > _LEAST_VOCABULARY]


def file_of(handle: Any) -> str | None:
    """The path of the file that an open handle reads."""
    with suppress(Exception):
        path = _path_of(handle)
        if isinstance(path, str) and os.path.isfile(path):
            return os.path.abspath(path)
    return None


def _path_of(handle: Any) -> object:
    if isinstance(handle, io.IOBase):
        return getattr(handle, "name", None) if handle.readable() else None
    package = package_of(type(handle))
    if package == "h5py":
        return handle.file.filename
    if package == "zipfile":
        return handle.filename
    is_lmdb = hasattr(handle, "begin")
    return os.path.join(handle.path(), "data.mdb") if is_lmdb else None


def handle_sign(handle: Any) -> Callable[[], object] | None:
    """The sign for the state that a handle keeps in memory, if its kind has one."""
    kind = type(handle)
    if (kind.__module__, kind.__name__) == ("multiprocessing.synchronize", "Event"):
        return partial(torch_internals.is_event_set, handle)
    count = _COUNTS.get(package_of(kind))
    return None if count is None else partial(_count_of, handle, count)


def holds_back_writes(handle: Any) -> bool:
    """Whether writes to the handle may not show in its file."""
    with suppress(Exception):
        return package_of(type(handle)) == "h5py" and handle.file.mode != "r"
    return False


def frame_sign(frame: Any) -> Callable[[], object]:
    """A sign that changes when a column or an axis of a pandas frame is replaced."""
    # The function holds these, so that no other object can get one of their ids.
    parts = arrays.frame_parts(frame)
    indices = {id(part): index for index, part in enumerate(parts)}
    return lambda: (len(parts), [indices.get(id(part)) for part in arrays.frame_parts(frame)])


def _count_of(handle: object, name: str) -> object:
    """The handle's count of changes, or None if it is closed or has no such count."""
    with suppress(Exception):
        return getattr(handle, name)
    return None


def _tokenizer_settings(tokenizer: Any, is_wrapped: bool) -> object:
    """What can change in a tokenizer: its settings, and the count of added tokens.

    Pickling it instead would take tens of milliseconds.
    """
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    added = next(n for n in itertools.count(size) if tokenizer.id_to_token(n) is None)
    steps = (tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor)
    dropout = getattr(tokenizer.model, "dropout", None)
    # transformers sets these two for each call.
    lengths = None if is_wrapped else (tokenizer.truncation, tokenizer.padding)
    return size, added, lengths, dropout, list(map(repr, steps))
