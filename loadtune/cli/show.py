"""`loadtune show`"""

import argparse
import sys

from loadtune.cli.outputs import Outputs
from loadtune.records import storage


def run(options: argparse.Namespace) -> int:
    Outputs(options).write(storage.read(options.result), sys.stdout)
    return 0
