"""`autotune`: the steps of the method, in order."""

import gc
import os
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from loadtune.frameworks.unpacking import Request, unpacked
from loadtune.pipeline.source import describe_work
from loadtune.probe import reuse as saved
from loadtune.probe.arguments import read_data
from loadtune.probe.bench import search
from loadtune.probe.budget import Budget
from loadtune.probe.costs import measure_costs
from loadtune.probe.faster_step import time_compile, time_layout
from loadtune.probe.probe import Probe
from loadtune.probe.progress import Progress
from loadtune.probe.screening import screen
from loadtune.probe.step.restore import process_kept
from loadtune.probe.step.threads import try_fewer_threads
from loadtune.probe.step.training import Training
from loadtune.records.errors import LoadtuneError
from loadtune.records.findings import finding
from loadtune.records.options import (
    allowed_levers,
    cache_limit,
    check_budget,
    check_switch,
    ignored_codes,
    job_length,
    worker_limit,
)
from loadtune.records.record import Record
from loadtune.result import Result
from loadtune.search.explain.notes import in_order
from loadtune.state.sandbox import WRITES_FILES
from loadtune.system import torch_internals
from loadtune.system.accelerator import devices
from loadtune.system.accelerator.gpu import open_nvml
from loadtune.system.ranks import join_ranks

# How long a rank waits for the others to call, however small the budget.
_LEAST_PATIENCE_SECONDS = 10.0


def autotune(
    data: Any,
    *,
    model: torch.nn.Module | None = None,
    step: Callable[[Any, Any], Any] | None = None,
    train_step: Callable[[Any, Any], Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    restore: Sequence[Any] = (),
    device: str | int | torch.device | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    budget: float = 30.0,
    try_compile: bool | None = None,
    allow: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    cache: str | os.PathLike[str] | None = None,
    distributed: bool | None = None,
    progress: bool | None = None,
    max_cache: int | None = None,
    max_workers: int | None = None,
    **loader_arguments: Any,
) -> Result:
    """Measures loader settings on this machine, and returns the fastest with the reason.

    The data, model, optimizer and random generators are left as they were.

    Args:
        data: a dataset; a DataLoader whose settings are the baseline; or a transformers
            Trainer or a LightningDataModule that holds one.
        model, step, optimizer: `step(model, batch)` returns the loss; loadtune does the rest.
        train_step, restore: instead of `step`, a function that does the whole step, and any
            objects with a `state_dict` that it changes and does not name.
        device: where batches go. By default the model's device, or else the accelerator.
        epochs, steps: the job's length, over which start-up and compile time are spread.
        budget: the most seconds that the call takes. Compile time is extra.
        try_compile: None times `torch.compile` unless it cannot pay; True always; False never.
        allow: levers that can change what a program does: "sample_cache",
            "persistent_workers", "threads", "cuda_graphs", "channels_last".
        ignore: codes of findings that are to rule nothing out.
        cache: a file in which to keep the result, and to reuse it from.
        distributed: False tunes this process alone, even under `torch.distributed`.
        progress: None shows it in a terminal or notebook.
        max_cache: the most bytes that the decode cache and the sample cache may take.
        max_workers: the most workers or threads that loadtune may choose.
        **loader_arguments: DataLoader's own. `num_workers`, `prefetch_factor`, `pin_memory`
            and `persistent_workers` state the baseline; the rest are used as given.

    Raises:
        LoadtuneError: for bad input, or when the dataset or the step raises.
    """
    allowance = Budget(check_budget(budget))
    check_switch("distributed", distributed)
    ranks = join_ranks(distributed, max(allowance.seconds, _LEAST_PATIENCE_SECONDS))
    with ExitStack() as stack:
        stack.push(lambda kind, error, trace: ranks.leave(error))
        check_switch("try_compile", try_compile)
        if cache is not None and not isinstance(cache, str | os.PathLike):
            raise LoadtuneError(f"cache must be the path of a file, not {cache!r}.")
        asked = Request(
            data, model, step, train_step, optimizer, *job_length(epochs, steps), try_compile
        )
        collate_fn = loader_arguments.get("collate_fn")
        asked = stack.enter_context(unpacked(asked, collate_fn, is_alone=ranks.size == 1))
        if asked.try_compile and asked.model is None:
            raise LoadtuneError("try_compile=True needs a model to compile. Pass model.")
        training = Training(
            asked.model, asked.step, train_step, asked.optimizer, restore, device, asked.before_step
        )
        if devices.can_pin(training.device):
            # torch would keep all that the trials pinned locked for the rest of the job.
            stack.callback(torch_internals.empty_host_cache)
        if training.device.type != "cpu":
            # The user's next loader forks, and a worker that collects a GPU tensor aborts.
            stack.callback(gc.collect)
        stack.enter_context(process_kept(training.device))
        given = read_data(asked.data, loader_arguments)
        work = describe_work(
            given.loader,
            given.source,
            epochs=asked.epochs,
            steps=asked.steps,
            model=training.name,
            has_step=training.has_step,
            device=str(training.device),
            allow=allowed_levers(allow),
            ignore=ignored_codes(ignore),
            max_cache=cache_limit(max_cache),
            max_workers=worker_limit(max_workers),
            ranks=ranks.size,
        )
        display = Progress(progress if ranks.rank == 0 else False)
        stack.callback(display.close)
        stack.enter_context(training.undone(guards_files=WRITES_FILES not in work.ignore))
        nvml = stack.enter_context(open_nvml(training.device))
        probe = Probe(given, work, training, allowance, ranks, display, nvml)
        stack.callback(probe.close)
        try:
            return Result(_tune(probe, asked.try_compile, cache), asked.owned(given.source.dataset))
        except KeyboardInterrupt as interrupt:
            # The frames hold the workers' queues, which keep multiprocessing's helpers alive.
            traceback.clear_frames(interrupt.__traceback__)
            note = finding("interrupted", "Tuning was interrupted, and your settings stand.")
            vars(interrupt)["_loadtune_result"] = Result(probe.record(note))
            raise


def _tune(probe: Probe, try_compile: bool | None, cache: str | os.PathLike[str] | None) -> Record:
    verdict = screen(probe)
    cache = cache if probe.ranks.rank == 0 else None
    key = saved.cache_key(probe.space, verdict, probe.training.signature(), try_compile)
    reused = None if cache is None else saved.reuse(cache, key, probe.space)
    if record := probe.ranks.exchange(reused)[0]:
        return record
    if model := measure_costs(probe):
        time_layout(probe, model)
        time_compile(probe, model, try_compile)
        search(probe, model)
        try_fewer_threads(probe)
    record = replace(probe.explain(), key=key)
    if cache is not None:
        record = replace(record, findings=in_order([*record.findings, saved.store(cache, record)]))
    return probe.ranks.exchange(record)[0]
