"""The views of a script's run."""

import json
from dataclasses import replace

import pytest

from loadtune import Config, LoadtuneError, Result
from loadtune.records import storage
from loadtune.records.findings import finding
from loadtune.records.record import Pick
from loadtune.records.run import RankTime, ResultFile, Slice
from loadtune.report.html import render_page
from loadtune.report.run import charts
from loadtune.report.run.text import render_saved
from loadtune.report.run.verdict import ranked
from tests.conftest import FIXTURE
from tests.helpers import flat
from tests.report.test_report import NASTY

# Remote training data at 0 workers; a small validation set at 8; and a list.
PATH = FIXTURE.with_name("run_2.json")
RECORDS, RUN = SAVED = storage.read(PATH)
ON_GPU = replace(
    RUN,
    timeline=(
        Slice(seconds=2, cpu=1),
        Slice(seconds=4, waiting=(3, 0.5), cpu=4, gpu_steps=RUN.step_seconds / 2, gpu_busy=0.1),
        Slice(seconds=1, waiting=(0.5,), cpu=1, gpu_steps=0.1),
        Slice(seconds=4, waiting=(3,), cpu=4, gpu_steps=RUN.step_seconds / 2, gpu_busy=0.1),
    ),
)


def text(records=RECORDS, run=RUN, **changes):
    return flat(render_saved(ResultFile(records, replace(run, **changes))))


def test_it_opens_with_the_time_and_ranks_the_loaders():
    marks = [
        *("train.py ran for", "is predicted to save", "start-up", "the steps", "the rest"),
        *("1. DataLoader at train.py:8 from train.py:10", "in 3 epochs and 1 partial pass"),
        *("num_workers=0 to num_workers=5.", "2. DataLoader", "num_workers=8 to num_workers=0."),
        "Nothing to gain at train.py:12",
    ]
    for report in (text(), text(RECORDS[::-1], loaders=RUN.loaders[::-1])):
        assert sorted(marks, key=report.index) == marks and "Settings to paste" not in report
    assert render_saved(SAVED, details=True).count("Settings to paste") == 3


def test_a_bug_comes_before_any_gain():
    bug = replace(finding("shared-file", "It shares a file."), severity="error")
    report = text([*RECORDS[:2], replace(RECORDS[2], findings=(bug,))])
    assert "1 loader has a bug" in report and "1. DataLoader at train.py:12: not safe" in report


def test_no_more_is_promised_than_was_waited():
    first, *rest = RUN.loaders
    waited = first.waiting_seconds / 4
    run = replace(RUN, loaders=(replace(first, waiting_seconds=waited), *rest))
    assert ranked(RECORDS, run)[0].gain == waited


def test_the_advice_leaves_a_loader_that_torch_accepts():
    own = Config(num_workers=8, prefetch_factor=4, persistent_workers=True)
    record = replace(RECORDS[1], baseline=own, stock=Pick(config=Config()))
    changes = ranked([record], replace(RUN, loaders=RUN.loaders[1:2]))[0].changes
    new = {name: value for name, _, value in changes}
    assert new == {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False}


@pytest.mark.parametrize(
    ("waits", "words", "named"),
    [
        ((1, 1.2, 7, 0.9), "Rank 2, on node, holds the others back: it waited 7 s", 1),
        ((8, 1, 1, 7), "Rank 0, on node, holds", 2),
        ((5, 5.2, 5.1, 5), "None of 4 ranks waits for data much longer", 0),
        ((1, 6, 1), "1 rank gave no figures", 1),
        ((1,), "The other 3 ranks: not measured", 0),
    ],
)
def test_ranks(waits, words, named):
    peers = tuple(
        RankTime(rank=at, host="node", waiting_seconds=s, step_seconds=10 - s, is_over=True)
        for at, s in enumerate(waits)
    )
    report = text(ranks=4, peers=peers)
    assert words in report and report.count("holds the others back") == named


def test_gpu_idle_time_is_drawn_only_where_it_was_measured():
    chart = charts.timeline(ON_GPU, ranked(RECORDS, ON_GPU))
    assert [line.style for line in chart.lines] == ["one", "three", "three"]
    assert len(chart.bars) == 4 and "waiting for the host's launches" in text(run=ON_GPU)
    assert "GPU" not in text()


def test_the_users_text_stays_text():
    name = f"{NASTY}\x1b\udcff"
    records = [replace(r, work=replace(r.work, origin=name, dataset=name)) for r in RECORDS]
    run = replace(RUN, script=name)
    report, page = render_saved(ResultFile(records, run)), render_page(records, run)
    assert NASTY in report and "\x1b" not in report and max(map(len, report.splitlines())) <= 80
    assert b"<script" not in page.encode() and b"\\udcff" in Result(records[0]).to_html().encode()


def test_a_name_that_is_not_utf_8_is_saved_and_read_again(tmp_path):
    saved = ResultFile(RECORDS, replace(RUN, script="caf\udce9.py"))
    storage.write_text(tmp_path / "r.json", storage.to_json(saved))
    assert storage.read(tmp_path / "r.json") == saved


def test_a_file_with_only_loaders_opens_and_one_that_lost_some_is_refused(tmp_path):
    document, path = json.loads(PATH.read_text()), tmp_path / "r.json"
    path.write_text(json.dumps(document | {"loaders": document["loaders"][1:]}))
    with pytest.raises(LoadtuneError, match="the same loaders"):
        storage.read(path)
    del document["run"]
    path.write_text(json.dumps(document))
    assert render_saved(storage.read(path)).count("Settings to paste") == 3


@pytest.mark.browser
def test_no_line_breaks_inside_an_option(page):
    page.set_content(render_page(RECORDS, replace(RUN, script="a.py --cache-dir")))
    assert page.inner_text("h1 >> nth=0").startswith("a.py --cache-dir ran for")
    option = page.get_by_text("--cache-dir", exact=True).first
    for width in range(200, 260, 10):
        page.set_viewport_size({"width": width, "height": 800})
        assert option.evaluate("element => element.getClientRects().length") == 1


@pytest.mark.browser
def test_the_page_in_a_browser(page):
    page.set_content(render_page(RECORDS, ON_GPU))
    assert "GPU idle" in page.inner_text("figure:has(svg) >> nth=0")
    for width in (360, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("svg:visible").count() == 1
        assert page.locator("rect:visible").count() == 4
    page.click("summary >> nth=0")
    assert "Settings to paste" in page.inner_text("details >> nth=0")
