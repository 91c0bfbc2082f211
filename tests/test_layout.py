"""What keeps the source easy to follow and to extend. import-linter checks the imports."""

import ast
import re
from dataclasses import fields

import pytest

from loadtune import Config
from loadtune.levers import LEVERS
from loadtune.records.config import FIELD_TRAITS
from tests.conftest import ROOT

SOURCES = {path: path.read_text("utf-8") for path in (ROOT / "loadtune").rglob("*.py")}
# These two are also words of `allow`.
OUR_LEVERS = [
    n for n in FIELD_TRAITS if not FIELD_TRAITS[n].is_stock and n not in ("threads", "sample_cache")
]


def test_every_class_says_what_it_is():
    nodes = (node for text in SOURCES.values() for node in ast.walk(ast.parse(text)))
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    assert classes and [node.name for node in classes if not ast.get_docstring(node)] == []


def test_each_field_of_config_has_its_words_and_its_lever():
    names = sorted(field.name for field in fields(Config))
    assert names == sorted(FIELD_TRAITS) == sorted(lever.field for lever in LEVERS)


@pytest.mark.parametrize("name", OUR_LEVERS)
def test_a_lever_of_ours_is_named_in_its_file_the_list_and_config(name):
    naming = {path.name for path, text in SOURCES.items() if re.search(rf"\b{name}\b", text)}
    assert naming == {f"{name}.py", "__init__.py", "config.py"}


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
    assert needing == {"supervisor.py"}, "a process of its own, which only Linux starts"
