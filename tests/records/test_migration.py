"""Figures whose meaning changed between formats."""

import json

import loadtune
from loadtune.result import record_of
from simulation.fake_gpu import GIB
from tests.conftest import FIXTURE
from tests.helpers import (
    flat,
)


def test_an_old_results_idle_figure_is_the_wait_for_data(tmp_path):
    document = json.loads(FIXTURE.read_text())
    for trial in document["trials"]:
        trial.update(gpu_idle=0.05, gpu_utilisation=0.4, gpu_memory_bytes=70 * GIB)
    document["work"]["device"] = "cuda:0"
    (tmp_path / "old.json").write_text(json.dumps(document))
    result = loadtune.Result.load(tmp_path / "old.json")
    for trial in record_of(result).trials:
        assert (trial.gpu_data_wait, trial.gpu_idle, trial.gpu_utilisation) == (0.05, None, 0.4)
    assert "5% waiting for data. Busy time, and so idle time: not measured" in flat(result)
    assert "75 GB" in flat(result) and max(map(len, str(result).splitlines())) <= 80
    result.save(tmp_path / "new.json")
    assert loadtune.Result.load(tmp_path / "new.json") == result
