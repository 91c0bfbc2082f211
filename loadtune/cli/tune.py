"""`loadtune tune`: finds the fastest settings for a dataset."""

import argparse
import os
import sys
from collections.abc import Callable

from loadtune.cli.parser import given_values
from loadtune.records.errors import LoadtuneError
from loadtune.records.options import (
    allowed_levers,
    cache_limit,
    check_budget,
    disk_options,
    ignored_codes,
)
from loadtune.records.run import ResultFile
from loadtune.report.outputs import Outputs
from loadtune.result import Result, record_of

# The options that go to `autotune` under their own names.
_AUTOTUNE_OPTIONS = (
    "batch_size",
    "num_workers",
    "prefetch_factor",
    "pin_memory",
    "persistent_workers",
    "multiprocessing_context",
    "epochs",
    "steps",
    "budget",
    "try_compile",
    "allow",
    "device",
    "ignore",
    "max_cache",
    "cache_dir",
    "max_disk",
    "max_workers",
)


def run(options: argparse.Namespace) -> int:
    outputs = Outputs(options)
    _check_options(options)
    tune_and_report(lambda: _tune(options), outputs)
    return 0


def tune_and_report(tune: Callable[[], Result], outputs: Outputs) -> Result:
    """Tunes and writes the report; after Ctrl-C, that of the trials that finished."""
    result = None
    try:
        with outputs.standard_output_kept_clear():
            result = tune()
        return result
    except KeyboardInterrupt as interrupt:
        result = getattr(interrupt, "_loadtune_result", None)
        raise
    finally:
        is_first_rank = not _under_torchrun() or os.environ["RANK"] == "0"
        if result is not None and is_first_rank:
            outputs.write(ResultFile([record_of(result)]), sys.stdout)


def _check_options(options: argparse.Namespace) -> None:
    """Refuses bad options at once, before torch and the user's code are imported."""
    allowed_levers(options.allow)
    ignored_codes(options.ignore)
    cache_limit(options.max_cache)
    disk_options(options.cache_dir, options.max_disk)
    check_budget(options.budget)
    if options.try_compile and options.model is None:
        raise LoadtuneError("--try-compile needs a model to compile. Add --model.")


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _tune(options: argparse.Namespace) -> Result:
    import torch

    from loadtune.api import autotune
    from loadtune.cli.targets import load_data, load_model
    from loadtune.system.accelerator import devices

    arguments = given_values(options, _AUTOTUNE_OPTIONS)
    device = devices.parse_device(options.device) if options.device else devices.usable_device()
    if _under_torchrun() and devices.has_cuda_streams(device):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    data = load_data(options.target, options.image_size)
    classes = None
    if os.path.isdir(options.target):
        arguments["shuffle"] = True
        if len(data.classes) > 1:
            classes = len(data.classes)
    if options.model is not None:
        arguments["model"] = load_model(options.model, classes).to(device or devices.CPU)
    if not _under_torchrun() or torch.distributed.is_initialized():
        return autotune(data, **arguments)
    torch.distributed.init_process_group("gloo")
    try:
        return autotune(data, **arguments)
    finally:
        torch.distributed.destroy_process_group()
