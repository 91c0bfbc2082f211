"""What loadtune found, with its views."""

import os
from typing import Any, TypeVar

from loadtune.records import storage
from loadtune.records.config import Config, loader_kwargs
from loadtune.records.findings import Finding
from loadtune.records.record import Record

T = TypeVar("T")


class Result:
    """The recommended settings and their reasons. Print it for the report.

    It comes from `autotune`, `DataLoader.result` or `Result.load`.
    """

    __slots__ = ("_record", "_tuned")

    def __init__(self, _record: Record, _dataset: object = None, /) -> None:
        self._record = _record
        # Not the dataset itself, which a result must neither keep alive nor pickle.
        self._tuned = None if _dataset is None else (os.getpid(), id(_dataset))

    @property
    def config(self) -> Config:
        """The recommended settings."""
        return self._record.best.config

    @property
    def baseline(self) -> Config:
        """The settings that you came with."""
        return self._record.baseline

    @property
    def speedup(self) -> float | None:
        """The baseline's time over that of `config`. None if that could not be measured."""
        return self._record.best.speedup

    @property
    def loader_kwargs(self) -> dict[str, Any]:
        """The best settings that torch's own DataLoader can express."""
        return loader_kwargs(self._record.stock.config)

    @property
    def trainer_kwargs(self) -> dict[str, Any]:
        """The settings of `loader_kwargs`, as `transformers.TrainingArguments` names them."""
        kwargs = {f"dataloader_{name}": value for name, value in self.loader_kwargs.items()}
        config = self._record.stock.config
        # The Trainer's own CUDA graphs would raise where it accumulates. Only `apply` sets them up.
        if config.compile and config.compile_mode is None:
            kwargs["torch_compile"] = True
        return kwargs

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What loadtune noticed, most serious first."""
        return self._record.findings

    def apply(self, target: T, device: Any = None) -> T:
        """Returns a tuned twin of a loader. A model, Trainer or prepared loader changes in place.

        The twin delivers its batches on `device`. With none, they stay where they are made.
        """
        # The only import that runs upwards: the loader is built on this class.
        from loadtune.frameworks.dispatch import apply

        return apply(self, target, device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the result as JSON."""
        storage.write_text(path, storage.to_json(self._record))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Result":
        """Reads a result that `save` wrote."""
        return cls(storage.read_record(path))

    def to_dict(self) -> dict[str, Any]:
        """The saved format, with every trial."""
        return storage.to_dict(self._record)

    def to_html(self) -> str:
        """The report as one self-contained page."""
        from loadtune.report.html import render_page

        return render_page([self._record])

    def _repr_html_(self) -> str:
        from loadtune.report.html import render_fragment

        return render_fragment(self._record)

    def __repr__(self) -> str:
        from loadtune.report.text import render

        return render(self._record)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and self._record == other._record

    def __hash__(self) -> int:
        return hash((self.config, self.baseline, self.speedup))


def record_of(result: Result) -> Record:
    return result._record


def was_tuned_on(result: Result, dataset: object) -> bool | None:
    """Whether `result` was measured on this very object. None if that is not known."""
    # A result that an earlier version pickled has no such attribute.
    tuned = getattr(result, "_tuned", None)
    if tuned is None:
        return None
    pid, dataset_id = tuned
    return dataset_id == id(dataset) if pid == os.getpid() else None
