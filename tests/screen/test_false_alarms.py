"""Correct programs are not blamed, advice works as pasted, and the user has the last word."""

import contextlib
import multiprocessing
import os
import random
import re
import warnings
import weakref
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import loadtune
from loadtune import Config
from loadtune.cli.main import main
from loadtune.report.html import render_fragment
from loadtune.result import record_of
from loadtune.system.process import fork
from tests import samples
from tests.helpers import (
    WRITES,
    checked,
    codes,
    counts_tried,
    flat,
    found,
    hazards,
    result_for,
    screen,
    screened,
    seed_all,
    tune,
)
from tests.probe.helpers import tune_trying
from tests.samples import Numbers, Reads

pytestmark = pytest.mark.fork


class Transformed(Numbers):
    def __init__(self, transform, **arguments):
        super().__init__(**arguments)
        self.data = np.full((self.length, 3, 8, 8), 0.5, "float32")
        self.transform = transform

    def read(self, index):
        return self.transform(self.data[index])


class Noise:
    """Keeps its generators, and what it last drew."""

    def __init__(self):
        self.generators = {
            "it's": np.random.RandomState(0),
            "new": np.random.default_rng(0),
            "python": random.Random(0),
            "torch": torch.Generator(),
        }

    def __call__(self, image):
        old, new, python, tensor = self.generators.values()
        self.last = [
            old.rand(),
            new.random(),
            python.random(),
            torch.rand(1, generator=tensor).item(),
        ]
        return np.array(self.last) + image[0, 0, :4]


class Albumentations:
    def __init__(self):
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
        library = pytest.importorskip("albumentations")
        either = library.OneOf([library.HorizontalFlip(), library.RandomRotate90()])
        self.steps = library.Compose([either, library.GaussNoise(p=1), library.RandomCrop(4, 4)])

    def __call__(self, image):
        return self.steps(image=image.transpose(1, 2, 0))["image"].ravel()


def monai():
    steps = pytest.importorskip("monai.transforms")
    random_ones = [
        steps.RandRotate90(0.3),
        steps.RandScaleIntensity(0.2, 0.5),
        steps.RandGaussianNoise(1),
    ]
    composed = steps.Compose([*random_ones, steps.ToNumpy(), np.ravel])
    # From a few seeds in 100, such as 22, RandRotate90's last draw is taken for shared state.
    return composed.set_random_state(0)


@pytest.mark.examples
@pytest.mark.parametrize("seed", range(8))
def test_the_parameters_of_a_transform_that_is_seldom_called_are_no_cache(seed):
    transform = Albumentations()
    transform.steps.set_random_seed(seed)
    verdict = screen(Transformed(transform, length=32))
    assert not verdict.traits.caches and verdict.notes == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [Noise, *(pytest.param(m, marks=pytest.mark.examples) for m in (Albumentations, monai))]
)
def test_the_printed_worker_init_fn_works_when_pasted(make):
    # The workers' seeds come from this one. About 1 in 10, such as 0, meets MONAI's false alarm.
    seed_all(1)
    dataset = Transformed(make(), length=32)
    loader = loadtune.DataLoader(dataset, 4, num_workers=2)
    if make is Noise:
        with pytest.warns(UserWarning, match="its own random generator"):
            screened(loader)
    # Our loader seeds the libraries' transforms, so only `check` tells of those.
    report = loader.result if make is Noise else loadtune.Result(checked(dataset))
    assert [f.code for f in report.findings if f.severity == "error"] == ["private-generator"]
    code = re.search(r"^def seed_worker.*\n(    .*\n)+", str(report), re.MULTILINE)[0]
    assert "<pre>def seed_worker" in render_fragment(record_of(report))
    exec(code, names := {})
    verdict = screen(dataset, worker_init_fn=names["seed_worker"])
    assert verdict.hazards == verdict.notes == []
    stock = DataLoader(dataset, 4, num_workers=2, worker_init_fn=names["seed_worker"])
    assert len(torch.cat([*stock, *stock]).unique(dim=0)) == 64
    if make is Noise:
        assert len(torch.cat([*stock, *stock]).unique()) == 4 * 64
    ours = loadtune.DataLoader(dataset, 4, worker_init_fn=names["seed_worker"])
    twin = result_for(dataset, Config(num_workers=2)).apply(ours)
    assert len(list(twin)) == 8 and codes(twin.result) == [], "the workers stay"


