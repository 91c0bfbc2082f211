"""The saved format and the cache."""

import json
import multiprocessing
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loadtune import Config, LoadtuneError, Result
from loadtune.records import storage
from loadtune.records.findings import Finding
from loadtune.records.record import Pick, Trial
from simulation.simulated_call import call
from simulation.simulator import World
from tests.conftest import FIXTURE
from tests.helpers import codes, found, tensors, tune
from tests.probe.helpers import tune_trying

RECORD = storage.read_record(FIXTURE)
TEXT = FIXTURE.read_text()
SMALL_JOB = World(cores=2, cpu=0.01, read=0.0, step=0.01, batches=20)

amounts = st.none() | st.floats(1e-9, 1e9)
switches = {
    name: st.booleans() for name in ("pin_memory", "persistent_workers", "compile", "gather")
}
configs = st.builds(
    Config,
    num_workers=st.integers(0, 300),
    prefetch_factor=st.none() | st.integers(1, 16),
    **switches,
) | st.builds(Config, threads=st.integers(1, 99), **switches)
trials = st.builds(
    Trial,
    config=configs,
    error=st.none() | st.text(),
    job_seconds=amounts,
    wait_seconds=amounts,
    step_seconds=amounts,
    gpu_idle=amounts,
    gpu_busy=amounts,
    gpu_data_wait=amounts,
    gpu_launch_wait=amounts,
    phase=st.sampled_from(["sample", "search", "confirm"]),
    cpu_load=amounts,
    windows=st.lists(st.floats(0, 9), max_size=3).map(tuple),
)
findings = st.builds(Finding, code=st.text(), message=st.text(), advice=st.text())
picks = st.builds(Pick, config=configs, speedup=amounts, predicted=st.booleans())


@given(best=picks, trials=st.lists(trials, max_size=3), findings=st.lists(findings, max_size=2))
def test_any_record_survives_saving_and_can_be_drawn(tmp_path, best, trials, findings):
    result = Result(replace(RECORD, best=best, trials=tuple(trials), findings=tuple(findings)))
    result.save(tmp_path / "result.json")
    loaded = Result.load(tmp_path / "result.json")
    assert loaded == result and loaded.to_html() == result.to_html()
    assert max(map(len, str(loaded).splitlines())) <= 80


@given(configs)
def test_the_stock_loader_accepts_any_loader_kwargs(config):
    kwargs = Result(replace(RECORD, stock=Pick(config=config))).loader_kwargs
    assert torch.utils.data.DataLoader([1], **kwargs).num_workers == config.num_workers


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": 1.5},
        {"prefetch_factor": 0},
        {"num_workers": 1, "threads": 1},
        {"gather": "no"},
    ],
)
def test_config_refuses_bad_values(arguments):
    with pytest.raises(LoadtuneError):
        Config(**arguments)


@pytest.mark.parametrize("version", range(1, storage.FORMAT_VERSION + 1))
def test_every_format_opens_whole(version):
    def contains(whole, part):
        if isinstance(part, dict):
            return all(contains(whole[key], value) for key, value in part.items())
        if isinstance(part, list):
            return len(whole) == len(part) and all(map(contains, whole, part))
        return whole == part

    path = FIXTURE.with_name(f"format_{version}.json")
    saved, result = json.loads(path.read_text()), Result.load(path)
    assert saved.pop("format_version") == version and contains(result.to_dict(), saved)
    assert "Settings to paste" in str(result) and "<svg" in result.to_html()


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps(json.loads(TEXT), sort_keys=True).encode(),
    ],
    ids=["BOM", "UTF-16", "UTF-16 with no BOM", "CRLF", "key order"],
)
def test_a_resaved_file_loads_the_same(tmp_path, data):
    (tmp_path / "a.json").write_bytes(data)
    assert Result.load(tmp_path / "a.json") == Result(RECORD)


def edited(**changes):
    return json.dumps(json.loads(TEXT) | changes)


