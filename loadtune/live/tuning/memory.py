"""What a tuner takes over from earlier loaders, and leaves to later ones."""

from dataclasses import dataclass

from loadtune.live.dataset_memo import memo_of, regrets, way_of_reading
from loadtune.live.options import Survey
from loadtune.live.tuning.tracker import JobTracker
from loadtune.pipeline.source import Source
from loadtune.records.config import Config
from loadtune.records.findings import Hazard
from loadtune.records.record import TuningState
from loadtune.search.regret import RegretBudget


@dataclass
class TuningMemo:
    """What passes from one loader to the next that is made with the same arguments."""

    state: TuningState | None = None
    hazards: tuple[Hazard, ...] = ()


class TuningMemory:
    """One loader's use of the memo for its dataset and arguments."""

    def __init__(self, source: Source, survey: Survey) -> None:
        name = survey.work, survey.baseline, way_of_reading(source)
        # With the job's length as the user gave it, or none.
        self.given_work = survey.work
        self.regret = regrets.setdefault(name, RegretBudget())
        # Settings that an earlier loader came to, to be taken up once the screen allows.
        self.earlier_config: Config | None = None
        self._memo: TuningMemo = memo_of(source.dataset).tunings.setdefault(name, TuningMemo())
        self._state: TuningState | None = None

    @property
    def hazards(self) -> tuple[Hazard, ...]:
        return self._memo.hazards

    @property
    def earlier_state(self) -> TuningState | None:
        return self._memo.state

    def state(self, tracker: JobTracker, config: Config) -> TuningState | None:
        """The same object until `forget_state`, since a framework may save at every batch."""
        if self._state is None:
            self._state = tracker.state(self.earlier_config or config)
        return self._state

    def forget_state(self) -> None:
        self._state = None

    def pass_on(self, state: TuningState | None, hazards: tuple[Hazard, ...]) -> None:
        self._memo.state = state
        self._memo.hazards = hazards