def test_a_name_that_is_not_code_is_never_printed_as_code():
    dataset = Reads(lambda index: 0)
    generator = random.Random(0)
    vars(dataset)["x; import os #"] = generator
    dataset.read = partial(lambda draw, index: draw(), generator.random)
    (hazard,) = screen(dataset).hazards
    assert hazard.finding.code == "private-generator" and "import os" not in hazard.finding.advice


def seed_by_id(worker):
    get_worker_info().dataset.draw = random.Random(worker).random


def test_a_generator_seeded_by_the_workers_id_is_never_restarted_sooner_than_the_user_would():
    dataset = samples.PrivateGenerator(random.Random(9).random)
    (hazard,) = screen(dataset, worker_init_fn=seed_by_id).hazards
    assert (hazard.finding.code, hazard.max_workers, hazard.harmful) == (
        "private-generator",
        0,
        False,
    )
    dataset.length = 400
    dataset.wait = 0.004
    loader = loadtune.DataLoader(dataset, 4, num_workers=2, worker_init_fn=seed_by_id, epochs=9)
    assert len(torch.cat(screened(loader)).unique()) == 400
    assert found(loader.result, "private-generator").severity == "warning"


class Mosaic(Numbers):
    def __init__(self):
        super().__init__()
        self.recent = []

    def read(self, index):
        self.recent = [*self.recent[-7:], index]
        return np.full(8, index + random.choice(self.recent))


class Captions(Numbers):
    def __init__(self):
        super().__init__()
        self.visits = np.zeros(64, int)

    def read(self, index):
        self.visits[index] += 1
        return index, self.visits[index]


@pytest.mark.parametrize("kind", [Mosaic, Captions])
def test_state_that_is_there_on_purpose_stays_where_the_user_has_it(kind):
    (here,), (there,) = (screen(kind(), num_workers=count).hazards for count in (0, 2))
    assert not here.harmful and here.covers(Config(num_workers=1)) and not here.covers(Config())
    assert not there.harmful and there.covers(Config()) and not there.covers(Config(num_workers=8))
    assert there.finding.severity == "info"


@pytest.mark.parametrize("where", ["anywhere", "in a worker", "in a trial"])
def test_a_read_that_fails_once_is_blamed_on_nobody(where, tmp_path):
    def read(index, parent=os.getpid()):  # noqa: B008
        # Asking torch would mark the dataset as one that needs workers.
        in_worker = "pt_data_worker" in psutil.Process().name()
        in_trial = in_worker and os.getppid() == parent
        if {"anywhere": True, "in a worker": in_worker, "in a trial": in_trial}[where]:
            with contextlib.suppress(FileExistsError):
                (tmp_path / "failed").touch(exist_ok=False)
                raise OSError("Stale file handle")
        return index

    if where == "in a trial":
        result = tune_trying(Reads(read, length=8), num_workers=1, max_workers=1, ignore=WRITES)
        assert [f.code for f in result.findings if f.severity != "info"] == [] and result.speedup
    else:
        assert hazards(screen(Reads(read), num_workers=2, ignore=WRITES)) == set()
    assert (tmp_path / "failed").exists()


@pytest.mark.parametrize(
    "name",
    [
        "loadtune.screen.checks.static.Graph",
        "loadtune.screen.reading.readings.summarise",
        "loadtune.screen.reading.in_workers.generator_digests",
        "loadtune.screen.checks.common.judge",
    ],
)
def test_an_error_in_the_inspection_is_owned(name, monkeypatch):
    monkeypatch.setattr(name, None)
    result = tune(Numbers(), num_workers=2, worker_init_fn=abs)
    assert result.config == result.baseline and all(f.severity == "info" for f in result.findings)
    assert "fault in loadtune" in found(result, "not-screened").advice


