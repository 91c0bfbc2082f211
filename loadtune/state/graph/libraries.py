"""Cheap signs of change for common objects whose state is out of a walk's sight."""

import argparse
import io
import itertools
import os
import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from loadtune.state.graph import arrays
from loadtune.system import torch_internals
from loadtune.system.code_owners import package_of

# Rule of thumb: more than any table of a tokenizer's settings or special tokens.
_LEAST_VOCABULARY = 1000
# By package: the attribute in which a handle counts its changes.
_COUNTS = {"sqlite3": "total_changes", "tqdm": "n"}


def is_namespace(item: Any) -> bool:
    """Whether a library's class only holds attributes of the user's."""
    return issubclass(type(item), argparse.Namespace | types.SimpleNamespace)


def sign_of(item: Any, *, is_wrapped: bool) -> Callable[[], Any] | None:
    """A function whose result changes with the state of `item`. None if its kind has none.

    `is_wrapped` says that a library's object holds it.
    """
    kind = type(item)
    if kind is itertools.count:
        return item.__repr__
    if package_of(kind) == "tokenizers" and kind.__name__ == "Tokenizer":
        return partial(_tokenizer_settings, item, is_wrapped)
    return None


def fixed_tables(item: Any) -> list[str]:
    """The attributes of a transformers tokenizer that hold its vocabulary, which only grows."""
    if not any(base.__name__ == "PreTrainedTokenizerBase" for base in type(item).__mro__):
        return []
    tables = ((name, value) for name, value in vars(item).items() if type(value) in (dict, list))
    return [name for name, table in tables if len(table) > _LEAST_VOCABULARY]


def file_of(handle: Any) -> str | None:
    """The path of the file that an open handle reads."""
    package = package_of(type(handle))
    with suppress(Exception):
        if isinstance(handle, io.IOBase):
            path = handle.name if handle.readable() else None  # type: ignore[attr-defined]
        elif package == "h5py":
            path = handle.file.filename
        elif package == "zipfile":
            path = handle.filename
        else:
            path = os.path.join(handle.path(), "data.mdb") if hasattr(handle, "begin") else None
        return os.path.abspath(path) if isinstance(path, str) and os.path.isfile(path) else None
    return None


def handle_sign(handle: Any) -> Callable[[], Any] | None:
    """As `sign_of`, for what a handle keeps in memory."""
    kind = type(handle)
    if (kind.__module__, kind.__name__) == ("multiprocessing.synchronize", "Event"):
        return partial(torch_internals.is_event_set, handle)
    count = _COUNTS.get(package_of(kind))
    return None if count is None else partial(_count_of, handle, count)


def holds_back_writes(handle: Any) -> bool:
    """Whether it can be written to, with no sign of that in a file."""
    with suppress(Exception):
        return package_of(type(handle)) == "h5py" and handle.file.mode != "r"
    return False


def frame_sign(frame: Any) -> Callable[[], Any]:
    """Changes when a column or an axis is replaced."""
    # They are held, so that no other object can get one of their ids.
    parts = arrays.frame_parts(frame)
    places = {id(part): place for place, part in enumerate(parts)}
    return lambda: (len(parts), [places.get(id(part)) for part in arrays.frame_parts(frame)])


def _count_of(handle: Any, name: str) -> Any:
    """None for one that is closed, or has no such count."""
    with suppress(Exception):
        return getattr(handle, name)
    return None


def _tokenizer_settings(tokenizer: Any, is_wrapped: bool) -> Any:
    """Pickling one takes tens of milliseconds. Its vocabulary changes only by added tokens."""
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    added = next(n for n in itertools.count(size) if tokenizer.id_to_token(n) is None)
    steps = (tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.post_processor)
    dropout = getattr(tokenizer.model, "dropout", None)
    # transformers sets these two for each call.
    lengths = None if is_wrapped else (tokenizer.truncation, tokenizer.padding)
    return size, added, lengths, dropout, list(map(repr, steps))
