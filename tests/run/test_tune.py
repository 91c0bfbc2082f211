"""`loadtune run` with `--tune` or `--every`, and behind a launcher."""

import re
import shlex

import pytest

from loadtune.cli.main import main
from loadtune.records import storage
from tests.cli.child import run_command
from tests.helpers import codes, flat

PHOTOGRAPHS = """
    import hashlib, time, torch, loadtune
    from tests.levers.test_in_workers import photos

    torch.manual_seed(0)
    loader = {module}.DataLoader(photos(), 2, shuffle=True, num_workers=2, {options})
    for seconds in (0.1, 0.1, 0, 0, 0, 0):
        for images, *_ in loader:
            print(hashlib.sha1(images.numpy().tobytes()).hexdigest())
            time.sleep(seconds)
"""


@pytest.mark.fork
def test_speed_ups_that_begin_in_mid_run_change_no_batch(script, tmp_path):
    tuned_script = script(PHOTOGRAPHS.format(module="torch.utils.data", options=""))
    fixed = "config=loadtune.Config(num_workers=2)"
    plain_script = script(PHOTOGRAPHS.format(module="loadtune", options=fixed), "plain.py")
    tuned = run_command("run", "--tune", "--json", "r.json", tuned_script, cwd=tmp_path)
    assert tuned.stdout == run_command("run", plain_script).stdout
    assert len(tuned.stdout.split()) == 24
    (record,), run = storage.read(tmp_path / "r.json")
    assert record.best.config.decode_cache and run.loaders[0].throughput.batch_size == 2
    assert flat(tuned.stderr).startswith("Tuning took the loop from ")


@pytest.mark.fork
def test_a_loader_that_ends_while_it_is_being_timed_claims_no_speed_up(script, tmp_path):
    path = script("""
        import torch
        from tests.levers.test_in_workers import photos
        list(torch.utils.data.DataLoader(photos(), 2, num_workers=2))
    """)
    done = run_command("run", "--tune", "--json", "r.json", path, cwd=tmp_path)
    (record,) = storage.read(tmp_path / "r.json").records
    assert record.best.config == record.baseline and "decode-cache" not in codes(record)
    assert flat(done.stderr).startswith("Too little of the loop ran")


@pytest.mark.fork
@pytest.mark.parametrize("options", [(), ("--tune",)])
def test_a_line_for_each_loader_in_use_is_printed_while_it_runs(script, tmp_path, options):
    script("""
        import time, torch
        list(torch.utils.data.DataLoader(range(1)))
        for batch in torch.utils.data.DataLoader(range(20), 4, num_workers=1):
            time.sleep(0.03)
    """)
    done = run_command("run", *options, "--every", "0.02", "train.py", cwd=tmp_path)
    line = r"train.py:4: [\d,.]+ samples/s, \d+% waiting for data, 1 worker, 0% cache hits"
    assert len(re.findall(line, done.stderr)) >= 4 and done.stdout == ""
    assert done.stderr.count("loadtune: train.py:3") == 1


@pytest.mark.parametrize(
    ("given", "working"),
    [
        ("python train.py --lr 1", "python -m loadtune run --tune train.py --lr 1"),
        ("python3.12 -u -m my.train", "python3.12 -u -m loadtune run --tune -m my.train"),
        (
            "torchrun --nproc-per-node 2 'my train.py'",
            "torchrun --nproc-per-node 2 -m loadtune run --tune 'my train.py'",
        ),
        (
            "python -m torch.distributed.run train.py",
            "python -m torch.distributed.run -m loadtune run --tune train.py",
        ),
        ("accelerate launch train.py", "accelerate launch -m loadtune run --tune train.py"),
        ("deepspeed train.py", "deepspeed --module loadtune run --tune train.py"),
        ("srun -n 2 python train.py", "srun -n 2 python -m loadtune run --tune train.py"),
        ("uv run train.py", "uv run loadtune run --tune train.py"),
    ],
)
def test_a_launcher_gets_the_command_that_works(capsys, given, working):
    assert main(["run", "--tune", *shlex.split(given)]) == 2
    assert capsys.readouterr().err.splitlines()[-1].strip() == working
