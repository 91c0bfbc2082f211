"""How many reads the trial on copies takes, and what it says where the cache does not fit."""

import inspect
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import FakeData

from loadtune.cache.samples.misfits import MisfitCause
from loadtune.cache.samples.trials import trial
from loadtune.cache.samples.trials.trial import CacheTrial
from loadtune.cache.samples.trials.user_lines import location_of_reading
from loadtune.pipeline.source import Source
from loadtune.records.findings import finding
from loadtune.screen.reading.readings import Reading
from tests.pipelines import Pictures, shaped, usual


@pytest.fixture
def all_slow(monkeypatch):
    monkeypatch.setattr(trial, "_SLOW_SECONDS", 0.0)
    monkeypatch.setattr(trial, "_READING_SECONDS", 0.0)


def run_trial(make, seconds=600.0, first=None):
    """The savings, and how many samples were read. `make` gives each task a new dataset."""
    reads = []

    def run(task):
        dataset = make()
        dataset.files = Counted(dataset.files, reads.append)
        return task(Source.of(DataLoader(dataset, 4)))

    return CacheTrial(True, False)(run, list(range(8)), first, seconds), len(reads)


class Counted:
    def __init__(self, files, note):
        self.read = lambda index: note(index) or files[index]

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.read(index)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (number,) = (first + n for n, line in enumerate(lines) if text in line)
    return f"{inspect.getfile(function)}:{number}: {lines[number - first].strip()}"


def test_a_slow_sample_is_read_seven_times(all_slow):
    savings, reads = run_trial(lambda: Pictures(usual()))
    assert savings.hit is not None and list(savings.lessons.cuts.values()) == [1]
    assert reads == 7


@pytest.mark.parametrize("has_float_image", [False, True])
def test_tables_are_tried_only_on_float_images(has_float_image):
    def run(task):
        return task(Source.of(DataLoader(Pictures(usual()), 4)))

    first = Reading(seconds=[1e-3], has_float_image=has_float_image)
    savings = CacheTrial(caches=False, finishes=True)(run, [0, 1], first, 600.0)
    assert (savings is not None and savings.tail is not None) == has_float_image


@pytest.mark.parametrize(("seconds", "fits"), [(8.5, True), (7.5, False)])
def test_samples_of_a_second_need_eight_seconds(all_slow, seconds, fits):
    savings, reads = run_trial(lambda: Pictures(usual()), seconds, Reading(seconds=[1.0]))
    assert (savings.hit is not None) == bool(reads) == fits
    assert savings.cause == ("" if fits else "budget")


def test_each_cause_has_advice_of_its_own():
    advice = {finding("not-cached", "", cause=cause.value or None).advice for cause in MisfitCause}
    assert len(advice) == len(MisfitCause)


class Notes:
    """A step that draws nothing, and leaves a note for a later one."""

    def note(self, image):
        self.corner = image.getpixel((0, 0))[0]
        return image

    def use(self, image):
        return image + self.corner + random.random()


def with_a_note():
    notes = Notes()
    return Pictures(transforms.Compose([notes.note, transforms.ToTensor(), notes.use]))


def with_a_count():
    def sample(self, image, index):
        self.count = getattr(self, "count", 0) + 1
        return self.transform(image), self.count

    return shaped(sample, usual())


@pytest.mark.parametrize("make", [with_a_note, with_a_count])
def test_a_brief_trial_still_refuses_a_sample_that_depends_on_earlier_reads(all_slow, make):
    savings = run_trial(make)[0]
    assert savings.hit is None and savings.cause in ("history", "unsteady")


def test_a_brief_trial_cuts_before_a_new_generator(all_slow):
    steps = [transforms.ToTensor(), lambda image: image + np.random.default_rng().random() // 2]
    savings = run_trial(lambda: Pictures(transforms.Compose(steps)))[0]
    assert savings.hit is not None and list(savings.lessons.cuts.values()) == [1]


def draws(self, image, index):
    image = self.transform(image)
    label = index + random.randrange(2)
    return image, label


def double(number):
    return 2 * number


def draws_after_a_call(self, image, index):
    label = double(index) + np.random.default_rng().random()
    return self.transform(image), label


def works_on_output(self, image, index):
    image = self.transform(image)
    image = image.long()
    return image, index


def hands_output_to_c(self, image, index):
    image = self.transform(image)
    image = torch.stack([image])
    return image, index


@pytest.mark.parametrize(
    ("sample", "cause", "text"),
    [
        (draws, "draws", "randrange"),
        (draws_after_a_call, "draws", "default_rng"),
        (works_on_output, "output", ".long()"),
        (hands_output_to_c, "output", "stack"),
    ],
)
def test_a_misfit_names_its_line(sample, cause, text):
    savings = run_trial(lambda: shaped(sample, usual()))[0]
    assert (savings.hit, savings.cause, savings.place) == (None, cause, line_of(sample, text))


def test_it_gives_up_after_two_samples(monkeypatch):
    monkeypatch.setattr(trial, "_READING_SECONDS", 60.0)
    monkeypatch.setattr(trial, "_SLOW_SECONDS", 60.0)
    fitting = run_trial(lambda: Pictures(usual()))[1]
    # 15 plain reads; then two to try each of two samples, one that is cut short, and the line.
    assert run_trial(lambda: shaped(works_on_output, usual()))[1] == 21 < fitting


def test_any_other_place_is_that_of_getitem_unless_it_is_a_librarys():
    place = line_of(Pictures.__getitem__, "def __getitem__")
    assert run_trial(with_a_count)[0].place == place
    assert location_of_reading(Subset(Pictures(usual()), [0])) == place
    assert location_of_reading(Subset(FakeData(), [0])) == ""


def test_a_place_holds_no_control_character():
    scope = {}
    exec(compile("def read(self, index): pass", "a\x1b[2J\udc80.py", "exec"), scope)
    dataset = type("Odd", (), {"__getitem__": scope["read"]})()
    assert location_of_reading(dataset) == "a?[2J?.py:1"
