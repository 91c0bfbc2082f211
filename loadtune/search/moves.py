"""What it would cost, and gain, to change a running job's config."""

from loadtune.records.config import Config, batches_in_flight
from loadtune.search.model.cost_model import CostModel
from loadtune.search.model.statistics import SHORTEST_WINDOW_SECONDS

# These are rules of thumb, which the simulated loop shapes and `make bench`'s live jobs check.
# Any prediction may be out by this share.
MISPREDICTION = 0.1
# The part of new readers' first round that the old ones cannot cover.
_UNCOVERED = 0.25


class MoveCosts:
    """Prices moves in seconds, with `in_epoch` and `in_job` batches still to come."""

    def __init__(self, model: CostModel, in_epoch: int, in_job: int, between_epochs: bool) -> None:
        self._model = model
        self._in_epoch = in_epoch
        self._in_job = in_job
        self._between_epochs = between_epochs

    def switch_seconds(self, config: Config) -> float:
        """How long the loop would wait for the readers of `config` to start."""
        parts = self._model.parts(config)
        # Between epochs workers start anyway, and the prediction already counts that.
        starts_anyway = self._between_epochs and not parts.persists
        if starts_anyway or not parts.readers:
            return 0.0
        shape = self._model.shape(config)
        return shape.startup + _UNCOVERED * shape.latency

    def risk(self, config: Config, leader: Config) -> float:
        """What a try of `config` may lose, against staying with `leader`."""
        model = self._model
        slower = max(0.0, model.predict(config) / model.measured(leader) - 1) + MISPREDICTION
        trying = max(SHORTEST_WINDOW_SECONDS, model.trial_seconds(config))
        return self.switch_seconds(config) + slower * trying

    def gain(self, old: Config, new: Config, new_job_seconds: float) -> float:
        """What moving from `old` to `new` now would save, before the cost of switching."""
        model = self._model
        left = self._in_job
        if self.switch_seconds(new) and not model.parts(new).persists:
            # The next epoch could have the new readers for nothing, so only this one counts.
            left = self._in_epoch - batches_in_flight(old) - overlap(model, old, new)
        return (model.measured(old) - new_job_seconds) / model.work.total_batches * max(0, left)


def overlap(model: CostModel, old: Config, new: Config) -> int:
    """How many more batches `old` readers can be asked for before `new` ones have their first."""
    if not new.num_workers:
        return 0
    shape = model.shape(new)
    seconds = shape.latency
    # A fork is made by the loop itself, which takes no batch meanwhile.
    if model.machine.start_method != "fork":
        seconds += shape.startup
    return max(0, round(seconds / model.shape(old).steady) - batches_in_flight(old))
