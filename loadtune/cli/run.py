"""`loadtune run`"""

import argparse
import os
import sys

import wrapt

from loadtune.cli import script
from loadtune.cli.main import INTERRUPTED
from loadtune.cli.outputs import Outputs
from loadtune.cli.patching import Enough, LoaderPatch
from loadtune.records.errors import LoadtuneError
from loadtune.records.options import allowed_levers, cache_limit, ignored_codes, worker_limit


def run(options: argparse.Namespace) -> int:
    is_module = options.module is not None
    command = [*options.module, *options.script] if is_module else options.script
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise LoadtuneError("Name the script to run: loadtune run train.py [its arguments]")
    program = (script.find_module if is_module else script.find_script)(command[0])
    outputs, own_pid, stderr = Outputs(options), os.getpid(), sys.stderr
    job = {"allow": allowed_levers(options.allow), "epochs": options.epochs, "steps": options.steps}
    job |= {"ignore": ignored_codes(options.ignore), "max_cache": cache_limit(options.max_cache)}
    job |= {"max_workers": worker_limit(options.max_workers)}
    patch = LoaderPatch(options.tune, options.max_batches, **job)
    # The script imports torch itself, so variables that it sets before that still count.
    wrapt.register_post_import_hook(patch.patch, "torch")
    status = 0
    with outputs.standard_output_kept_clear():
        try:
            status = script.execute(program, command)
        except Enough:
            print(f"loadtune: stopped after {options.max_batches} batches.", file=stderr)
        except BaseException as error:
            script.print_as_python_would(error)
            status = INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    # A child that the script forked can unwind to here too.
    if os.getpid() == own_pid and os.environ.get("RANK", "0") == "0":
        sys.stdout.flush()
        outputs.write(patch.records(), stderr, as_loaders=True)
    return status
