"""The `gpu` tests and a short form of each GPU benchmark, with one file for all that they show."""

import argparse
import contextlib
import importlib.util
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from loadtune import __version__
from loadtune.system.machine import look_at_machine

ROOT = Path(__file__).parent.parent
# For all of the steps. With this script's own start, that is under 9 minutes.
_SECONDS = 510.0
_NO_GPU = (
    "**No GPU was found.** The tests ran on the stand-in, `simulation/fake_gpu.py`, and "
    "the benchmarks "
    "ran small jobs on the CPU. Nothing here says how loadtune behaves on a GPU."
)


class Step(NamedTuple):
    """A command, and its share of the time. What one leaves passes to the next."""

    name: str
    command: Sequence[str]
    share: float


class Outcome(NamedTuple):
    """How a step ended, and all that it printed."""

    name: str
    ending: str
    seconds: float
    output: str


def steps(has_gpu: bool, cores: float) -> list[Step]:
    tests = _pytest("gpu and not alone" if has_gpu else "stand_in", r"mark\.gpu\b|\bany_gpu\b")
    timed = [Step("timed tests", _pytest("alone", r"mark\.alone\b"), 0.04)] if has_gpu else []
    if importlib.util.find_spec("xdist") is not None:
        tests += ["-n", "4" if cores >= 8 else "2", "--dist", "worksteal"]
    bench = [sys.executable, "-m", "benchmarks.gpu", "--short", "--parts"]
    return [
        Step("tests", tests, 0.24),
        *timed,
        Step("picks", [*bench, "picks"], 0.21),
        Step("live", [*bench, "live"], 0.22),
        Step("epochs", [*bench, "epochs"], 0.29),
    ]


def _pytest(marks: str, pattern: str) -> list[str]:
    """For the test files that hold `pattern`. Others import libraries that a machine may lack."""
    paths = sorted((ROOT / "tests").rglob("test_*.py"))
    files = [str(p.relative_to(ROOT)) for p in paths if re.search(pattern, p.read_text("utf-8"))]
    options = ["-q", "-rfEsp", "--tb=short", "--show-capture=no", "--continue-on-collection-errors"]
    return [sys.executable, "-m", "pytest", *options, "-m", marks, *files]


def describe_machine(has_gpu: bool) -> str:
    machine = look_at_machine("fork")
    count = torch.cuda.device_count() if has_gpu else 0
    facts = {
        "GPU": ", ".join(torch.cuda.get_device_name(index) for index in range(count)) or "none",
        "CPU": f"{machine.cpu}, {machine.cores:g} usable cores",
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "System": platform.platform(),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "loadtune": __version__,
        "Date": time.strftime("%Y-%m-%d"),
    }
    lines = "\n".join(f"- {name}: {fact}" for name, fact in facts.items())
    return lines if has_gpu else f"{_NO_GPU}\n\n{lines}"


def run(all_steps: Sequence[Step], machine: str, path: Path, seconds: float) -> list[Outcome]:
    """Runs every step, whatever came of the last. The file is written again after each."""
    outcomes: list[Outcome] = []
    deadline = time.monotonic()
    for step in all_steps:
        deadline += step.share * seconds
        print(f"{step.name} ...", end=" ", flush=True)
        outcomes.append(_run_step(step, deadline))
        print(f"{outcomes[-1].ending} in {outcomes[-1].seconds:.0f} s", flush=True)
        path.write_text(_report(machine, outcomes), encoding="utf-8")
    return outcomes


def _run_step(step: Step, deadline: float) -> Outcome:
    began = time.monotonic()
    settings = {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory() as scratch:
        # A step that is stopped cannot delete its own files.
        environment = os.environ | settings | {"TMPDIR": scratch}
        process = psutil.Popen(step.command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            code = process.wait(max(0.0, deadline - began))
            ending = "passed" if code == 0 else f"failed with exit code {code}"
        except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
            ending = "ran out of time"
        finally:
            _stop(process)
        log.seek(0)
        output = log.read().decode(errors="replace")
    return Outcome(step.name, ending, time.monotonic() - began, output.strip())


def _stop(process: psutil.Process) -> None:
    family = [process, *process.children(recursive=True)] if process.is_running() else []
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(family, timeout=3)


def _report(machine: str, outcomes: Sequence[Outcome]) -> str:
    lines = ["# loadtune on this machine", "", machine, "", "| Step | Outcome | Seconds |"]
    lines.append("|---|---|---|")
    lines += [f"| {each.name} | {each.ending} | {each.seconds:.0f} |" for each in outcomes]
    for outcome in outcomes:
        lines += ["", f"## {outcome.name}", "", "````", outcome.output, "````"]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verify", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks/results/verify-gpu.md")
    path = parser.parse_args().output
    path.parent.mkdir(parents=True, exist_ok=True)
    has_gpu = torch.cuda.is_available()
    machine = describe_machine(has_gpu)
    print(machine, end="\n\n")
    outcomes = run(steps(has_gpu, look_at_machine("fork").cores), machine, path, _SECONDS)
    print(f"\nEach outcome and figure is in {path}")
    return int(any(outcome.ending != "passed" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
