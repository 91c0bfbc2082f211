"""The saved format: versioned JSON, read defensively and written atomically."""

import json
import os
import shutil
import uuid
from collections.abc import ValuesView
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from loadtune.records.errors import LoadtuneError
from loadtune.records.record import Record
from loadtune.records.run import ResultFile, Run

FORMAT = "loadtune"
FORMAT_VERSION = 2
_HEADER = {"format": FORMAT, "format_version": FORMAT_VERSION}
# Far beyond any real result, which is tens of kilobytes and 6 levels deep.
MAX_BYTES = 16 * 2**20
MAX_DEPTH = 20

PathLike = str | os.PathLike[str]


def to_dict(record: Record) -> dict[str, Any]:
    # Through text, so that the result holds lists where the record holds tuples.
    return _HEADER | json.loads(json.dumps(msgspec.to_builtins(record)))


def to_json(saved: Record | ResultFile) -> str:
    if isinstance(saved, Record):
        saved = ResultFile([saved])
    documents = [to_dict(record) for record in saved.records]
    if saved.run is None and len(documents) == 1:
        document = documents[0]
    else:
        document = _HEADER | {"run": msgspec.to_builtins(saved.run), "loaders": documents}
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def read(path: PathLike) -> ResultFile:
    """Reads a result or a run of any format so far. Raises LoadtuneError for any other file."""
    try:
        with open(path, "rb") as file:
            document = _parse(file.read(MAX_BYTES + 1))
        _check_header(document)
        parts = document.get("loaders", [document])
        if not isinstance(parts, list):
            raise LoadtuneError("'loaders' must be a list")
        records = [msgspec.convert(part, Record) for part in parts]
        if document["format_version"] == 1:
            records = list(map(_from_format_1, records))
        run = msgspec.convert(document.get("run"), Run | None)
        if run is not None and len(run.loaders) != len(records):
            raise LoadtuneError("'run' and 'loaders' must tell of the same loaders")
        return ResultFile(records, run)
    except (LoadtuneError, msgspec.ValidationError, UnicodeError, OSError) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise LoadtuneError(f"Cannot load {os.fspath(path)}: {reason}.") from error


def read_record(path: PathLike) -> Record:
    records = read(path).records
    if len(records) != 1:
        raise LoadtuneError(
            f"{os.fspath(path)} holds {len(records)} loaders' results, not one. "
            "See them with `loadtune show`."
        )
    return records[0]


def write_text(path: PathLike, text: str | None) -> None:
    """Replaces a file in one step, so that no reader sees a part of it.

    With None for `text`, it only checks that the file could be written.
    """
    target = Path(os.path.realpath(path))
    draft = target.parent / f".loadtune-{uuid.uuid4().hex}.tmp"
    try:
        _check_replaceable(target)
        try:
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
                if target.exists():
                    # Before anything is in it, since the old file may be private.
                    shutil.copymode(target, draft)
                file.write(text or "")
            if text is not None:
                os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        reason = error.strerror or error
        raise LoadtuneError(f"Cannot write {os.fspath(path)}: {reason}.") from error


def _check_replaceable(target: Path) -> None:
    if target.is_dir():
        raise OSError("it is a folder; name a file")
    if not target.parent.is_dir():
        raise OSError(f"the folder {target.parent} does not exist")
    if not target.exists():
        return
    # Renaming over a read-only file would succeed, and root passes os.access.
    if not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise OSError("the file is read-only")
    if not target.is_file():
        raise OSError("it is not a regular file")


def _from_format_1(record: Record) -> Record:
    """Moves `gpu_idle` to `gpu_data_wait`: format 1 never saw the gaps between kernels."""
    trials = (replace(t, gpu_data_wait=t.gpu_idle, gpu_idle=None) for t in record.trials)
    return replace(record, trials=tuple(trials))


def _parse(data: bytes) -> Any:
    if len(data) > MAX_BYTES:
        raise LoadtuneError(f"it is over the limit of {MAX_BYTES // 2**20} MiB for a result")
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
        level = [node.values() if isinstance(node, dict) else node for node in level]
        level = [part for node in level if isinstance(node, list | ValuesView) for part in node]
    if level:
        raise LoadtuneError(too_deep)
    return document


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _check_header(document: object) -> None:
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
