"""`make verify-gpu`, with other commands for its steps."""

import sys

import psutil

from benchmarks import verify

HANGS = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print("child", child.pid)
time.sleep(600)
"""


def step(name, code, share):
    return verify.Step(name, [sys.executable, "-c", code], share)


def test_it_carries_on_past_a_failure_and_a_hang_and_writes_one_file(tmp_path):
    steps = [
        step("hangs", HANGS, 0.02),
        step("fails", "raise KeyError('why')", 0.49),
        step("works", "print('1.7 ± 0.1')", 0.49),
    ]
    outcomes = verify.run(steps, verify.describe_machine(False), tmp_path / "out.md", 100)
    endings = [outcome.ending for outcome in outcomes]
    assert endings == ["ran out of time", "failed with exit code 1", "passed"]
    text = (tmp_path / "out.md").read_text("utf-8")
    assert all(part in text for part in ("No GPU was found", "KeyError: 'why'", "1.7 ± 0.1"))
    child = int(outcomes[0].output.split()[1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_the_steps_share_all_of_the_time_and_reach_every_gpu_test():
    steps = verify.steps(True, 16)
    assert abs(sum(step.share for step in steps) - 1) < 1e-9
    named = {part.replace("\\", "/") for part in steps[0].command}
    assert {"tests/gpu/test_step.py", "tests/levers/test_resident.py"} <= named
    assert "gpu and not alone" in named and "alone" in steps[1].command
    assert steps[1].command[-1].endswith("test_gpu_timing.py") and "-n" not in steps[1].command
