"""Optuna's part: its TPE sampler chooses the next worker count from the trials so far."""

import logging
from collections.abc import Sequence
from typing import Any

# Optuna's 24 keep so close to the best count that they creep towards a cliff. On the simulator, 2
# found more of those in time.
_CANDIDATES = 2


def suggest_count(seconds: dict[int, float], counts: Sequence[int]) -> int:
    """One of `counts`, given the job's `seconds` at each count that was tried."""
    # Imported here, since most searches never need it.
    import optuna
    from optuna.distributions import IntDistribution

    # Seeded, so that every rank chooses the same.
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=0, n_ei_candidates=_CANDIDATES, seed=len(seconds)
    )
    # Optuna's verbosity is global and the user's, so only its one greeting is filtered out.
    logger = logging.getLogger("optuna.storages._in_memory")
    silence = logging.Filter("nothing")
    logger.addFilter(silence)
    study = optuna.create_study(sampler=sampler)
    logger.removeFilter(silence)
    # It samples places in this list, so the counts that cannot win take up no room.
    every = sorted({*counts, *seconds})
    known: dict[str, Any] = {"place": IntDistribution(0, len(every))}
    for count, value in seconds.items():
        place = {"place": every.index(count)}
        study.add_trial(optuna.create_trial(params=place, distributions=known, value=value))
    wanted = IntDistribution(every.index(min(counts)), every.index(max(counts)))
    asked = every[study.ask({"place": wanted}).params["place"]]
    return min(counts, key=lambda count: abs(count - asked))
