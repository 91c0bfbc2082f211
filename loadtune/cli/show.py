"""`loadtune show`"""

import argparse
import sys

from loadtune.cli.outputs import Outputs
from loadtune.records.storage import read_records


def run(options: argparse.Namespace) -> int:
    outputs, records = Outputs(options), read_records(options.result)
    outputs.write(records, sys.stdout, as_loaders=len(records) != 1)
    return 0
