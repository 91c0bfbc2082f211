"""`autotune`: checks its arguments, and runs the probe where all that it changes is undone."""

import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from loadtune.cache.disk import choosing
from loadtune.frameworks.dispatch import unpacked
from loadtune.pipeline.source import describe_work
from loadtune.probe.all_ranks import AllRanks
from loadtune.probe.arguments import Data, ProbeOptions, Workload, read_data
from loadtune.probe.phases import Phases
from loadtune.probe.probe import start_probe
from loadtune.probe.progress import progress_line
from loadtune.probe.step.restore import process_kept
from loadtune.probe.step.runner import undone_steps
from loadtune.probe.step.training import Training
from loadtune.probe.trials.budget import Budget
from loadtune.probe.trials.environment import ProbeEnvironment
from loadtune.records.errors import LoadtuneError
from loadtune.records.options import (
    allowed_levers,
    cache_limit,
    check_budget,
    check_switch,
    ignored_codes,
    job_length,
    worker_limit,
)
from loadtune.records.record import Record, Work
from loadtune.records.storage import PathLike
from loadtune.result import Result
from loadtune.state.sandbox import WRITES_FILES
from loadtune.system import torch_internals
from loadtune.system.accelerator import devices
from loadtune.system.accelerator.gpu import open_nvml
from loadtune.system.ranks import join_ranks

# How long a rank waits for the others to call, however small the budget.
_LEAST_JOIN_SECONDS = 10.0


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
    max_cache: int | str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    max_disk: int | str | None = None,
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
        allow: speed-ups that are off by default, since they can change what a program does:
            "sample_cache", "persistent_workers", "threads", "cuda_graphs", "channels_last".
        ignore: codes of findings that are to rule nothing out.
        cache: a file in which to keep the result, and to reuse it from.
        distributed: False tunes this process alone, even under `torch.distributed`.
        progress: None shows it in a terminal or notebook.
        max_cache: the most that the decode cache and the sample cache may hold: text such as
            "4GB", or a number of bytes.
        cache_dir: a local folder in which the result's loaders keep decoded data, and copies of
            files on slow storage, for later jobs. By default LOADTUNE_CACHE_DIR, if that is set.
        max_disk: the most that it may hold. By default, half of the disk's free space.
        max_workers: the most workers or threads that loadtune may choose.
        **loader_arguments: DataLoader's own. `num_workers`, `prefetch_factor`, `pin_memory`
            and `persistent_workers` state the baseline; the rest are used as given.

    Raises:
        LoadtuneError: for bad input, or when the dataset or the step raises.
    """
    workload = Workload(
        data=data,
        model=model,
        step=step,
        train_step=train_step,
        optimizer=optimizer,
        restore=restore,
        device=device,
        epochs=epochs,
        steps=steps,
        try_compile=try_compile,
    )
    options = ProbeOptions(
        budget=budget,
        allow=allow,
        ignore=ignore,
        cache=cache,
        distributed=distributed,
        progress=progress,
        max_cache=max_cache,
        cache_dir=cache_dir,
        max_disk=max_disk,
        max_workers=max_workers,
    )
    return autotune_on(ProbeEnvironment(), workload, options, loader_arguments)


def autotune_on(
    environment: ProbeEnvironment,
    workload: Workload,
    options: ProbeOptions,
    loader_arguments: dict[str, Any],
) -> Result:
    """`autotune`, on a real or a simulated machine."""
    budget = Budget(check_budget(options.budget))
    check_switch("distributed", options.distributed)
    ranks = join_ranks(options.distributed, max(budget.seconds, _LEAST_JOIN_SECONDS))
    with ExitStack() as stack:
        # From here on, an error on one rank ends the call on all. So the other checks come now.
        stack.push(lambda kind, error, trace: ranks.leave(error))
        workload = _checked(workload, options)
        collate_fn = loader_arguments.get("collate_fn")
        workload = stack.enter_context(unpacked(workload, collate_fn, is_only_rank=ranks.size == 1))
        training = _training_of(workload)
        stack.enter_context(_device_released(environment, training.device))
        stack.enter_context(process_kept(training.device))
        data = read_data(workload.data, loader_arguments)
        work = _work_of(workload, options, data, training, ranks.size)
        progress = progress_line(options.progress if ranks.rank == 0 else False)
        stack.callback(progress.close)
        guards_files = WRITES_FILES not in work.ignore
        steps = stack.enter_context(undone_steps(training, guards_files=guards_files))
        probe = start_probe(
            environment,
            data,
            work,
            steps,
            budget=budget,
            ranks=AllRanks(ranks),
            progress=progress,
            nvml=stack.enter_context(open_nvml(training.device)),
        )
        record = _run_interruptibly(Phases(probe, workload.try_compile), options.cache)
        return Result(record, workload.users_dataset(data.source.dataset))


def _run_interruptibly(phases: Phases, cache: PathLike | None) -> Record:
    """Runs the phases. A KeyboardInterrupt leaves with the result so far, for the command line."""
    try:
        return phases.run(cache)
    except KeyboardInterrupt as interrupt:
        # The frames hold the workers' queues, which keep multiprocessing's helpers alive.
        traceback.clear_frames(interrupt.__traceback__)
        result = Result(phases.interrupted_record())
        interrupt._loadtune_result = result  # type: ignore[attr-defined]
        raise


def _checked(workload: Workload, options: ProbeOptions) -> Workload:
    check_switch("try_compile", workload.try_compile)
    if options.cache is not None and not isinstance(options.cache, str | os.PathLike):
        raise LoadtuneError(f"cache must be the path of a file, not {options.cache!r}.")
    epochs, steps = job_length(workload.epochs, workload.steps)
    return replace(workload, epochs=epochs, steps=steps)


def _training_of(workload: Workload) -> Training:
    if workload.try_compile and workload.model is None:
        raise LoadtuneError("try_compile=True needs a model to compile. Pass model.")
    return Training(
        workload.model,
        workload.step,
        workload.train_step,
        workload.optimizer,
        workload.restore,
        workload.device,
        workload.before_step,
    )


def _work_of(
    workload: Workload, options: ProbeOptions, data: Data, training: Training, ranks: int
) -> Work:
    disk = choosing.usable_disk(options.cache_dir, options.max_disk)
    return describe_work(
        data.loader,
        data.source,
        epochs=workload.epochs,
        steps=workload.steps,
        model=training.name,
        has_step=training.has_step,
        device=str(training.device),
        allow=allowed_levers(options.allow),
        ignore=ignored_codes(options.ignore),
        max_cache=cache_limit(options.max_cache),
        **(disk._asdict() if disk else {}),
        max_workers=worker_limit(options.max_workers),
        ranks=ranks,
    )


@contextmanager
def _device_released(environment: ProbeEnvironment, device: torch.device) -> Iterator[None]:
    """On leaving, frees the device tensors and the pinned memory that trials have left."""
    try:
        yield
    finally:
        if device.type != "cpu":
            # The user's next loader forks, and a worker that collects a GPU tensor aborts.
            environment.collect_garbage()
        if devices.can_pin(device):
            # torch would keep all that the trials pinned locked for the rest of the job.
            torch_internals.empty_host_cache()
