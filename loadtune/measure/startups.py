"""What starting and stopping readers costs a running job."""

from loadtune.pipeline.events import ReaderStarted
from loadtune.pipeline.stage import FetchedBatch
from loadtune.records.config import Config
from loadtune.search.model.statistics import WITH_STOPPING


class Startups:
    """Fills in `seconds` for each config: the time until every worker has begun its first batch."""

    def __init__(self, seconds: dict[Config, float]) -> None:
        self._seconds = seconds
        self._config = Config()
        self._name = Config()
        self._began = 0.0
        self._unheard = 0

    def reader_started(self, event: ReaderStarted, name: Config, batches: int) -> None:
        """Starts to time a reader, whose figure is kept under `name`."""
        self._config = event.config
        self._name = name
        self._began = event.began
        self._unheard = min(event.config.num_workers, batches)
        self._seconds[name] = event.seconds * WITH_STOPPING

    def batch_arrived(self, fetched: FetchedBatch) -> None:
        # An earlier batch is from earlier workers with the same settings.
        if self._unheard and fetched.config == self._config and fetched.cost.began >= self._began:
            self._unheard -= 1
            if not self._unheard:
                self._seconds[self._name] = (fetched.cost.began - self._began) * WITH_STOPPING
