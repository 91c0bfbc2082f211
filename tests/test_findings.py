"""The table of findings agrees with the source and the docs, and each code is tested."""

import ast
import errno
import re
import signal
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from loadtune import Config
from loadtune.records.errors import (
    LONG_SOCKET_PATH,
    NO_DESCRIPTORS,
    DescribedError,
    cause_of,
)
from loadtune.records.finding_table import KINDS, Tag
from loadtune.records.findings import (
    Finding,
    advice_and_code,
    brief_form,
    fell_back,
    finding,
    has_tag,
    own_fault,
    with_cause,
)
from loadtune.records.record import Costs, Trial
from loadtune.search import passive
from loadtune.search.explain.notes import crowded_finding
from loadtune.search.model.cost_model import CostModel
from simulation.simulated_call import call
from simulation.simulator import MIB, World
from tests.helpers import checked, found, twin
from tests.records.test_building import space_of
from tests.samples import Numbers, SharedFile

ROOT = Path(__file__).parents[1]
TABLE = ROOT / "loadtune" / "records" / "finding_table.py"


@cache
def trees(folder):
    paths = sorted((ROOT / folder).rglob("*.py"))
    return {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths if path != TABLE}


def name_called(node):
    return node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", "")


@cache
def calls(folder):
    """The file, the name called and the node of each call."""
    return [
        (path.relative_to(ROOT).as_posix(), name_called(node), node)
        for path, tree in trees(folder).items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
    ]


def texts(node):
    constants = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
    return {value for value in constants if isinstance(value, str)}


@cache
def source_texts():
    return set().union(*map(texts, trees("loadtune").values()))


def keyword(node, name):
    return next((each.value for each in node.keywords if each.arg == name), None)


def literals(node):
    """The strings that an argument can be, as far as the call itself shows."""
    if isinstance(node, ast.IfExp):
        return literals(node.body) | literals(node.orelse)
    return texts(node) if isinstance(node, ast.Constant) else set()


def expected_texts(node):
    """The strings in a test, but for those that it makes up, ignores or expects to be absent."""
    if isinstance(node, ast.Constant):
        # It may be a script that the test runs.
        return {node.value, *re.findall(r'"([a-z-]+)" in ', str(node.value))}
    is_made_up = isinstance(node, ast.Call) and name_called(node) in ("finding", "Finding")
    is_ignored = isinstance(node, ast.keyword) and node.arg == "ignore"
    is_absent = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.NotIn | ast.NotEq)
    is_row = isinstance(node, ast.Subscript) and ast.unparse(node.value) == "KINDS"
    if is_made_up or is_ignored or is_absent or is_row:
        return set()
    return set().union(*map(expected_texts, ast.iter_child_nodes(node)))


def test_every_code_is_expected_by_some_test():
    expected = set().union(*map(expected_texts, trees("tests").values()))
    assert sorted(KINDS.keys() - expected) == []


