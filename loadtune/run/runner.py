"""Runs a script with its loaders patched, and writes the report however it ends."""

import contextlib
import math
import os
import signal
import sys
from typing import NamedTuple

from loadtune.records.run import Ending
from loadtune.report.outputs import Outputs, duplicate_output
from loadtune.run.loaders import ScriptLoaders
from loadtune.run.loop_timer import LoopTimer, MaxBatchesExit
from loadtune.run.options import RunOptions
from loadtune.run.patch import LoaderPatch
from loadtune.run.progress import ProgressPrinter
from loadtune.run.ranks import RankExchange
from loadtune.run.script import Script, print_traceback
from loadtune.run.signals import SignalHandler, exit_code_for
from loadtune.run.snapshots import SnapshotWriter


class RunOutcome(NamedTuple):
    """The script's exit code, and whether every output could be written."""

    exit_code: int
    is_written: bool


def run_and_report(
    script: Script, options: RunOptions, outputs: Outputs, ranks: RankExchange
) -> RunOutcome:
    """Runs the script in this process, which stays patched until it ends."""
    own_pid = os.getpid()
    loaders = ScriptLoaders(script.name)
    stderr = duplicate_output(2)
    writer = SnapshotWriter(loaders, outputs, ranks, stderr)
    signals = SignalHandler(on_end=writer.report_abrupt_end, on_signal=writer.snapshot)

    prefix = f"loadtune, rank {ranks.rank}" if ranks.world_size > 1 else "loadtune"
    progress = ProgressPrinter(loaders, options.every or math.inf, prefix, stderr)

    def report_if_due(now: float) -> None:
        if progress.is_due(now):
            with signals.deferred():
                progress.print(now)
        if now > writer.next_snapshot:
            with signals.deferred():
                writer.snapshot()

    # At once, or a job that is killed early would seem to have an earlier job's report.
    writer.snapshot()
    timer = LoopTimer(loaders, options.max_batches, on_batch=report_if_due)
    LoaderPatch(loaders, timer, options).install()
    with outputs.standard_output_kept_clear():
        signals.install()
        ending, exit_code = _execute(script)
        if os.getpid() != own_pid:
            # A child that the script forked has unwound to here. The report is its parent's.
            return RunOutcome(exit_code, is_written=True)
        with signals.deferred():
            run = writer.run_so_far(ending, exit_code)
            writer.tell_first_rank(run)
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        with contextlib.suppress(KeyboardInterrupt):
            loaders.wait_for_screens()
        with signals.deferred():
            return RunOutcome(exit_code, writer.report(run))


def _execute(script: Script) -> tuple[Ending, int]:
    """Runs the script, and returns how it ended and its exit code."""
    try:
        return "exited", script.execute()
    except MaxBatchesExit:
        return "stopped", 0
    except KeyboardInterrupt as interrupt:
        print_traceback(interrupt)
        return "interrupted", exit_code_for(signal.SIGINT)
    except BaseException as error:
        print_traceback(error)
        return "exited", 1
