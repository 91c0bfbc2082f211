"""The manual says what the code does."""

import argparse
import contextlib
import dataclasses
import inspect
import re
from statistics import geometric_mean

import pytest
import torch

import loadtune
from benchmarks import chart
from benchmarks.real.catalog import KINDS as DATASETS
from loadtune.cli.parser import build_parser
from loadtune.records.config import FIELD_TRAITS
from loadtune.records.finding_table import KINDS
from loadtune.records.record import Record, Trial
from loadtune.records.run import LoaderTime, RankTime, Run, Slice
from tests.conftest import ROOT, python
from tests.helpers import loss_of, small_model, tensors
from tests.probe.helpers import trials_given

PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


def page(name):
    return PAGES[ROOT / "docs" / name]


@pytest.mark.parametrize(
    "path", [p for p in sorted(PAGES) if "```python" in PAGES[p]], ids=lambda p: p.name
)
def test_the_snippets_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, dataset = small_model(), tensors()
    names = {
        "dataset": dataset,
        "loader": torch.utils.data.DataLoader(dataset, 16),
        "model": model,
        "step": loss_of,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
    }
    # One real search is enough.
    with contextlib.nullcontext() if path.parent == ROOT else trials_given():
        for snippet in re.findall(r"```python\n(.*?)```", PAGES[path], re.DOTALL):
            exec(snippet, names)
    saved = names["result"].to_dict()
    assert saved["work"]["model"] == type(names["model"]).__name__ and saved["costs"]["step"] > 0
    assert sum(len(labels) for _, labels in names["loader"]) == len(names["dataset"])


def test_every_flag_and_saved_field_is_described():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    flags = {
        f for parser in commands.choices.values() for a in parser._actions for f in a.option_strings
    }
    described = "".join(map(page, ("command-line.md", "run.md", "check.md")))
    assert [flag for flag in flags - {"-h", "--help"} if flag not in described] == []
    kinds = Record, Trial, Run, LoaderTime, Slice, RankTime
    fields = [field.name for kind in kinds for field in dataclasses.fields(kind)]
    assert [name for name in fields if f"`{name}`" not in page("format.md")] == []


@pytest.mark.slow
def test_the_test_for_a_projects_ci_passes_sound_data_and_fails_the_rest(tmp_path):
    (tmp_path / "tests").mkdir()
    (test,) = re.findall(r"```py\n(.*?)```", page("check.md"), re.DOTALL)
    (tmp_path / "tests" / "test_data.py").write_text(test)
    (tmp_path / "tests" / "loaders.py").write_text(
        "import torch\n"
        "class Stream(torch.utils.data.IterableDataset):\n"
        "    def __iter__(self): return iter(range(9))\n"
        "train_loader, val_set = torch.utils.data.DataLoader(Stream(), num_workers=2), range(9)\n"
    )
    output = python("-m", "pytest", "-q", "-p", "no:cacheprovider", cwd=tmp_path).stdout
    assert "1 failed, 1 passed" in output and "[duplicate-samples]" in output


# New users did not understand these. A name in backticks, such as `lever.py`, is code.
JARGON = re.compile(
    r"\b(as bytes|given no device|screen(s|ed|ing)?|levers?|draws|unpaid|bets?|the account)\b"
    r"|_cache=\d{4,}",
    re.IGNORECASE,
)
NOT_CHECKED_FOR_JARGON = ("contributing.md",)


@pytest.mark.parametrize(
    "path",
    [p for p in (*sorted(PAGES), ROOT / "CHANGELOG.md") if p.name not in NOT_CHECKED_FOR_JARGON],
    ids=lambda p: p.name,
)
def test_the_manual_uses_words_that_a_pytorch_user_knows(path):
    prose = re.sub(r"`[\w./-]+`", "", " ".join(path.read_text("utf-8").split()))
    assert [match.group() for match in JARGON.finditer(prose)] == []


def test_help_and_advice_use_those_words_too():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    texts = [parser.format_help() for parser in commands.choices.values()]
    texts += [inspect.getdoc(getattr(loadtune, name)) for name in ("autotune", "DataLoader")]
    texts += [traits.word for traits in FIELD_TRAITS.values()]
    for kind in KINDS.values():
        texts += [kind.advice, *kind.by_cause.values()]
    prose = " ".join(texts).replace("not-screened", "")
    assert [match.group() for match in JARGON.finditer(prose)] == []


def test_the_readmes_figure_is_the_mean_of_the_table():
    speedups = chart.speedups(page("benchmarks.md"))
    mean = speedups.pop("**Geometric mean**")
    assert len(speedups) == len(DATASETS)
    assert mean == pytest.approx(geometric_mean(speedups.values()), abs=0.01)
    assert f"**{mean:.1f} times as fast**" in PAGES[ROOT / "README.md"]


def test_links_lead_to_headings():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)$", PAGES[path.resolve()], re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    links = [
        (path.parent / name if name else path, anchor)
        for path, text in PAGES.items()
        for name, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)\)", text)
    ]
    assert links and [link for link in links if link[1] not in anchors(link[0])] == []


def test_links_lead_somewhere():
    links = [
        (p, link) for p, text in PAGES.items() for link in re.findall(r"\]\(([^):#]+)[)#]", text)
    ]
    assert links and [link for path, link in links if not (path.parent / link).exists()] == []
