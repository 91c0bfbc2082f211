"""Parses the command line. It imports no torch, so that `--help` answers at once."""

import argparse
import contextlib
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from loadtune.records.errors import LoadtuneError, describe_error, lacks_descriptors, printable
from loadtune.records.log import log
from loadtune.records.options import LEVERS
from loadtune.records.version import __version__
from loadtune.report.outputs import complain, say

BAD_INPUT = 2
INTERRUPTED = 130
_START_METHODS = ("fork", "spawn", "forkserver")

_EXAMPLES = {
    "demo": ["loadtune demo"],
    "tune": [
        "loadtune tune photos/ --model resnet18 --batch-size 64 --epochs 10",
        "loadtune tune data.py:train_set --num-workers 8 --html report.html",
    ],
    "run": ["loadtune run --max-batches 200 train.py --lr 0.1", "loadtune run --tune -m my.train"],
    "check": [
        "loadtune check data.py:train_loader",
        "loadtune check data.py:train_set --num-workers 8 --json check.json",
    ],
    "show": ["loadtune show result.json --html report.html"],
    "compare": ["loadtune compare pc.json cluster.json"],
}


class _LogLine(logging.Formatter):
    """A log record as one line, whatever the user's text in it holds."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        # If the dataset uses up all descriptors, these two are left to delete temporary folders.
        with open(os.devnull, "rb"), open(os.devnull, "rb"):
            return _command(arguments)
    except LoadtuneError as error:
        complain(error)
        return BAD_INPUT
    except OSError as error:
        if not lacks_descriptors(str(error)):
            raise
        complain(LoadtuneError(describe_error(error)))
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED


def _command(arguments: Sequence[str] | None) -> int:
    parser = build_parser()
    answer = io.StringIO()
    try:
        # argparse would lose --help to a full disk without a word.
        with contextlib.redirect_stdout(answer):
            options = parser.parse_args(arguments)
    finally:
        if answer.getvalue():
            say(answer.getvalue(), end="")
    if options.command is None:
        say(parser.format_help(), end="")
        return 0
    if options.command != "run" and isinstance(sys.stdout, io.TextIOWrapper):
        # A name in another script must not end the report on a cp1252 console.
        sys.stdout.reconfigure(errors="backslashreplace")
    if getattr(options, "verbose", False):
        # Not through the root logger, which is the script's to set up.
        (handler := logging.StreamHandler()).setFormatter(_LogLine("loadtune: %(message)s"))
        log.handlers = [handler]
        log.propagate = False
        log.setLevel(logging.DEBUG)
    return importlib.import_module(f"loadtune.cli.{options.command}").run(options)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="loadtune",
        description="Measures which PyTorch DataLoader settings are fastest, and says why.",
        **_help(None),
    )
    parser.add_argument("--version", action="version", version=f"loadtune {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, **_help(name))
        if name in ("demo", "tune", "run", "check"):
            added.add_argument("--verbose", action="store_true", help="tell each decision")
        return added

    _add_outputs(command("demo", "tune and train on bundled photographs"))
    _add_tune(command("tune", "find the fastest settings for a dataset"))
    _add_run(command("run", "say where an unmodified script's time goes"))
    _add_check(command("check", "say whether workers would corrupt a dataset's samples"))
    show = command("show", "draw a saved result again")
    show.add_argument("result", metavar="RESULT.json")
    _add_outputs(show, details=True)
    compare = command("compare", "say why one saved result is slower than another")
    compare.add_argument("first", metavar="A.json")
    compare.add_argument("second", metavar="B.json")
    return parser


def _help(command: str | None) -> dict[str, Any]:
    examples = _EXAMPLES[command] if command else [first for first, *_ in _EXAMPLES.values()]
    return {
        "epilog": "examples:\n" + "".join(f"  {example}\n" for example in examples),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }


def _add_target(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="TARGET", help="a folder of images, or file.py:name or module:name")
    add("--batch-size", type=_positive, metavar="N", help="default: 32")
    add("--budget", type=float, default=30.0, metavar="S", help="most seconds (default: 30)")
    add("--image-size", type=_positive, default=224, metavar="N", help="for a folder; default: 224")


def _add_check(parser: argparse.ArgumentParser) -> None:
    _add_target(parser)
    _add_ignore(parser)
    settings = parser.add_argument_group("for a dataset; a loader has its own").add_argument
    settings("--num-workers", type=int, metavar="N", help="default: 2")
    settings("--persistent-workers", action="store_true", default=None)
    settings("--multiprocessing-context", choices=_START_METHODS)
    _add_outputs(parser)
    parser.epilog = (
        f"exit code: 0 safe, 1 not safe, 2 bad input, 3 could not tell\n\n{parser.epilog}"
    )


def _add_tune(parser: argparse.ArgumentParser) -> None:
    _add_target(parser)
    add = parser.add_argument
    add("--model", metavar="NAME", help="a torchvision model, or file.py:name")
    add("--device", help="default: the accelerator, if there is one")
    compiling = parser.add_mutually_exclusive_group().add_argument
    compiling("--try-compile", action="store_true", default=None, help="always time torch.compile")
    compiling("--no-compile", action="store_false", dest="try_compile", help="never time it")
    _add_job(parser)
    baseline = parser.add_argument_group("your present settings").add_argument
    baseline("--num-workers", type=int, metavar="N")
    baseline("--prefetch-factor", type=_positive, metavar="N")
    baseline("--pin-memory", action="store_true", default=None)
    baseline("--persistent-workers", action="store_true", default=None)
    baseline("--multiprocessing-context", choices=_START_METHODS)
    _add_outputs(parser)


def _add_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tune", action="store_true", help="let the loaders tune themselves")
    add("--max-batches", type=_positive, metavar="N", help="stop when a loader has given N")
    _add_job(parser)
    _add_outputs(parser, details=True)
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, with its arguments")
    add("script", nargs=argparse.REMAINDER, help="the script, with its arguments")


def _add_job(parser: argparse.ArgumentParser) -> None:
    length = parser.add_mutually_exclusive_group().add_argument
    length("--epochs", type=_positive, metavar="N", help="the job's length")
    length("--steps", type=_positive, metavar="N", help="or its length in steps")
    parser.add_argument(
        "--allow",
        type=lambda text: [name.strip().replace("-", "_") for name in text.split(",")],
        action="extend",
        default=[],
        metavar="LEVERS",
        help=f"any of {','.join(LEVERS)}",
    )
    parser.add_argument("--max-cache", type=int, metavar="BYTES", help="caps the caches")
    parser.add_argument("--max-workers", type=int, metavar="N", help="caps workers and threads")
    _add_ignore(parser)


def _add_ignore(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ignore",
        type=lambda text: [code.strip() for code in text.split(",")],
        action="extend",
        default=[],
        metavar="CODES",
        help="findings that are to rule nothing out",
    )


def _add_outputs(parser: argparse.ArgumentParser, details: bool = False) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--json", metavar="PATH", help="save the result; - writes only it to standard output")
    add("--html", metavar="PATH", help="save the report as one page")
    if details:
        add("--details", action="store_true", help="print each loader's whole report too")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)
