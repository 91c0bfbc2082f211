import contextlib
import time
from unittest import mock

from loadtune.search.offline import OfflineSearch
from loadtune.system.clock import running_on
from tests.helpers import tune

_SPEED = 10


class FastClock:
    """The system's clocks, sped up, so that each timing needs only a few steps."""

    def perf_counter(self):
        return _SPEED * time.perf_counter()

    def process_time(self):
        return _SPEED * time.process_time()

    def thread_time(self):
        return _SPEED * time.thread_time()

    def queued_time(self):
        return None


@contextlib.contextmanager
def trials_given(*configs):
    """Has `autotune` try the user's settings and then `configs`, but for any that are ruled out.

    The real search chooses its trials by the clock, and repeats them for seconds.
    """

    def run(search):
        for config in (search.space.baseline, *configs):
            if search.advisor.usable(config):
                search._experiment.run([config], "it was given")

    with mock.patch.object(OfflineSearch, "run", run):
        yield


def tune_trying(data, *configs, **arguments):
    """`tune`, with one trial of the user's settings and one of each of `configs`."""
    with trials_given(*configs):
        return tune(data, **arguments)


def tune_quickly(data, **arguments):
    """`tune` for tests of the step: it tries no workers, and its figures mean nothing."""
    arguments.setdefault("try_compile", False)
    with running_on(FastClock()):
        return tune(data, max_workers=0, budget=_SPEED * 600, **arguments)