def test_the_docs_list_every_code_with_its_advice_under_its_severity():
    page = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8").replace("`", "")
    documented = {}
    for section in page.split("\n## ")[1:]:
        rows = re.findall(r"^\| ([a-z-]+) \| .* \| (.*) \|$", section, re.MULTILINE)
        documented |= {code: (section.splitlines()[0], advice) for code, advice in rows}

    def heading(kind):
        if Tag.LIMIT in kind.tags:
            return "What limits the job"
        return {"warning": "Hazards and limits", "info": "Notes"}[kind.severity]

    assert documented == {code: (heading(kind), kind.advice) for code, kind in KINDS.items()}


def test_every_code_and_cause_in_the_source_has_its_row():
    pairs = set()
    later_causes = set()
    for _, name, node in calls("loadtune"):
        if name == "finding" and node.args:
            causes = {None, *literals(keyword(node, "cause"))}
            pairs |= {(code, cause) for code in literals(node.args[0]) for cause in causes}
        elif name == "with_cause":
            later_causes |= literals(node.args[1])
    rows = {(code, cause) for code, kind in KINDS.items() for cause in (None, *kind.by_cause)}
    assert len(pairs) > 60 and pairs - rows == set()
    assert later_causes and later_causes <= {cause for _, cause in rows}


def test_every_row_cause_and_tag_is_used():
    causes = {cause for kind in KINDS.values() for cause in kind.by_cause}
    signals = {"SIGKILL", "SIGBUS", *signal.Signals.__members__}
    assert (KINDS.keys() | causes) - signals - source_texts() == set()
    nodes = (node for tree in trees("loadtune").values() for node in ast.walk(tree))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    given = {tag for kind in KINDS.values() for tag in kind.tags}
    assert {tag for tag in given if tag.name in attributes} == set(Tag)


def test_findings_and_records_are_each_made_in_one_place():
    def files_with(is_wanted):
        return {path for path, name, node in calls("loadtune") if is_wanted(name, node)}

    assert files_with(lambda _, node: keyword(node, "advice")) == {"loadtune/records/findings.py"}
    assert files_with(lambda name, _: name == "Record") == {"loadtune/search/explain/record.py"}


def test_the_cause_picks_the_advice_and_the_message_does_not():
    usual = KINDS["worker-failure"].advice
    assert finding("worker-failure", "SIGKILL: Too many open files.").advice == usual
    assert "memory runs out" in finding("worker-failure", "It died.", cause="SIGKILL").advice
    assert "sent that signal" in finding("worker-failure", "It died.", cause="SIGTERM").advice
    assert "No batch was lost" in fell_back(Config(num_workers=2), "it died", "SIGKILL").advice


def test_advice_is_filled_in_from_numbers_and_text():
    code = "def seed_worker(worker):\n    seeds = {worker: 0}"
    item = finding("private-generator", "It draws.", cause="reseedable", fill={"code": code})
    assert advice_and_code(item) == ("Pass worker_init_fn=seed_worker:", code)
    crowded = finding("step-crowded", "It is slow.", alone=1)
    fill = {"config": "2 workers", "step": "1 ms"}
    advised_config = with_cause(crowded, "threads-help", fill=fill, threads=3, gain=1.5)
    assert advised_config.advice.startswith(
        "Call torch.set_num_threads(3): in a trial with 2 workers"
    )
    assert advised_config.numbers == {"alone": 1, "threads": 3, "gain": 1.5}


@pytest.mark.parametrize(
    ("error", "cause", "advice"),
    [
        (OSError(errno.EMFILE, "in another language"), NO_DESCRIPTORS, "ulimit -n"),
        (RuntimeError("In a worker:\nreceived 0 items of ancdata"), NO_DESCRIPTORS, "ulimit -n"),
        (DescribedError("it failed", NO_DESCRIPTORS), NO_DESCRIPTORS, "ulimit -n"),
        (OSError("AF_UNIX path too long"), LONG_SOCKET_PATH, "Please report it"),
        (OSError(errno.ENOENT, "No such file"), None, "Please report it"),
    ],
)
def test_a_cause_is_told_from_the_exception(error, cause, advice):
    assert cause_of(error) == cause and advice in own_fault(error).advice


def test_a_code_from_a_later_version_has_no_tag_or_brief_form():
    item = Finding(code="from-the-future", message="Something.", advice="Anything.")
    assert not any(has_tag(item, tag) for tag in Tag) and brief_form(item) is None


# The codes that no test of a feature expects.


def test_a_cache_that_holds_half_of_the_samples_says_so():
    world = World(cores=4, cpu=0.1, read=0.0, step=0.005, epochs=10, uncached=0.05)
    half = world.batches * world.batch_bytes // 2
    result, _ = call(world, noise=0.01, allow="sample_cache", max_cache=half)
    assert found(result, "cache-partial").numbers["share"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.fork
def test_a_cache_with_no_room_is_advised_on_room(monkeypatch):
    monkeypatch.setattr("loadtune.system.limits.memory_free", lambda: 1000)
    loader = twin(Numbers(8), Config(sample_cache=MIB))
    with pytest.warns(UserWarning, match="no room"):
        list(loader)
    assert found(loader.result, "cache-stopped").advice == "Raise max_cache or the memory limit."


def test_threads_are_suggested_where_workers_are_slow_to_start():
    remote = World(cores=4, cpu=0.001, read=0.1, step=0.005, batches=20, epochs=5, boot=3.0)
    result, _ = call(remote, noise=0.01)
    assert found(result, "threads-would-help").numbers["gain"] > 1.1 and not result.config.threads


def test_runs_that_disagree_are_called_noisy():
    result, _ = call(World(cores=8, cpu=0.05, read=0.0, step=0.01), noise=0.5)
    assert found(result, "noisy").numbers["spread"] > 0.1


def test_workers_with_no_shard_are_ruled_out():
    space = space_of(Config(), iterable=True)
    space.learn(Trial(config=Config(num_workers=4), worker_batches=(5, 5)))
    objection = space.objection(Config(num_workers=3))
    assert objection.code == "few-shards" and objection.numbers == {"shards": 2}
    assert space.objection(Config(num_workers=2)) is None


def crowding_note(step_beside_workers):
    costs = Costs(batch_cpu=0.1, batch_wait=0.0, step=0.01, step_cpu=0.04)
    model = CostModel(costs, space_of(Config()))
    config = Config(num_workers=4)
    trial = Trial(config=config, batches=20, step_seconds=step_beside_workers, steady_seconds=0.06)
    model.learn(replace(trial, first_epoch_seconds=18, later_epoch_seconds=18, job_seconds=180))
    return crowded_finding(model, config)


def test_a_threaded_step_that_workers_crowd_out():
    assert crowding_note(0.05).code == "step-crowded" and crowding_note(0.012) is None


def test_workers_that_full_storage_would_slow_are_only_suggested():
    costs = Costs(batch_cpu=0, batch_wait=0, step=0.002, step_cpu=0)
    seen = passive.RunSummary(waited=0.1, receive=0.0003, costs=costs, startup=0.3, all_cores=16)
    space = space_of(Config(num_workers=8), cores=16, epoch_batches=32)
    advisor = passive.advisor_for(space, seen, passive.ReaderCosts(cpu=0.01, wait=0.8), True)
    advised_config = passive.advised_config(advisor)
    note = passive.more_workers_finding(advisor, advised_config)
    assert (
        note.code == "workers-might-help" and note.numbers["workers"] > advised_config.num_workers
    )


@pytest.mark.fork
def test_a_handle_that_opens_on_first_use_is_noted(tmp_path):
    record = checked(SharedFile(tmp_path / "data", lazy=True))
    assert record.safe and found(record, "lazy-handle").severity == "info"
