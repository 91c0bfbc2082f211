"""Helps tests to get a loader that uses the sample cache, soon and on any machine."""

import pytest

import loadtune
from loadtune.cache.samples.trials import trial
from tests.helpers import screened, seed_all
from tests.pipelines import described, epochs_of


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    """In a module that imports this, a cache trial reads two samples, as it does of slow ones."""
    monkeypatch.setattr(trial, "_READING_SECONDS", 0.0)


def live_loader(dataset, **arguments):
    """For a dataset that sleeps. In so long a job, with so few workers, only the cache can win."""
    return loadtune.DataLoader(
        dataset, 4, True, allow="sample_cache", epochs=1000, max_workers=2, **arguments
    )


def assert_same_once_screened(loader, plain):
    """Compares two epochs, in which the screen runs, and then eight, in which the cache fills.

    The loader decides once it has timed a fraction of a second, and later epochs take no time.
    """
    for seed in range(2):
        (expected,), _ = epochs_of(plain, 1, seed=seed)
        seed_all(seed)
        assert list(map(described, screened(loader))) == expected
    assert epochs_of(loader, 8) == epochs_of(plain, 8)
