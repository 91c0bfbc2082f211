"""`loadtune run`: says where an unmodified script's time goes."""

import argparse
import shlex

from loadtune.cache.disk import choosing
from loadtune.cli import exit_codes
from loadtune.cli.launchers import working_command
from loadtune.records.errors import LoadtuneError
from loadtune.records.options import (
    DiskOptions,
    allowed_levers,
    cache_limit,
    disk_options,
    ignored_codes,
    worker_limit,
)
from loadtune.report.outputs import Outputs
from loadtune.run.options import RunOptions
from loadtune.run.ranks import RankExchange
from loadtune.run.runner import run_and_report
from loadtune.run.script import Script, find_module, find_script


def run(options: argparse.Namespace) -> int:
    script = _script(options)
    run_options = RunOptions(
        tune=options.tune,
        max_batches=options.max_batches,
        every=options.every,
        allow=allowed_levers(options.allow),
        epochs=options.epochs,
        steps=options.steps,
        ignore=ignored_codes(options.ignore),
        max_cache=cache_limit(options.max_cache),
        max_workers=worker_limit(options.max_workers),
        disk=_disk(options),
    )
    ranks = RankExchange()
    exit_code, is_written = run_and_report(script, run_options, Outputs(options, ranks.rank), ranks)
    if exit_code == 0 and not is_written:
        return exit_codes.BAD_INPUT
    return exit_code


def _disk(options: argparse.Namespace) -> DiskOptions | None:
    if options.tune:
        return choosing.usable_disk(options.cache_dir, options.max_disk)
    # Only its gain is predicted, so the folder is not made.
    return disk_options(options.cache_dir, options.max_disk)


def _script(options: argparse.Namespace) -> Script:
    argv = [*(options.module or ()), *options.script]
    if argv[:1] == ["--"]:
        argv = argv[1:]
    if not argv:
        raise LoadtuneError("Name the script to run: loadtune run train.py [its arguments]")
    if options.module is not None:
        return find_module(argv)
    own_options = options.words[options.words.index("run") + 1 : -len(options.script)]
    if command := working_command(argv, own_options):
        raise LoadtuneError(
            f"loadtune run takes the script itself, and so goes after {argv[0]}. Run:\n"
            f"  {shlex.join(command)}"
        )
    return find_script(argv)
