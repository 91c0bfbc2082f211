"""Each dataset of the benchmark on real code builds and gives batches. Nothing is timed."""

import pickle
from pathlib import Path

import pytest
import torch

from benchmarks.real import catalog
from benchmarks.real.job import Outcome
from benchmarks.real.speed import Table, print_reported

pytestmark = pytest.mark.examples

SAMPLES = 4


@pytest.mark.parametrize("name", catalog.KINDS)
def test_a_dataset_gives_batches_from_files_that_all_differ(name: str, tmp_path: Path) -> None:
    if missing := catalog.missing_libraries(name):
        pytest.skip(f"needs {', '.join(missing)}")
    # Spawned workers get both through pickle.
    dataset, arguments = pickle.loads(pickle.dumps(catalog.build(name, tmp_path, SAMPLES)))
    loader = torch.utils.data.DataLoader(dataset, **arguments | {"batch_size": 2})
    assert sum(1 for _ in loader) == SAMPLES // 2
    contents = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert len(set(contents)) == len(contents)


def test_data_is_written_once(tmp_path: Path) -> None:
    folder = catalog.write_data("npz", tmp_path, SAMPLES)
    (folder / "marker").touch()
    assert (catalog.write_data("npz", tmp_path, SAMPLES) / "marker").exists()


def test_the_table_gives_ratios_and_shows_a_failure(capsys: pytest.CaptureFixture[str]) -> None:
    table = Table("Title", ("stock", "default"))
    for name, seconds in (("a", 10.0), ("b", 2.5), ("c", float("nan"))):
        runs = {"stock": [Outcome(20.0, 2)], "default": [Outcome(seconds, 2, "2 workers")]}
        table.print_dataset(name, 100, runs)
    table.print_summary()
    printed = capsys.readouterr().out
    assert "| a | 100 | 20.00 (2) | 2.00 | 2 workers |" in printed
    assert "| c | 100 | 20.00 (2) | failed |" in printed
    assert "| **Geometric mean** |  |  | 4.00 |" in printed
    assert "| **Least** |  |  | 2.00 |" in printed


def test_a_reported_speed_up_counts_as_close_within_15_percent(capsys):
    reported = {"low": 1.6, "close": 2.2, "high": 2.4, "failed": float("nan")}
    runs = {
        name: {"stock": [Outcome(20.0, 2)], "autotune": [Outcome(10.0, 2, reported=speedup)]}
        for name, speedup in reported.items()
    }
    print_reported(runs)
    printed = capsys.readouterr().out
    assert "| close | 2.20 | 2.00 | 1.10 |" in printed and "Within 15%: 1 of 4." in printed
