"""`loadtune compare`"""

import argparse
import os

from loadtune.records import storage
from loadtune.records.errors import LoadtuneError
from loadtune.records.record import Record
from loadtune.report.comparison import render_comparison
from loadtune.report.outputs import say


def run(options: argparse.Namespace) -> int:
    paths = (options.first, options.second)
    short = (os.path.basename(paths[0]), os.path.basename(paths[1]))
    names = paths if short[0] == short[1] else short
    say(render_comparison(names, (_main_loader(paths[0]), _main_loader(paths[1]))))
    return 0


def _main_loader(path: str) -> Record:
    """Of a script's loaders, the one that it spent longest on."""
    records = storage.read(path).records
    if not records:
        raise LoadtuneError(f"{path} holds no loader's result, so there is nothing to compare.")
    return max(records, key=lambda record: record.seconds or 0.0)
