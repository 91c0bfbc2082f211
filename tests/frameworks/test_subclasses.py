"""Subclasses of torch's loader, and objects that wrap one, under `apply` and `run --tune`."""

import pytest
import torch

import loadtune
from loadtune import Config, LoadtuneError
from loadtune.pipeline.source import mean_batch_size
from loadtune.pipeline.subclasses import custom_loader_finding
from loadtune.records import storage
from tests.cli.child import run_command
from tests.helpers import assert_same, flat, result_for, tune
from tests.samples import Numbers, Stream

ONE_WORKER = Config(num_workers=1)


def negated(samples):
    return -torch.tensor(samples)


class Chooses(torch.utils.data.DataLoader):
    def __init__(self, dataset, label="train", **arguments):
        self.label = label
        super().__init__(dataset, collate_fn=negated, **arguments)


class Doubles(Chooses):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


class HasEpochs(Chooses):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (batch + 100 for batch in self.loader)


def test_a_subclass_that_only_chooses_arguments_gets_a_twin():
    loader = Chooses(Numbers(), "check", batch_size=4)
    twin = result_for(loader.dataset, ONE_WORKER).apply(loader)
    assert_same(list(twin), list(loader))
    assert isinstance(twin, loadtune.DataLoader)
    assert (twin.num_workers, twin.label, loader.num_workers) == (1, "check", 0)


@pytest.mark.parametrize(("kind", "method"), [(Doubles, "__iter__"), (HasEpochs, "set_epoch")])
def test_apply_names_a_subclass_whose_methods_a_twin_would_lack(kind, method):
    loader = kind(Numbers(), batch_size=4)
    words = rf"{__name__}\.{kind.__name__} has its own {method}.* num_workers=1"
    with pytest.raises(LoadtuneError, match=words):
        result_for(loader.dataset, ONE_WORKER).apply(loader)


def test_only_a_method_that_replaces_torchs_keeps_a_loader_from_being_tuned_in_place():
    assert custom_loader_finding(HasEpochs(Numbers())) is None
    assert "Doubles cannot be tuned" in custom_loader_finding(Doubles(Numbers())).message


def test_apply_tunes_the_loader_inside_a_wrapper():
    wrapper = Wrapper(Chooses(Numbers(), batch_size=4))
    before = list(wrapper)
    assert result_for(wrapper.loader.dataset, ONE_WORKER).apply(wrapper) is wrapper
    assert_same(list(wrapper), before)
    assert wrapper.loader.num_workers == 1


def test_a_wrapper_of_two_loaders_is_left_as_it_was():
    first = Chooses(Numbers())
    wrapper = Wrapper(first)
    wrapper.other = Chooses(Numbers())
    with pytest.raises(LoadtuneError, match="several DataLoaders: loader, other"):
        result_for(first.dataset, ONE_WORKER).apply(wrapper)
    assert wrapper.loader is first


def test_autotune_asks_for_the_loader_inside_a_wrapper():
    with pytest.raises(LoadtuneError, match=r"Wrapper wraps a DataLoader.*`loader\.loader`"):
        tune(Wrapper(Chooses(Numbers())))


@pytest.mark.parametrize(
    ("dataset", "arguments", "size"),
    [
        (Numbers(10), {"batch_size": 4}, 10 / 3),
        (Numbers(10), {"batch_size": 4, "drop_last": True}, 4),
        (Numbers(10), {"batch_size": 4, "sampler": range(6)}, 3),
        (Numbers(10), {"batch_size": None}, 1),
        (Numbers(10), {"batch_sampler": [range(3), range(3, 10)]}, 5),
        (Stream(), {"batch_size": 4}, 4),
    ],
)
def test_the_samples_in_a_batch_are_counted_however_it_is_made(dataset, arguments, size):
    assert mean_batch_size(torch.utils.data.DataLoader(dataset, **arguments)) == size


LOADERS = """
    import torch
    from tests.frameworks.test_subclasses import Chooses, Doubles, HasEpochs, Numbers, Wrapper

    class Alone(torch.utils.data.DataLoader):
        def __iter__(self): return iter(range(3))

    for loader in (
        Chooses(Numbers(8), batch_size=4),
        HasEpochs(Numbers(8), batch_size=4),
        Wrapper(torch.utils.data.DataLoader(Numbers(8), 4)),
        Doubles(Numbers(8), batch_size=4),
        Alone(Numbers(8)),
    ):
        print(type(loader).__name__, sum(loader))
"""


@pytest.mark.fork
def test_run_tunes_subclasses_and_wrapped_loaders_and_names_the_rest(script, tmp_path):
    done = run_command("run", "--tune", "--json", "r.json", script(LOADERS), cwd=tmp_path)
    records, run = storage.read(tmp_path / "r.json")
    assert done.stdout.splitlines() == [
        "Chooses tensor([ -4,  -6,  -8, -10])",
        "HasEpochs tensor([ -4,  -6,  -8, -10])",
        "Wrapper tensor([204, 206, 208, 210])",
        "Doubles tensor([ -8, -12, -16, -20])",
        "Alone 3",
    ]
    assert [record.mode for record in records] == ["live", "live", "live", "watch"]
    assert [time.maker for time in run.loaders] == ["library", "library", "torch", "library"]
    report = flat(done.stderr)
    assert f"{__name__}.Doubles cannot be tuned in place, since it has its own __iter__" in report
    assert "__main__.Alone has an __iter__ of its own" in report