BROKEN = {
    "cut short": TEXT[:500],
    "not JSON": "",
    "not a loadtune result": "[1]",
    "newer than": edited(format_version=storage.FORMAT_VERSION + 1),
    "format_version must be": edited(format_version="1"),
    r"Expected `array`.*\$.trials": edited(trials=3),
    "num_workers must be": edited(baseline={"num_workers": -1}),
    r">= 0.*\$.seconds": edited(seconds=-1),
    "NaN is not a number": edited(seconds=float("nan")),
    "nested deeper": "[" * 100_000,
    "limit of 20": "[" * 30 + "]" * 30,
    "limit of 16 MiB": " " * (2**24 + 1),
}


@pytest.mark.parametrize("words", BROKEN)
def test_a_broken_file_gets_a_message_that_names_the_cause(tmp_path, words):
    (tmp_path / "a.json").write_text(BROKEN[words])
    with pytest.raises(LoadtuneError, match=words):
        Result.load(tmp_path / "a.json")


def save_repeatedly(path):
    for _ in range(50):
        Result(RECORD).save(path)
        assert Result.load(path) == Result(RECORD)


@pytest.mark.fork
def test_writes_are_atomic_across_processes(tmp_path):
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.map(save_repeatedly, [tmp_path / "a.json"] * 3)
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


@pytest.fixture(scope="module")
def cached_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("cache") / "a.json"
    result = tune_trying(tensors(4), model=torch.nn.Linear(8, 2), cache=path)
    assert "cache-reused" not in codes(result)
    return path.read_text()


@pytest.fixture
def reuses(cached_text, tmp_path, monkeypatch):
    """Whether a call would reuse the file. Measuring again is cut short."""
    monkeypatch.setattr("loadtune.probe.phases.measure_costs", lambda *_: None)
    (tmp_path / "a.json").write_text(cached_text)

    def is_reused(data=None, **arguments):
        arguments.setdefault("model", torch.nn.Linear(8, 2))
        return "cache-reused" in codes(
            tune(data or tensors(4), cache=tmp_path / "a.json", **arguments)
        )

    return is_reused


def test_the_same_work_is_reused(reuses):
    assert reuses() and reuses()


def test_a_pick_made_by_the_old_method_is_measured_again(reuses, cached_text, tmp_path):
    old = json.loads(cached_text) | {"format_version": 1}
    old["key"] = {name: old["key"][name] for name in RECORD.key}
    (tmp_path / "a.json").write_text(json.dumps(old))
    assert len(old["key"]) > 10 and not reuses()


@pytest.mark.parametrize(
    "change",
    [
        {"data": tensors(3)},
        {"data": torch.utils.data.Subset(tensors(4), range(4))},
        {"data": torch.utils.data.TensorDataset(torch.ones(4, 9), torch.arange(4))},
        {"batch_size": 2},
        {"model": torch.nn.Linear(8, 3)},
        {"num_workers": 1},
        {"allow": ("threads",)},
        {"try_compile": False},
        {"epochs": 2},
        {"device": "meta"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_work_is_measured_again(reuses, change):
    assert not reuses(**change)


def test_another_machine_is_measured_again(reuses, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "9.9")
        assert not reuses()
    assert reuses()
    monkeypatch.setattr("loadtune.system.limits.cpu_quota", lambda: 0.5)
    assert not reuses()


def test_a_result_for_another_machine_is_replaced(tmp_path):
    def is_reused(cores):
        result, _ = call(replace(SMALL_JOB, cores=cores), cache=tmp_path / "a.json")
        return "cache-reused" in codes(result)

    assert [is_reused(cores) for cores in (2, 4, 4, 2)] == [False, False, True, False]


@pytest.mark.parametrize(
    ("text", "mode"),
    [("my notes", 0o644), (TEXT[:99], 0o644), (BROKEN["newer than"], 0o644), (TEXT, 0o444)],
    ids=["another file", "damaged", "newer", "read-only"],
)
def test_a_file_that_cannot_be_used_is_left_alone(tmp_path, text, mode):
    path = tmp_path / "a.json"
    path.write_text(text)
    path.chmod(mode)
    result, _ = call(SMALL_JOB, cache=path)
    assert str(path) in found(result, "cache-unusable").message and result.speedup >= 1
    assert path.read_text() == text


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_keeps_a_files_permissions(tmp_path, mode):
    (path := tmp_path / "r.json").touch()
    path.chmod(mode)
    Result.load(FIXTURE).save(path)
    assert path.stat().st_mode & 0o777 == mode and Result.load(path) == Result.load(FIXTURE)
