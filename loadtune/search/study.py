"""Optuna's part: its TPE sampler chooses the next worker count from the trials so far."""

import logging
from collections.abc import Sequence

# The sampler draws this many counts, and takes the most promising. Its default of 24 keeps so close
# to the best count that it only creeps towards a cliff. On the simulator, 2 found more in time.
_CANDIDATES = 2


def suggest_count(seconds: dict[int, float], counts: Sequence[int]) -> int:
    """Chooses one of `counts` to try, given the job's `seconds` at each count that was tried."""
    # Imported here, since most searches never need it.
    import optuna
    from optuna.distributions import BaseDistribution, IntDistribution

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
    # It samples indices into this list, so the counts that cannot win take up no room.
    every = sorted({*counts, *seconds})
    known: dict[str, BaseDistribution] = {"index": IntDistribution(0, len(every))}
    for count, value in seconds.items():
        params = {"index": every.index(count)}
        study.add_trial(optuna.create_trial(params=params, distributions=known, value=value))
    wanted = IntDistribution(every.index(min(counts)), every.index(max(counts)))
    asked = every[study.ask({"index": wanted}).params["index"]]
    return min(counts, key=lambda count: abs(count - asked))
