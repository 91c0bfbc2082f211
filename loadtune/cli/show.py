"""`loadtune show`: draws a saved result again."""

import argparse
import sys

from loadtune.records import storage
from loadtune.report.outputs import Outputs


def run(options: argparse.Namespace) -> int:
    Outputs(options).write(storage.read(options.result), sys.stdout)
    return 0
