"""The notebook's first cell, with a stand-in for pip and for the person who answers it."""

import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT

NOTEBOOK = json.loads((ROOT / "notebooks" / "quickstart.ipynb").read_text("utf-8"))
CELL = next("".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code")
WHEEL = "torch_loadtune-1.0-py3-none-any.whl"


@pytest.fixture
def run_cell(monkeypatch, tmp_path):
    """Runs the cell in an empty folder, and returns what it asked pip to install.

    Each answer is typed in turn; a function is called for it. After the last, nobody answers.
    """
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")

    def run(*answers, has=("scikit-image",)):
        installed = set(has)
        requirements = []
        remaining = list(answers)

        def pip(command, **_):
            assert command[:4] == [sys.executable, "-m", "pip", "install"]
            requirement = command[-1]
            requirements.append(requirement)
            if "missing" in requirement:
                return subprocess.CompletedProcess(command, 1, "", "repository not found")
            installed.add(requirement if requirement == "scikit-image" else "torch-loadtune")
            return subprocess.CompletedProcess(command, 0, "", "")

        def ask(_question):
            if not remaining:
                raise NotImplementedError
            answer = remaining.pop(0)
            return answer() if callable(answer) else answer

        with monkeypatch.context() as patch:
            patch.setattr("subprocess.run", pip)
            patch.setattr("site.main", lambda: None)
            patch.setattr("importlib.metadata.distributions", lambda name: {name} & installed)
            exec(CELL, {"input": ask})
        assert remaining == []
        return requirements

    return run


@pytest.mark.parametrize(
    ("answer", "requirement"),
    [
        (" https://example.invalid/a.git ", "git+https://example.invalid/a.git"),
        ('"git+https://example.invalid/a@v1"', "git+https://example.invalid/a@v1"),
        ("git@example.invalid:me/a.git", "git+ssh://git@example.invalid/me/a.git"),
        (f"https://example.invalid/{WHEEL}", f"https://example.invalid/{WHEEL}"),
    ],
)
def test_it_asks_for_a_url(run_cell, answer, requirement):
    assert run_cell(answer) == [requirement]


def test_it_finds_a_wheel_that_is_uploaded_while_it_asks(run_cell, tmp_path):
    wheel = tmp_path / "notebooks" / WHEEL

    def upload():
        wheel.touch()
        return ""

    assert run_cell(upload) == [str(wheel)]


def test_in_a_checkout_it_installs_that_and_the_photographs(run_cell, tmp_path):
    (tmp_path / "loadtune").mkdir()
    (tmp_path / "loadtune" / "api.py").touch()
    assert run_cell(has=()) == [str(tmp_path), "scikit-image"]


def test_it_installs_nothing_twice(run_cell):
    assert run_cell(has=("torch-loadtune", "scikit-image")) == []


def test_it_shows_pips_error_and_asks_again(run_cell, capsys):
    assert run_cell("file:///missing", "file:///a") == ["git+file:///missing", "git+file:///a"]
    assert "repository not found" in capsys.readouterr().out


def test_a_name_is_never_looked_up_on_pypi(run_cell):
    assert run_cell("loadtune", "torch-loadtune", "loadtune==1.0", WHEEL) == []


def test_unattended_it_says_what_it_needs(run_cell, capsys):
    assert run_cell() == []
    assert "Set GIT_URL" in capsys.readouterr().out
