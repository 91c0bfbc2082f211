"""The Optuna study. Its sampler asks the cost model, so no trial is spent at random."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from loadtune.records.config import Config

_SWITCH = CategoricalDistribution([False, True])
_COUNT = IntDistribution(0, 2**20)
_SPACE: dict[str, BaseDistribution] = {
    name: _SWITCH if isinstance(default, bool) else _COUNT
    for name, default in asdict(Config()).items()
}


class _Exhausted(Exception):
    """No configuration is worth a trial."""


class ModelSampler(optuna.samplers.BaseSampler):
    """Samples all the settings jointly, from `propose`."""

    def __init__(self, propose: Callable[[], Config | None]) -> None:
        self._propose = propose

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, BaseDistribution]:
        return _SPACE

    def sample_relative(self, study: Any, trial: Any, search_space: Any) -> dict[str, Any]:
        config = self._propose()
        if config is None:
            raise _Exhausted
        return {name: 0 if value is None else value for name, value in asdict(config).items()}

    def sample_independent(
        self, study: Any, trial: Any, param_name: str, param_distribution: Any
    ) -> Any:
        raise ValueError(f"{param_name} is not a loader setting")


def run_study(
    propose: Callable[[], Config | None], measure: Callable[[Config], float | None], trials: int
) -> None:
    with _quiet("optuna.storages._in_memory"):
        study = optuna.create_study(direction="minimize", sampler=ModelSampler(propose))
    # A failed trial only narrows the space, so as many again may fail.
    for _ in range(2 * trials):
        if len(study.get_trials(False, [optuna.trial.TrialState.COMPLETE])) == trials:
            return
        try:
            asked = study.ask(_SPACE)
        except _Exhausted:
            return
        settings = asked.params
        settings["prefetch_factor"] = settings["prefetch_factor"] or None
        seconds = measure(Config(**settings))
        with _quiet("optuna.study.study"):
            study.tell(asked, seconds, None if seconds else optuna.trial.TrialState.FAIL)


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    """Optuna's verbosity is global and the user's, so filter one logger for a moment instead."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger(name)
    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)
