"""The saved format: versioned JSON, read defensively and written atomically."""

import json
import os
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from loadtune.records.errors import LoadtuneError
from loadtune.records.record import Record

FORMAT = "loadtune"
FORMAT_VERSION = 2
MAX_BYTES = 16 * 2**20
MAX_DEPTH = 20

PathLike = str | os.PathLike[str]


def to_dict(record: Record) -> dict[str, Any]:
    # Through text, so that the result holds lists where the record holds tuples.
    return _header() | json.loads(json.dumps(msgspec.to_builtins(record)))


def to_json(record: Record) -> str:
    return _dump(to_dict(record))


def loaders_to_json(records: Sequence[Record]) -> str:
    """The format of `loadtune run`: one result for each loader of a script."""
    return _dump(_header() | {"loaders": [to_dict(record) for record in records]})


def read_records(path: PathLike) -> list[Record]:
    try:
        document = _parse(_read_bytes(Path(path)))
        _check_header(document)
        parts = document.get("loaders", [document])
        if not isinstance(parts, list):
            raise LoadtuneError("'loaders' must be a list")
        records = [msgspec.convert(part, Record) for part in parts]
        return list(map(_from_format_1, records)) if document["format_version"] == 1 else records
    except (LoadtuneError, msgspec.ValidationError, UnicodeError) as error:
        raise LoadtuneError(f"Cannot load {os.fspath(path)}: {str(error).rstrip('.')}.") from error


def read_record(path: PathLike) -> Record:
    records = read_records(path)
    if len(records) != 1:
        raise LoadtuneError(
            f"{os.fspath(path)} holds {len(records)} loaders' results, not one. "
            "See them with `loadtune show`."
        )
    return records[0]


def check_writable(path: PathLike) -> None:
    """Refuses a path that `write_text` would fail on, and changes nothing."""
    _write(path, None)


def write_text(path: PathLike, text: str) -> None:
    """Readers, and other writers, see the old file or the new one, never a part."""
    _write(path, text)


def _write(path: PathLike, text: str | None) -> None:
    target = Path(os.path.realpath(path))
    draft = target.parent / f".loadtune-{uuid.uuid4().hex}.tmp"
    try:
        if target.is_dir():
            raise OSError("it is a folder; name a file")
        if not target.parent.is_dir():
            raise OSError(f"the folder {target.parent} does not exist")
        # Renaming over a read-only file would succeed, and root passes os.access.
        if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
            raise OSError("the file is read-only")
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        try:
            draft.write_text(text or "", encoding="utf-8", errors="backslashreplace")
            if text is not None:
                os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        reason = error.strerror or error
        raise LoadtuneError(f"Cannot write {os.fspath(path)}: {reason}.") from error


def _from_format_1(record: Record) -> Record:
    """Its `gpu_idle` saw only the wait for data, never the gaps between kernels."""
    trials = (replace(t, gpu_data_wait=t.gpu_idle, gpu_idle=None) for t in record.trials)
    return replace(record, trials=tuple(trials))


def _header() -> dict[str, Any]:
    return {"format": FORMAT, "format_version": FORMAT_VERSION}


def _dump(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise LoadtuneError(error.strerror or str(error)) from error
    if len(data) > MAX_BYTES:
        raise LoadtuneError(f"it is over the limit of {MAX_BYTES // 2**20} MiB for a result")
    return data


def _parse(data: bytes) -> Any:
    too_deep = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a BOM.
        document = json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise LoadtuneError(too_deep) from None
    except ValueError as error:
        raise LoadtuneError(f"it is cut short or is not JSON ({error})") from error
    level = [document]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
        ]
    if level:
        raise LoadtuneError(too_deep)
    return document


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _check_header(document: Any) -> None:
    if not isinstance(document, dict) or "format_version" not in document:
        raise LoadtuneError("it is not a loadtune result (it has no format_version)")
    version = document["format_version"]
    if type(version) is not int or version < 1:
        raise LoadtuneError(f"format_version must be a whole number from 1, not {version!r:.40}")
    if version > FORMAT_VERSION:
        raise LoadtuneError(
            f"its format_version is {version}, newer than the {FORMAT_VERSION} that this "
            "loadtune reads. Upgrade loadtune"
        )
    if document.get("format") != FORMAT:
        raise LoadtuneError("it is not a loadtune result (its format is not 'loadtune')")