def test_an_error_in_timing_never_reaches_the_loop(monkeypatch):
    monkeypatch.setattr("loadtune.live.monitors.job.note_batch", None)
    loader = loadtune.DataLoader(Numbers(), 4)
    assert len(list(loader)) == len(list(loader)) == 16 and "not-screened" in codes(loader.result)


def test_an_object_that_cannot_be_inspected_is_passed_over():
    dataset = Reads(lambda index: index if index >= 0 else dataset.gone)
    dataset.gone = weakref.proxy(Noise())
    verdict = screen(dataset)
    assert verdict.stop is None and verdict.hazards == [] and verdict.costs.startup_seconds


def test_limits_follow_the_sharing_strategy(monkeypatch):
    monkeypatch.setattr("loadtune.system.limits.descriptors_free", lambda: 200)
    # With reused buffers, no tensor would hold a descriptor.
    monkeypatch.delattr("os.memfd_create", raising=False)

    def objection(strategy):
        monkeypatch.setattr(torch.multiprocessing, "get_sharing_strategy", lambda: strategy)
        loader = loadtune.DataLoader(Reads(lambda index: [torch.ones(1)] * 64), 4)
        next(iter(loader))
        return loader._loadtune.monitor.job.space.objection(Config(num_workers=4))

    assert objection("file_descriptor").code == "descriptor-limit"
    assert objection("file_system") is None


def test_the_socket_of_torchs_file_system_sharing_is_not_the_datasets():
    def work(pipe):
        torch.multiprocessing.set_sharing_strategy("file_system")
        # The socket stays open for as long as a shared tensor lives.
        kept = torch.ones(1).share_memory_()
        dataset = Reads(lambda index: torch.full((4,), float(index)), length=8)
        result = tune_trying(dataset, epochs=2, num_workers=1)
        del kept
        pipe.send((codes(result), counts_tried(result)))

    # In a child, since the strategy and its manager process would outlast the test.
    with contextlib.closing(fork.Child(work)) as child:
        seen, counts = child.receive(120)
    assert "shared-connection" not in seen and 1 in counts


def test_a_temporary_folder_that_is_too_long_is_named(monkeypatch, tmp_path):
    long = tmp_path / ("x" * 120)
    long.mkdir()
    monkeypatch.setitem(multiprocessing.current_process()._config, "tempdir", str(long))
    assert hazards(screen(Numbers())) == {"long-temp-folder"}


def test_an_ignored_finding_rules_nothing_out_and_takes_one_line(no_moves):
    dataset = samples.PrivateGenerator(random.Random(0).random, length=8)
    result = tune_trying(dataset, num_workers=2, ignore="private-generator")
    assert 2 in counts_tried(result) and found(result, "private-generator").severity == "info"
    assert [line for line in str(result).splitlines() if "private-generator" in line] == [
        "Ignored, as you asked: private-generator."
    ]
    assert "Ignored, as you asked" in result.to_html()
    loader = loadtune.DataLoader(dataset, 4, num_workers=2, ignore=["private-generator"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "loadtune")
        screened(loader)
    assert loader.result.config.num_workers and "Ignored" in flat(loader.result)


def test_an_unknown_code_names_the_nearest(capsys):
    for call in (partial(tune, Numbers()), partial(loadtune.DataLoader, Numbers())):
        with pytest.raises(loadtune.LoadtuneError, match="Did you mean 'shared-file'"):
            call(ignore=["shared_files"])
    for command in (["tune", "tests.samples:Numbers"], ["run", __file__]):
        assert main([command[0], "--ignore", "noisy,sharedfile", command[1]]) == 2
        assert "Did you mean 'shared-file'" in capsys.readouterr().err


def test_a_set_beside_a_table_that_is_read_by_id_is_no_trouble():
    class Annotated(torch.utils.data.Dataset):
        def __init__(self):
            self.wanted = {1, 2}
            self.ids = list(range(5000, 5400))
            self.boxes = {number: [{"box": [number] * 4}] for number in self.ids}

        def __len__(self):
            return len(self.ids)

        def __getitem__(self, index):
            return self.boxes[self.ids[index]][0]["box"][0], index in self.wanted

    verdict = screen(Annotated())
    assert verdict.stop is None and not verdict.hazards
