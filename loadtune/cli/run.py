"""`loadtune run`"""

import argparse
import contextlib
import os
import sys
from typing import Any

from loadtune.cli.main import BAD_INPUT, INTERRUPTED
from loadtune.records.errors import LoadtuneError
from loadtune.records.options import allowed_levers, cache_limit, ignored_codes, worker_limit
from loadtune.records.run import Ending
from loadtune.report.outputs import Outputs, own_stream
from loadtune.run import script
from loadtune.run.loaders import Sites
from loadtune.run.patch import Enough, LoaderPatch
from loadtune.run.ranks import Peers
from loadtune.run.signals import Endings
from loadtune.run.snapshots import Journal


def run(options: argparse.Namespace) -> int:
    is_module = options.module is not None
    command = [*options.module, *options.script] if is_module else options.script
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise LoadtuneError("Name the script to run: loadtune run train.py [its arguments]")
    program = (script.find_module if is_module else script.find_script)(command[0])
    job = _job(options)
    peers = Peers()
    own_pid = os.getpid()
    outputs = Outputs(options, peers.rank)
    sites = Sites(command[0])
    journal = Journal(sites, outputs, peers, own_stream(2))
    endings = Endings(journal.end_abruptly, journal.snapshot)

    def snapshot_if_due(now: float) -> None:
        if now > journal.due:
            with endings.undisturbed():
                journal.snapshot()

    # At once, or a job that is killed early would seem to have an earlier job's report.
    journal.snapshot()
    LoaderPatch(sites, options.tune, options.max_batches, snapshot_if_due, **job).install()
    with outputs.standard_output_kept_clear():
        endings.install()
        ending, status = _execute(program, command)
        # A child that the script forked can unwind to here too.
        if os.getpid() != own_pid:
            return status
        with endings.undisturbed():
            whole = journal.run_so_far(ending, status)
            journal.tell_peers(whole)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        with contextlib.suppress(KeyboardInterrupt):
            sites.wait_for_screens()
        with endings.undisturbed():
            is_written = journal.finish(whole)
    return status or (0 if is_written else BAD_INPUT)


def _job(options: argparse.Namespace) -> dict[str, Any]:
    job = {"allow": allowed_levers(options.allow), "epochs": options.epochs, "steps": options.steps}
    job |= {"ignore": ignored_codes(options.ignore), "max_cache": cache_limit(options.max_cache)}
    return job | {"max_workers": worker_limit(options.max_workers)}


def _execute(program: script.Program, command: list[str]) -> tuple[Ending, int]:
    try:
        return "exited", script.execute(program, command)
    except Enough:
        return "stopped", 0
    except BaseException as error:
        script.print_as_python_would(error)
        return (
            ("interrupted", INTERRUPTED) if isinstance(error, KeyboardInterrupt) else ("exited", 1)
        )
