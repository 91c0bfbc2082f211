"""`loadtune cache`, and the flags for a disk cache."""

import pytest

from loadtune.cli.main import main
from tests.cache.test_disk_store import files_in, fill, job
from tests.cache.worker import needs_disk
from tests.cli.child import run_command

pytestmark = needs_disk

SCRIPT = """
import time, torch
from tests.levers.test_in_workers import photos

# The first two passes are long enough to time the script's own settings on.
loader = torch.utils.data.DataLoader(photos(), 2, num_workers=2)
for seconds in (0.1, 0.1, 0):
    for batch in loader:
        time.sleep(seconds)
"""


def test_it_shows_what_a_folder_holds_and_clears_only_that(tmp_path, capsys, monkeypatch):
    cache = job(tmp_path)
    fill(cache.decoded, range(100))
    fill(cache.copies, [0])
    (tmp_path / "model.pt").write_bytes(b"mine")
    assert main(["cache", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert f"{tmp_path} holds 1.1 MB" in shown and "1.0 MB in 100 results, last used" in shown
    assert "Copies of slow files: 20 KB in 1 block" in shown
    monkeypatch.setenv("LOADTUNE_CACHE_DIR", str(tmp_path))
    assert main(["cache", "--clear"]) == main(["cache"]) == 0
    shown = capsys.readouterr().out
    assert "Freed 1.1 MB" in shown and "holds no cached data" in shown
    assert not files_in(tmp_path) and (tmp_path / "model.pt").read_bytes() == b"mine"


def test_looking_at_a_folder_makes_nothing_in_it(tmp_path, capsys):
    assert main(["cache", str(tmp_path), "--clear"]) == 0
    assert "holds no cached data" in capsys.readouterr().out and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["cache"], "Name the folder"),
        (["cache", "missing"], "There is no folder"),
        (["run", "--tune", "--cache-dir", "cache", "--max-disk", "lots", "train.py"], '"4GB"'),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    assert main(arguments) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "cache").exists()


@pytest.mark.fork
def test_a_watched_script_makes_no_folder(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = run_command("run", "--cache-dir", "cache", "train.py", cwd=tmp_path)
    assert done.returncode == 0 and not (tmp_path / "cache").exists()


@pytest.mark.fork
def test_a_tuned_script_gets_hits_in_its_second_run(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = "run", "--tune", "--cache-dir", "cache", "--max-disk", "1GB", "train.py"
    runs = [run_command(*command, cwd=tmp_path) for _ in range(2)]
    reports = [" ".join((run.stdout + run.stderr).split()) for run in runs]
    assert "served 0 of 8 decoder calls" in reports[0] and "served 8 of 8" in reports[1]
