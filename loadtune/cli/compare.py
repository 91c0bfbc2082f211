"""`loadtune compare`: says why one saved result is slower than another."""

import argparse
import os

from loadtune.records import storage
from loadtune.records.errors import LoadtuneError
from loadtune.records.record import Record
from loadtune.report.comparison import render_comparison
from loadtune.report.outputs import say


def run(options: argparse.Namespace) -> int:
    names = (os.path.basename(options.first), os.path.basename(options.second))
    if names[0] == names[1]:
        names = (options.first, options.second)
    records = (_main_loader(options.first), _main_loader(options.second))
    say(render_comparison(names, records))
    return 0


def _main_loader(path: str) -> Record:
    """Reads a result's record; of a script's loaders, the one that it spent longest on."""
    records = storage.read(path).records
    if not records:
        raise LoadtuneError(f"{path} holds no loader's result, so there is nothing to compare.")
    return max(records, key=lambda record: record.seconds or 0.0)
