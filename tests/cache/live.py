"""Brings a live loader to turn the sample cache on, in a fixed number of epochs."""

import loadtune
from tests.helpers import screened, seed_all
from tests.pipelines import described, epochs_of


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
