"""`loadtune tune`"""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

from loadtune.records.errors import LoadtuneError
from loadtune.records.options import allowed_levers, check_budget, ignored_codes
from loadtune.records.run import Saved
from loadtune.report.outputs import Outputs
from loadtune.result import Result, record_of

_PASSED_ON = (
    *("batch_size", "num_workers", "prefetch_factor", "pin_memory", "persistent_workers"),
    *("multiprocessing_context", "epochs", "steps", "budget", "try_compile", "allow", "device"),
    *("ignore", "max_cache", "max_workers"),
)


def run(options: argparse.Namespace) -> int:
    outputs = Outputs(options)
    allowed_levers(options.allow), ignored_codes(options.ignore), check_budget(options.budget)
    if options.try_compile and options.model is None:
        raise LoadtuneError("--try-compile needs a model to compile. Add --model.")
    report(lambda: _tune(options), outputs)
    return 0


def report(tune: Callable[[], Result], outputs: Outputs) -> Result:
    """Tunes and writes the report; after Ctrl-C, that of the trials that finished."""
    result = None
    try:
        with outputs.standard_output_kept_clear():
            result = tune()
        return result
    except KeyboardInterrupt as interrupt:
        result = vars(interrupt).get("_loadtune_result")
        raise
    finally:
        if result is not None and not (_under_torchrun() and os.environ["RANK"] != "0"):
            outputs.write(Saved([record_of(result)]), sys.stdout)


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _tune(options: argparse.Namespace) -> Result:
    import torch

    from loadtune.api import autotune
    from loadtune.cli.targets import load_data, load_model
    from loadtune.system.accelerator import devices

    arguments: dict[str, Any] = {
        name: value for name in _PASSED_ON if (value := getattr(options, name)) is not None
    }
    device = devices.parse_device(options.device) if options.device else devices.usable_device()
    if _under_torchrun() and devices.has_streams(device):
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    data = load_data(options.target, options.image_size)
    if os.path.isdir(options.target):
        arguments["shuffle"] = True
    if options.model is not None:
        classes = len(data.classes) if os.path.isdir(options.target) else 0
        model = load_model(options.model, classes if classes > 1 else None)
        arguments["model"] = model.to(device or devices.CPU)
    if not _under_torchrun() or torch.distributed.is_initialized():
        return autotune(data, **arguments)
    torch.distributed.init_process_group("gloo")
    try:
        return autotune(data, **arguments)
    finally:
        torch.distributed.destroy_process_group()
