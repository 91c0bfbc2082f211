"""Takes the advice of `loadtune run` on a script, and times the script with and without it."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.timing import ONE_RUN_WILL_DO, Workload, print_head, print_row, shown
from loadtune import Config
from loadtune.records import storage
from loadtune.records.config import label, loader_kwargs
from loadtune.report.run.verdict import ranked
from simulation import simulated_watch, simulator

_ROOT = Path(__file__).parent.parent
_MACHINES = 200
# The tests hold the advice to lower seeds.
_FIRST_SEED = 9000
STARTS = (0, 8)
# Eight spawned workers would take a minute to start for each run.
_MOST_SPAWNED = 2
# A run that is longer than this, and far behind the advice, is not repeated.
_LONG_SECONDS = 20.0


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    spinning = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        spinning.kill()
        spinning.wait()


def run(workloads: dict[str, Workload], scratch: Path, repeats: int, starts: list[int]) -> None:
    for title, beside in (
        ("quiet", contextlib.nullcontext),
        ("beside a busy process", busy_process),
    ):
        print_head(
            f"The advice of `loadtune run`: {title}",
            *("Workload", "From", "Advice", "Before, s", "After, s", "After ÷ before"),
            *("Predicted gain, s", "Predicted ÷ real gain", "Watching adds, s"),
        )
        with beside():
            for name, work in workloads.items():
                for start in starts:
                    own = Config(num_workers=min(start, _MOST_SPAWNED) if work.context else start)
                    _row(name, work.epochs, own, scratch, repeats)


def simulated() -> None:
    print_head(
        f"The same on {_MACHINES} simulated machines of each kind, from 0, 2, 8 and 32 workers",
        *("Machines", "Changes advised", "Worst after ÷ before", "Gain within 25%"),
        "The same, where storage serves any number",
    )
    for name, make in (("No GPU", simulator.random_world), ("GPU", simulator.random_gpu_world)):
        worlds = map(make, range(_FIRST_SEED, _FIRST_SEED + _MACHINES))
        outcomes = list(simulated_watch.outcomes(worlds))
        ample = [each for each in outcomes if each.has_ample_storage]
        worst = max(each.after_over_before for each in outcomes)
        print_row(name, len(outcomes), f"{worst:.2f}", _share_close(outcomes), _share_close(ample))


def _share_close(outcomes: list[simulated_watch.AdviceOutcome]) -> str:
    close = [each for each in outcomes if each.is_gain_within_a_quarter]
    return f"{len(close) / len(outcomes):.0%}"


def _row(name: str, epochs: int, own: Config, scratch: Path, repeats: int) -> None:
    def seconds(config: Config, *wrapper: str) -> float:
        arguments = [name, str(scratch), str(epochs), json.dumps(loader_kwargs(config))]
        command = [sys.executable, *wrapper, "-m", "benchmarks.script", *arguments]
        done = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True, check=True)
        return float(done.stdout)

    path = scratch / "run.json"
    watched = seconds(own, "-m", "loadtune", "run", "--json", str(path))
    (loader,) = ranked(*storage.read(path))
    if not loader.gain:
        print_row(name, own.num_workers, "keep", *[""] * 6)
        return
    advised = loader.record.best.config
    before = []
    after = []
    for repeat in range(repeats):
        turns = [(before, own), (after, advised)]
        if repeat % 2:
            turns.reverse()
        for runs, config in turns:
            runs.append(seconds(config))
        if before[0] > max(_LONG_SECONDS, ONE_RUN_WILL_DO * after[0]):
            break
    gain = median(before) - median(after)
    print_row(
        *(name, own.num_workers, label(advised), shown(before), shown(after)),
        f"{median(after) / median(before):.2f}",
        f"{loader.gain:.2f}",
        f"{loader.gain / gain:.2f}" if gain > 0 else "no gain",
        f"{watched - median(before):+.2f}",
    )
