"""What starting and stopping readers costs a running job."""

from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config
from loadtune.search.model.statistics import WITH_STOPPING
from loadtune.system.clock import perf_counter


class Startups:
    """Fills in `seconds`. Workers are all running once each has begun its first batch."""

    def __init__(self, seconds: dict[Config, float]) -> None:
        self._seconds = seconds
        self._config = Config()
        self._name = Config()
        self._began = 0.0
        self._unheard = 0

    def reader_started(self, config: Config, name: Config, began: float, batches: int) -> None:
        """Its time is kept under `name`."""
        self._config = config
        self._name = name
        self._began = began
        self._unheard = min(config.num_workers, batches)
        self._seconds[name] = (perf_counter() - began) * WITH_STOPPING

    def batch_arrived(self, fetched: FetchedBatch) -> None:
        # An earlier batch is from earlier workers with the same settings.
        if self._unheard and fetched.config == self._config and fetched.cost.began >= self._began:
            self._unheard -= 1
            if not self._unheard:
                self._seconds[self._name] = (fetched.cost.began - self._began) * WITH_STOPPING
