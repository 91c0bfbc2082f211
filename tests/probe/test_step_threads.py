"""A step on the CPU beside workers, on a machine where only the count of threads matters."""

from types import SimpleNamespace

import pytest
import torch

from loadtune import Config
from loadtune.probe.step import threads
from loadtune.records.findings import finding
from loadtune.records.record import Trial
from loadtune.system.ranks import Ranks

WORKERS = Config(num_workers=3)


@pytest.mark.parametrize(
    ("seconds", "advice"),
    [(5.0, "Call torch.set_num_threads(1)"), (10.0, "torch.set_num_threads(1) does not help")],
)
def test_a_thread_count_is_advised_only_if_its_trial_won(monkeypatch, seconds, advice):
    counts = [4]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(threads, "crowded_finding", lambda *_: finding("step-crowded", "Slow."))

    def measure(configs, model):
        assert counts[-1] == 1
        return [Trial(config=configs[0], job_seconds=seconds, step_seconds=0.01)]

    machine = SimpleNamespace(cores=4)
    model = SimpleNamespace(machine=machine, predict=lambda _: 10.0, trial_seconds=lambda _: 1.0)
    advisor, picks = SimpleNamespace(ranking=list), [SimpleNamespace(config=WORKERS)]
    probe = SimpleNamespace(
        tuning=SimpleNamespace(model=model, advisor=advisor, picks=lambda: picks),
        ranks=Ranks(),
        budget=SimpleNamespace(elapsed=float, usable=30),
        progress=SimpleNamespace(show=len),
        runner=SimpleNamespace(measure=measure),
        findings=[],
    )
    threads.try_fewer_threads(probe)
    assert probe.findings[0].advice.startswith(advice) and counts == [4, 1, 4]
