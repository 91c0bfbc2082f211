"""What keeps the source easy to follow and to extend. import-linter checks the imports."""

import ast
import functools
import re
from collections import Counter
from dataclasses import fields

import pytest

from loadtune import Config
from loadtune.levers import LEVERS
from loadtune.records.config import FIELD_TRAITS
from tests.conftest import ROOT

PACKAGE = ROOT / "loadtune"
SOURCES = {path: path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
OUR_LEVERS = [name for name, traits in FIELD_TRAITS.items() if not traits.is_stock]
# The packages that know a lever, beside `levers` and `records`, by its field or by these names.
ALIASES = {"sample_cache": r"|UNCHANGING|changes_sample_cost"}
KNOWN_IN = {
    "across_epochs": {"pipeline"},
    "decode_cache": {"search"},
    "device_prefetch": {"live", "pipeline"},
    "finish_on_device": {"search"},
    "sample_cache": {"api.py", "cli", "live", "probe", "report", "search"},
    "threads": {"api.py", "live", "pipeline", "probe", "report", "screen"},
}
MOST_ATTRIBUTES = 12
# Files and checkpoints hold these field by field. The cost model's formulas read the last one so.
FLAT_RECORDS = {
    *("Config", "Machine", "Work", "Trial", "Savings", "Record", "Run"),
    *("SavedOrder", "LoaderState", "BatchCosts"),
}


@functools.cache
def nodes():
    """Every node of the source, with its file and line."""
    trees = {path.relative_to(PACKAGE): ast.parse(text) for path, text in SOURCES.items()}
    return [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]


def classes():
    return [node for _, node in nodes() if isinstance(node, ast.ClassDef)]


def lines_where(is_banned):
    return [f"{path}:{node.lineno}" for path, node in nodes() if is_banned(node)]


def attributes(node):
    declared = {each.target.id for each in node.body if isinstance(each, ast.AnnAssign)}
    used = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
    stored = (each for each in used if isinstance(each.ctx, ast.Store))
    return declared | {each.attr for each in stored if ast.unparse(each.value) == "self"}


def assigns_several(node):
    if not isinstance(node, ast.Assign):
        return False
    is_parallel = isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
    return len(node.targets) > 1 or is_parallel


def computes_with_a_boolean(node):
    if not isinstance(node, ast.BinOp | ast.AugAssign):
        return False
    operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.value]
    return isinstance(node.op, ast.Add | ast.Sub | ast.Mult) and any(map(is_boolean, operands))


def is_boolean(node):
    if isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), ast.Not):
        return True
    named = node.func if isinstance(node, ast.Call) else node
    name = getattr(named, "id", getattr(named, "attr", ""))
    return bool(re.fullmatch(r"bool|any|all|isinstance|_?(is|has|was|can|may)_\w+", name))


def test_every_class_says_what_it_is():
    assert classes() and [node.name for node in classes() if not ast.get_docstring(node)] == []


def test_no_two_classes_share_a_name():
    counts = Counter(node.name for node in classes())
    assert [name for name, count in counts.items() if count > 1] == []


def test_only_flat_records_have_many_attributes():
    large = {node.name for node in classes() if len(attributes(node)) > MOST_ATTRIBUTES}
    assert large == FLAT_RECORDS


@pytest.mark.parametrize(
    ("is_banned", "example"),
    [
        (assigns_several, "a, b = f(x), True"),
        (assigns_several, "a = b = 0"),
        (computes_with_a_boolean, "names = ['device'] * (device is not None)"),
        (computes_with_a_boolean, "misses += entry is None"),
    ],
)
def test_a_statement_does_one_plain_thing(is_banned, example):
    assert any(map(is_banned, ast.walk(ast.parse(example))))
    assert lines_where(is_banned) == []


def test_no_folder_is_a_long_flat_list():
    counts = Counter(path.parent for path in SOURCES)
    # This one is the list of levers: a file for each, and a few for what they share.
    assert counts.pop(PACKAGE / "levers") <= len(LEVERS) + 5
    assert {name: count for name, count in counts.items() if count > 20} == {}


def test_the_files_that_the_manual_names_exist():
    manual = (ROOT / "docs" / "contributing.md").read_text("utf-8")
    named = re.findall(r"`([\w/]+(?:\.py|/))`", manual)
    tops = (PACKAGE, ROOT / "tests", ROOT / "simulation", ROOT / "benchmarks")
    paths = [path for top in tops for path in (top, *top.rglob("*"))]
    known = [path.as_posix() + "/" if path.is_dir() else path.as_posix() for path in paths]
    assert len(named) > 50
    assert [name for name in named if not any(each.endswith(f"/{name}") for each in known)] == []


def test_each_field_of_config_has_its_words_and_its_lever():
    names = sorted(field.name for field in fields(Config))
    assert names == sorted(FIELD_TRAITS) == sorted(lever.field for lever in LEVERS)


@pytest.mark.parametrize("name", OUR_LEVERS)
def test_a_lever_of_ours_is_known_only_where_that_is_listed(name):
    pattern = rf"\.{name}\b(?! import)|\"{name}\"{ALIASES.get(name, '')}"
    naming = (path for path, text in SOURCES.items() if re.search(pattern, text))
    packages = {path.relative_to(PACKAGE).parts[0] for path in naming}
    assert packages - {"levers", "records"} == KNOWN_IN.get(name, set())


def test_each_package_has_a_folder_of_tests():
    packages = {path.parent.name for path in (ROOT / "loadtune").glob("*/__init__.py")}
    assert packages <= {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")}


def test_no_module_needs_posix_to_be_imported():
    paths = [*SOURCES, *(ROOT / "benchmarks").glob("*.py")]
    needing = {
        path.name
        for path in paths
        if re.search(r"^import (fcntl|resource|termios|pwd)$", path.read_text("utf-8"), re.M)
    }
    assert needing == {"arbiter.py"}, "a process of its own, which only Linux starts"
