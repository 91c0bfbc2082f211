"""What `autotune` was given, and the checks of its data that need no sample to be read."""

import difflib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch

from loadtune.pipeline.source import (
    Source,
    epoch_length,
    length_of,
    settings_of,
)
from loadtune.pipeline.subclasses import custom_loader_finding
from loadtune.probe.step.training import StepFunction
from loadtune.probe.trials.errors import no_batch_error
from loadtune.records.config import STOCK_KEYWORDS, Config, loader_kwargs, whole_number
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.records.findings import Finding, finding
from loadtune.system.process.workers import QuietLoader

# The commonest in tutorials.
ASSUMED_BATCH_SIZE = 32
_LOADER_KEYWORDS = set(inspect.signature(QuietLoader.__init__).parameters) - {"self", "dataset"}
# The fields of a `Workload` that are not arguments of `autotune`.
_SET_BY_FRAMEWORKS = {"before_step", "users_dataset"}


@dataclass(frozen=True)
class Workload:
    """The arguments of `autotune` that describe the job. A framework fills in those left out."""

    data: Any
    model: torch.nn.Module | None
    step: StepFunction | None
    train_step: StepFunction | None
    optimizer: torch.optim.Optimizer | None
    restore: Sequence[Any]
    device: str | int | torch.device | None
    epochs: int | None
    steps: int | None
    try_compile: bool | None
    # What a framework does to a batch before the step.
    before_step: Callable[[Any], Any] | None = None
    # Maps the dataset that is read to the one that the result will be applied to, or to None.
    users_dataset: Callable[[Any], Any] = lambda dataset: dataset

    @property
    def has_own_step(self) -> bool:
        return self.step is not None or self.train_step is not None


@dataclass(frozen=True)
class ProbeOptions:
    """The arguments of `autotune` that say how to tune."""

    budget: float
    allow: str | Iterable[str]
    ignore: str | Iterable[str]
    cache: str | os.PathLike[str] | None
    distributed: bool | None
    progress: bool | None
    max_cache: int | str | None
    max_workers: int | None
    cache_dir: str | os.PathLike[str] | None = None
    max_disk: int | str | None = None


@dataclass(frozen=True)
class Data:
    """The data that `autotune` was given. `loader` only describes it, and is never iterated."""

    loader: torch.utils.data.DataLoader[Any]
    source: Source
    baseline: Config
    notes: tuple[Finding, ...]


def read_data(data: Any, keywords: dict[str, Any]) -> Data:
    """Describes a dataset or a loader, given the keywords of DataLoader that came with it."""
    _check_keywords(keywords)
    settings = {name: keywords.pop(name) for name in STOCK_KEYWORDS if name in keywords}
    context = keywords.pop("multiprocessing_context", None)
    _check_context(context)
    notes: list[Finding] = []
    if isinstance(data, torch.utils.data.DataLoader):
        if keywords:
            raise LoadtuneError(
                f"A DataLoader brings its own {min(keywords)}. Set it there, or pass the dataset."
            )
        loader = data
        settings = loader_kwargs(settings_of(data)) | settings
        if note := custom_loader_finding(data):
            notes.append(note)
    else:
        if "batch_size" not in keywords and keywords.get("batch_sampler") is None:
            keywords["batch_size"] = ASSUMED_BATCH_SIZE
            message = f"No batch size was given, so {ASSUMED_BATCH_SIZE} was assumed."
            notes.append(finding("assumed-batch-size", message, batch_size=ASSUMED_BATCH_SIZE))
        loader = _build_loader(data, keywords)
    source = Source.of(loader, context)
    _check_has_samples(source.dataset)
    if epoch_length(loader, source) == 0:
        raise no_batch_error(source)
    return Data(loader, source, Config(**settings), tuple(notes))


def _check_keywords(keywords: dict[str, Any]) -> None:
    if unknown := keywords.keys() - _LOADER_KEYWORDS:
        name = min(unknown)
        own = (each.name for each in (*fields(Workload), *fields(ProbeOptions)))
        known = {*_LOADER_KEYWORDS, *own} - _SET_BY_FRAMEWORKS
        close = difflib.get_close_matches(name, known, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise LoadtuneError(f"Neither autotune nor DataLoader takes {name}.{hint}")
    if keywords.get("batch_size") is not None:
        whole_number("batch_size", keywords["batch_size"], least=1)


def _check_context(context: object) -> None:
    methods = torch.multiprocessing.get_all_start_methods()
    if not (context is None or context in methods or hasattr(context, "get_start_method")):
        raise LoadtuneError(f"multiprocessing_context must be one of {methods}, not {context!r}.")


def _build_loader(data: Any, keywords: dict[str, Any]) -> torch.utils.data.DataLoader[Any]:
    name = type(data).__name__
    has_keys = keywords.get("sampler") is not None or keywords.get("batch_sampler") is not None
    if isinstance(data, str | bytes | os.PathLike):
        raise LoadtuneError(
            "autotune takes a dataset or a DataLoader, not a path. For a folder of images, run "
            "`loadtune tune FOLDER`."
        )
    if isinstance(data, type):
        raise LoadtuneError(f"{data.__name__} is a class. Pass an instance: {data.__name__}(...).")
    if isinstance(data, Mapping) and not has_keys and 0 not in data:
        raise LoadtuneError(f"A {name} is not a dataset. Pass one of its splits, or a sampler.")
    if not isinstance(data, torch.utils.data.IterableDataset):
        if not hasattr(data, "__getitem__") or not (has_keys or hasattr(data, "__len__")):
            raise LoadtuneError(
                f"An object of type {name} is not a dataset. Pass a DataLoader, an IterableDataset "
                "or an object with __getitem__ and __len__."
            )
        _check_has_samples(data)
    try:
        return QuietLoader(data, **keywords)
    except (TypeError, ValueError) as error:
        raise LoadtuneError(f"torch's DataLoader refuses these arguments: {error}") from error


def _check_has_samples(dataset: Any) -> None:
    try:
        samples = length_of(dataset)
    except Exception as error:
        raise LoadtuneError(f"len(dataset) raised {describe_error(error)}.") from error
    if samples == 0:
        raise LoadtuneError("The dataset is empty. Check its path and any filter.")
