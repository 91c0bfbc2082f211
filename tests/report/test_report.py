"""The views of a record: text, HTML in a real browser, and comparison."""

from dataclasses import replace

import pytest

import loadtune
from loadtune import Config, Result
from loadtune.records import storage
from loadtune.records.findings import finding
from loadtune.records.record import Choice, Compilation, Pick, SamplePart
from loadtune.report import wording
from loadtune.report.comparison import render_comparison
from tests.conftest import FIXTURE
from tests.helpers import flat, screen
from tests.samples import Numbers

RECORD = storage.read_record(FIXTURE)
NASTY = "<script>alert(1)</script>[red]"
FULL = replace(
    RECORD,
    work=replace(RECORD.work, dataset=NASTY, model=NASTY, origin=NASTY + "x" * 200),
    findings=(*RECORD.findings, finding("workers-fail", NASTY + "\x1b[2J")),
    stages=(*RECORD.stages, SamplePart(name=NASTY, seconds=0.001)),
    compilation=Compilation(seconds=30, eager_step=0.05, compiled_step=0.03, agrees=True),
    choices=tuple(
        Choice(seconds=at, batch=at, config=Config(num_workers=at), reason=NASTY)
        for at in (0, 2, 8)
    ),
)


def test_text_opens_with_verdict_reason_and_settings():
    text = str(Result(RECORD))
    assert text.startswith("Use 8 workers: training is 1.36 +/- 0.01 times as fast")
    assert text.index("Why:") < text.index("num_workers=8") < text.index("Spread")


@pytest.mark.parametrize(
    ("text", "copies"),
    [("x" * 2**23, 1), (" " * 2**23 + "x", 1), ("\n" * 2**22, 1), ("x" * 9000, 1000)],
    ids=["one word", "spaces", "lines", "many findings"],
)
def test_text_of_any_length_is_cut_short(text, copies):
    findings = tuple(finding("workers-fail", f"{number}{text}") for number in range(copies))
    shown = str(Result(replace(RECORD, findings=findings)))
    assert len(shown) < 2**20 and ("more characters" in flat(shown) or "too long" in shown)


def test_the_users_text_stays_text():
    text, page = str(Result(FULL)), Result(FULL).to_html()
    assert NASTY in text and "\x1b" not in text and max(map(len, text.splitlines())) <= 80
    assert "<script" not in page and "&lt;script&gt;" in page


@pytest.mark.parametrize("config", [Config(threads=4, pin_memory=True), Config(gather=True)])
def test_the_code_to_paste_runs(config):
    record = replace(RECORD, best=Pick(config=config, speedup=2))
    names = {"loadtune": loadtune, "DataLoader": loadtune.DataLoader}
    for _, code in wording.snippets(record):
        exec(code.replace("...", "[1]"), names)
    assert names["config"] == config


def test_what_was_not_measured_is_not_zero():
    bare = replace(RECORD, trials=(), costs=None, best=Pick(config=Config()))
    assert "no comparison was finished" in flat(Result(bare)) and Result(bare).speedup is None
    assert "<h1>" in Result(bare).to_html()


@pytest.mark.fork
def test_a_samples_time_is_split_by_transform():
    from torchvision import transforms

    from tests.helpers import burn

    def costly(sample):
        burn(0.02)
        return sample

    class Transformed(Numbers):
        def read(self, index):
            return self.transform(index)

    dataset = Transformed(wait=0.01)
    dataset.transform = transforms.Compose([float, transforms.Compose([costly])])
    stages = {stage.name: stage.seconds for stage in screen(dataset).costs.stages}
    assert list(stages)[2:] == ["float", "costly", "collating"]
    assert stages["costly"] >= 0.02 and stages["reading (waiting on storage)"] > 0.005
    assert dataset.transform.transforms[0] is float


def slowed(factor, *, machine=None, **costs):
    trials = tuple(replace(t, job_seconds=t.job_seconds * factor) for t in RECORD.trials)
    return replace(
        RECORD,
        trials=trials,
        costs=replace(RECORD.costs, **costs),
        machine=replace(RECORD.machine, **machine or {}),
    )


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (slowed(1.8, machine={"cores": 1}), "largest cause is usable cores"),
        (slowed(2, batch_wait=1.5), "largest cause is storage wait"),
        (slowed(2, batch_cpu=0.3), "largest cause is CPU time per sample"),
        (slowed(3, step=0.3), "largest cause is step time"),
        (slowed(2, step=None, batch_cpu=0.3), "step time not measured"),
        (slowed(1.02), "within the noise"),
        (slowed(3), "too thin to name a cause"),
        (replace(RECORD, trials=()), "holds no timings"),
        (replace(RECORD, work=replace(RECORD.work, batch_size=8)), "differ in batch size"),
    ],
)
def test_comparison(other, words):
    text = render_comparison(("pc", "[red]cluster"), (RECORD, other))
    assert words in flat(text) and "[red]cluster" in text and "Start method" in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.browser
def test_the_page_in_a_browser(page, tmp_path):
    path, seen = tmp_path / "report.html", []
    path.write_text(Result(FULL).to_html(), encoding="utf-8")
    page.on("request", lambda request: seen.append(request.url))
    page.on("dialog", lambda dialog: seen.append(dialog.dismiss()))
    page.goto(path.as_uri())
    assert seen == [path.as_uri()]
    assert page.locator("svg").count() == 4 and NASTY in page.inner_text("body")
    for width in (360, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    def brightness(name):
        colour = page.evaluate(f"getComputedStyle(document.querySelector('section')).{name}")
        return sum(map(int, colour.strip("rgb()").split(","))) / 3

    for scheme, sign in (("light", 1), ("dark", -1)):
        page.emulate_media(color_scheme=scheme)
        assert sign * (brightness("backgroundColor") - brightness("color")) > 180

    host = "<h1>a</h1><p>b</p><pre>c</pre><table><tr><td>d</td></tr></table><svg></svg>"
    styles = (
        "[...document.querySelectorAll('html, body, #host *')].map(e => getComputedStyle(e))"
        ".map(s => [s.color, s.backgroundColor, s.font, s.margin, s.padding, s.display].join())"
    )
    page.set_content(f"<div id=host>{host}</div>")
    before = page.evaluate(styles)
    page.set_content(f"<div id=host>{host}</div>{Result(FULL)._repr_html_()}")
    assert page.evaluate(styles) == before
