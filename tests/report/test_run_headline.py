"""The opening of a script's report: what `--tune` has gained, or would."""

from dataclasses import replace

import pytest

from loadtune import Config
from loadtune.records import storage
from loadtune.records.findings import finding
from loadtune.records.record import Pick
from loadtune.records.run import ResultFile, Throughput
from loadtune.report.html import render_page
from loadtune.report.run.text import render_saved
from tests.helpers import flat
from tests.report.test_report import NASTY
from tests.report.test_run_report import RECORDS, RUN

WATCHED = RECORDS[0]
KEPT = Pick(config=WATCHED.baseline)
TUNED = replace(WATCHED, mode="live", best=Pick(config=Config(num_workers=4)))
GAIN = Throughput(
    before=400,
    after=1000,
    batch_size=32,
    batches_before=16,
    batches_after=50,
    step_before=0.01,
    step_after=0.01,
    tuned_seconds=10,
    untuned_seconds=22,
)


def saved(record=TUNED, speeds=GAIN, maker="torch", **changes):
    time = replace(RUN.loaders[0], throughput=speeds, maker=maker)
    return ResultFile([record], replace(RUN, loaders=(time,), **changes))


def report(*arguments, **changes):
    return flat(render_saved(saved(*arguments, **changes)))


def with_work(record, **changes):
    return replace(record, work=replace(record.work, **changes))


def test_it_opens_with_both_speeds_and_the_lines_that_keep_the_gain():
    text = report(with_work(TUNED, allow=("sample_cache",), max_cache=4 * 10**9))
    assert text.startswith(
        "Tuning took the loop from 400 to 1,000 samples per second, measured on 16 early batches "
        "and the last 50: 2.50 times as fast. That saved an estimated 12 s."
    )
    code = "DataLoader(..., num_workers=4, allow=('sample_cache',), max_cache='4GB')"
    assert text.index("from loadtune import DataLoader") < text.index(code) < text.index("Where")


def test_a_librarys_loader_keeps_its_gain_by_the_command():
    text = report(with_work(TUNED, cache_dir="/my cache"), GAIN, "library")
    assert "loadtune run --tune --cache-dir '/my cache' ..." in text and "import" not in text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"after": 300, "untuned_seconds": 7},
            "as fast. It lost time: an estimated 3 s",
        ),
        ({"after": 420, "untuned_seconds": 8}, "the same, within noise. It lost time"),
        ({"after": 420, "untuned_seconds": 10.4}, "the same, within noise. train.py ran"),
    ],
)
def test_without_a_gain_nothing_is_offered_to_keep(changes, words):
    text = report(TUNED, replace(GAIN, **changes))
    assert words in text and "keep the gain" not in text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"untuned_seconds": 9.9}, "too short for that to repay the tuning"),
        ({"has_warmed": True}, "not all of that is tuning's doing"),
        ({"step_before": 0.05}, "in the step, which went from 50 ms to 10 ms"),
    ],
)
def test_no_saving_is_claimed_that_tuning_may_not_have_made(changes, words):
    text = report(TUNED, replace(GAIN, **changes))
    assert words in text and "That saved" not in text


def test_a_stopped_script_is_judged_by_its_loop():
    time = RUN.loaders[0]
    share = time.waiting_seconds / (time.waiting_seconds + time.step_seconds)
    text = report(WATCHED, None, ending="stopped", seconds=1000, startup_seconds=990)
    assert f"It waited for data {share:.0%} of the time in its loops." in text


def test_a_watched_script_is_told_what_each_flag_would_gain():
    hints = finding("tune-would-help", "", gain=1.5), finding("cache-would-help", "", gain=2.0)
    record = replace(with_work(WATCHED, cache_dir="d"), best=KEPT, stock=KEPT, findings=hints)
    text = report(record, None)
    assert "With --tune --cache-dir d, its loops are predicted to be 1.50 times as fast." in text
    assert "With --tune --allow sample_cache --cache-dir d, its loops" in text
    assert "up to 3.00 times as fast" in text and "No change" not in text


def test_the_speeds_are_saved(tmp_path):
    storage.write_text(tmp_path / "r.json", storage.to_json(saved(unseen=("a.Loader",))))
    assert storage.read(tmp_path / "r.json") == saved(unseen=("a.Loader",))


@pytest.mark.parametrize("maker", ["torch", "library"])
def test_the_users_text_stays_text_in_the_lines_to_paste(maker):
    records, run = saved(with_work(TUNED, cache_dir=NASTY, origin=NASTY), GAIN, maker)
    page = render_page(records, replace(run, unseen=(NASTY,)))
    assert "keep the gain" in page and "<script" not in page
