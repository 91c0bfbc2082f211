"""The entry point: runs a command, and turns its errors into a message and an exit code.

Only the command that is asked for is imported, since most of them need torch.
"""

import argparse
import contextlib
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from loadtune.cli import exit_codes
from loadtune.cli.parser import build_parser
from loadtune.records.errors import (
    NO_DESCRIPTORS,
    LoadtuneError,
    cause_of,
    describe_error,
    printable,
)
from loadtune.records.log import log
from loadtune.report.outputs import complain, say


class _OneLineFormatter(logging.Formatter):
    """Formats a log record as one printable line, whatever the user's text in it holds."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        # If the dataset uses up all descriptors, these two are left to delete temporary folders.
        with open(os.devnull, "rb"), open(os.devnull, "rb"):
            return _run_command(arguments)
    except LoadtuneError as error:
        complain(error)
        return exit_codes.BAD_INPUT
    except OSError as error:
        if cause_of(error) != NO_DESCRIPTORS:
            raise
        complain(LoadtuneError(describe_error(error)))
        return exit_codes.BAD_INPUT
    except KeyboardInterrupt:
        return exit_codes.INTERRUPTED


def _run_command(arguments: Sequence[str] | None) -> int:
    parser = build_parser()
    options = _parse(parser, arguments)
    if options.command is None:
        say(parser.format_help(), end="")
        return 0
    if options.command != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        # A name that a cp1252 console cannot show must not end the report.
        sys.stdout.reconfigure(errors="backslashreplace")
    if options.verbose:
        _log_to_standard_error()
    return importlib.import_module(f"loadtune.cli.{options.command}").run(options)


def _parse(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parses, and prints any `--help` itself: argparse would lose it to a full disk silently."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            words = list(sys.argv[1:] if arguments is None else arguments)
            return parser.parse_args(words, argparse.Namespace(words=words))
    finally:
        if printed.getvalue():
            say(printed.getvalue(), end="")


def _log_to_standard_error() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLineFormatter("loadtune: %(message)s"))
    log.handlers = [handler]
    # The root logger is the script's to set up.
    log.propagate = False
    log.setLevel(logging.DEBUG)
