"""The commands and their flags. It imports no torch, so that `--help` answers at once."""

import argparse
import contextlib
import math
from collections.abc import Sequence
from typing import Any

from loadtune.records.options import ALLOW_WORDS, CACHE_DIR_VARIABLE
from loadtune.records.version import __version__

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
    "cache": ["loadtune cache ~/.cache/loadtune", "loadtune cache ~/.cache/loadtune --clear"],
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="loadtune",
        description="Measures which PyTorch DataLoader settings are fastest, and says why.",
        epilog=_epilog([examples[0] for examples in _EXAMPLES.values()]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"loadtune {__version__}")
    parser.set_defaults(verbose=False)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=_epilog(_EXAMPLES[name]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    _define_demo(command("demo", "tune and train a small CNN, with no download"))
    _define_tune(command("tune", "find the fastest settings for a dataset"))
    _define_run(command("run", "say where an unmodified script's time goes"))
    _define_check(command("check", "say whether workers would corrupt a dataset's samples"))
    _define_show(command("show", "print the report of a saved result"))
    _define_compare(command("compare", "say why one saved result is slower than another"))
    _define_cache(command("cache", "show what a disk cache holds, or empty it"))
    return parser


def given_values(options: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    """Returns those of the named options that have a value."""
    values = {name: getattr(options, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _epilog(examples: Sequence[str]) -> str:
    return "examples:\n" + "".join(f"  {example}\n" for example in examples)


def _define_demo(parser: argparse.ArgumentParser) -> None:
    _add_verbose(parser)
    _add_outputs(parser)


def _define_tune(parser: argparse.ArgumentParser) -> None:
    _add_verbose(parser)
    _add_target(parser)
    parser.add_argument("--model", metavar="NAME", help="a torchvision model, or file.py:name")
    parser.add_argument("--device", help="default: the accelerator, if there is one")
    compiling = parser.add_mutually_exclusive_group()
    compiling.add_argument(
        "--try-compile", action="store_true", default=None, help="always time torch.compile"
    )
    compiling.add_argument(
        "--no-compile", action="store_false", dest="try_compile", help="never time it"
    )
    _add_job(parser)
    baseline = parser.add_argument_group("your present settings")
    baseline.add_argument("--num-workers", type=int, metavar="N")
    baseline.add_argument("--prefetch-factor", type=_positive, metavar="N")
    baseline.add_argument("--pin-memory", action="store_true", default=None)
    baseline.add_argument("--persistent-workers", action="store_true", default=None)
    baseline.add_argument("--multiprocessing-context", choices=_START_METHODS)
    _add_outputs(parser)


def _define_run(parser: argparse.ArgumentParser) -> None:
    _add_verbose(parser)
    add = parser.add_argument
    add("--tune", action="store_true", help="let the loaders tune themselves")
    add("--max-batches", type=_positive, metavar="N", help="stop when a loader has given N")
    add("--every", type=_seconds, metavar="S", help="print each loader's pace every S seconds")
    _add_job(parser)
    _add_outputs(parser, details=True)
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, with its arguments")
    add("script", nargs=argparse.REMAINDER, help="the script, with its arguments")


def _define_check(parser: argparse.ArgumentParser) -> None:
    _add_verbose(parser)
    _add_target(parser)
    _add_ignore(parser)
    settings = parser.add_argument_group("for a dataset; a loader has its own")
    settings.add_argument("--num-workers", type=int, metavar="N", help="default: 2")
    settings.add_argument("--persistent-workers", action="store_true", default=None)
    settings.add_argument("--multiprocessing-context", choices=_START_METHODS)
    _add_outputs(parser)
    parser.epilog = (
        f"exit code: 0 safe, 1 not safe, 2 bad input, 3 could not tell\n\n{parser.epilog}"
    )


def _define_show(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("result", metavar="RESULT.json")
    _add_outputs(parser, details=True)


def _define_compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A.json")
    parser.add_argument("second", metavar="B.json")


def _define_cache(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", metavar="FOLDER", help=f"a cache_dir; default: ${CACHE_DIR_VARIABLE}")
    add("--clear", action="store_true", help="delete what loadtune has put there, and nothing else")


def _add_verbose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--verbose", action="store_true", help="tell each decision")


def _add_target(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="TARGET", help="a folder of images, or file.py:name or module:name")
    add("--batch-size", type=_positive, metavar="N", help="default: 32")
    add("--budget", type=float, default=30.0, metavar="S", help="most seconds (default: 30)")
    add("--image-size", type=_positive, default=224, metavar="N", help="for a folder; default: 224")


def _add_job(parser: argparse.ArgumentParser) -> None:
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=_positive, metavar="N", help="the job's length")
    length.add_argument("--steps", type=_positive, metavar="N", help="or its length in steps")
    parser.add_argument(
        "--allow",
        type=_lever_names,
        action="extend",
        default=[],
        metavar="SPEED_UPS",
        help=f"any of {','.join(ALLOW_WORDS)}",
    )
    parser.add_argument("--max-cache", metavar="SIZE", help="caps the job's caches, such as 4GB")
    parser.add_argument("--cache-dir", metavar="FOLDER", help="keeps data there for later jobs")
    parser.add_argument("--max-disk", metavar="SIZE", help="caps it; default: half the free space")
    parser.add_argument("--max-workers", type=int, metavar="N", help="caps workers and threads")
    _add_ignore(parser)


def _add_ignore(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ignore",
        type=_comma_separated,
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


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")


def _comma_separated(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _lever_names(text: str) -> list[str]:
    return _comma_separated(text.replace("-", "_"))
