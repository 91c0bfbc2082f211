"""`loadtune check`: says whether workers would corrupt a dataset's samples."""

import argparse
import sys

from loadtune.cli import exit_codes
from loadtune.cli.parser import given_values
from loadtune.records.errors import LoadtuneError
from loadtune.records.findings import own_fault
from loadtune.records.log import log
from loadtune.records.options import check_budget, ignored_codes
from loadtune.records.record import Record
from loadtune.records.run import ResultFile
from loadtune.report.outputs import Outputs, complain

# The fewest that can repeat or corrupt each other.
_DEFAULT_WORKERS = 2
_SETTINGS = ("batch_size", "num_workers", "persistent_workers", "multiprocessing_context")


def run(options: argparse.Namespace) -> int:
    outputs = Outputs(options)
    ignore = ignored_codes(options.ignore)
    budget = check_budget(options.budget)
    try:
        with outputs.standard_output_kept_clear():
            record = _check(options, ignore, budget)
    except LoadtuneError:
        raise
    except Exception as error:
        # Python's own exit code for this is 1, which here would blame the dataset.
        log.debug("The check failed", exc_info=True)
        cause = own_fault(error)
        complain(LoadtuneError(f"{cause.message} {cause.advice}"))
        return exit_codes.COULD_NOT_TELL
    outputs.write(ResultFile([record]), sys.stdout)
    if record.safe is None:
        return exit_codes.COULD_NOT_TELL
    return 0 if record.safe else exit_codes.NOT_SAFE


def _check(options: argparse.Namespace, ignore: tuple[str, ...], budget: float) -> Record:
    import torch

    from loadtune.cli.targets import load_data
    from loadtune.probe.arguments import read_data
    from loadtune.probe.check import check

    data = load_data(options.target, options.image_size)
    given = given_values(options, _SETTINGS)
    if not isinstance(data, torch.utils.data.DataLoader):
        given = {"num_workers": _DEFAULT_WORKERS} | given
    elif given:
        flag = min(given).replace("_", "-")
        raise LoadtuneError(
            f"{options.target} is a DataLoader, which is checked at its own settings. Leave out "
            f"--{flag}, or name its dataset."
        )
    return check(read_data(data, given), ignore, budget)
