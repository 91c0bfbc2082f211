"""`autotune`: the steps of the method, in order."""

import gc
import os
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from loadtune.probe import cache as saved
from loadtune.probe.progress import Progress
from loadtune.probe.request import check_budget, check_switch, read_data
from loadtune.probe.session import Session
from loadtune.probe.state import process_kept
from loadtune.probe.training import Training
from loadtune.records.errors import LoadtuneError
from loadtune.records.findings import finding
from loadtune.records.options import allowed_levers, job_length
from loadtune.records.record import Record
from loadtune.result import Result
from loadtune.screen.source import describe_work
from loadtune.search.notes import in_order
from loadtune.system.gpu import open_nvml
from loadtune.system.team import Team, join_team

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
    cache: str | os.PathLike[str] | None = None,
    distributed: bool | None = None,
    progress: bool | None = None,
    **loader_arguments: Any,
) -> Result:
    """Measures loader settings on this machine, and returns the fastest with the reason.

    The data, model, optimizer and random streams are left as they were.

    Args:
        data: a dataset, or a DataLoader whose settings are the baseline.
        model, step, optimizer: `step(model, batch)` returns the loss; loadtune does the rest.
        train_step, restore: instead of `step`, a function that does the whole step, and the
            other objects with a `state_dict` that it changes.
        device: where batches go. By default the model's device, or else the accelerator.
        epochs, steps: the job's length, over which start-up and compile time are spread.
        budget: the most seconds that the call takes. Compile time is extra.
        try_compile: None times `torch.compile` unless it cannot pay; True always; False never.
        allow: levers that can change what a program does: "persistent_workers", "threads".
        cache: a file in which to keep the result, and to reuse it from.
        distributed: False tunes this process alone, even under `torch.distributed`.
        progress: None shows it in a terminal or notebook.
        **loader_arguments: DataLoader's own. `num_workers`, `prefetch_factor`, `pin_memory`
            and `persistent_workers` state the baseline; the rest are used as given.

    Raises:
        LoadtuneError: for bad input, or when the dataset or the step raises.
    """
    began, budget = time.perf_counter(), check_budget(budget)
    check_switch("distributed", distributed)
    team = join_team(distributed, max(budget, _LEAST_PATIENCE_SECONDS))
    with ExitStack() as stack:
        stack.push(lambda kind, error, trace: team.leave(error))
        check_switch("try_compile", try_compile)
        if cache is not None and not isinstance(cache, str | os.PathLike):
            raise LoadtuneError(f"cache must be the path of a file, not {cache!r}.")
        if try_compile and model is None:
            raise LoadtuneError("try_compile=True needs a model to compile. Pass model.")
        epochs, steps = job_length(epochs, steps)
        training = Training(model, step, train_step, optimizer, restore, device)
        if training.device.type != "cpu":
            # The user's next loader forks, and a worker that collects a GPU tensor aborts.
            stack.callback(gc.collect)
        stack.enter_context(process_kept(training.device))
        given = read_data(data, loader_arguments)
        work = describe_work(
            given.loader,
            given.source,
            epochs=epochs,
            steps=steps,
            model=training.name,
            has_step=training.has_step,
            device=str(training.device),
            allow=allowed_levers(allow),
        )
        display = Progress(progress if team.rank == 0 else False)
        stack.callback(display.close)
        stack.enter_context(training.undone())
        nvml = stack.enter_context(open_nvml(training.device))
        session = Session(given, work, training, budget, team, display, nvml, began)
        stack.callback(session.close)
        try:
            return Result(_tune(session, team, training.signature(), try_compile, cache))
        except KeyboardInterrupt as interrupt:
            # The frames hold the workers' queues, which keep multiprocessing's helpers alive.
            traceback.clear_frames(interrupt.__traceback__)
            note = finding("interrupted", "Tuning was interrupted, and your settings stand.")
            vars(interrupt)["_loadtune_result"] = Result(session.record(note))
            raise


def _tune(
    session: Session,
    team: Team,
    step: str,
    try_compile: bool | None,
    cache: str | os.PathLike[str] | None,
) -> Record:
    session.screen()
    key = saved.cache_key(session.space, session.verdict, step, try_compile)
    uses_cache = cache is not None and team.rank == 0
    reused = saved.reuse(cache, key, session.space) if cache is not None and uses_cache else None
    if record := team.gather(reused)[0]:
        return record
    if session.measure_ends():
        session.time_compile(try_compile)
        session.search()
    record = replace(session.explain(), key=key)
    if cache is not None and uses_cache:
        record = replace(record, findings=in_order([*record.findings, saved.store(cache, record)]))
    return team.gather(record)[0]
