"""Completes a search's trials on samples for the record, with the job that each predicts."""

from collections.abc import Iterator
from dataclasses import replace

from loadtune.records.config import Config
from loadtune.records.record import Trial
from loadtune.search.offline import OfflineSearch


def trials_to_record(tuning: OfflineSearch) -> Iterator[Trial]:
    """The search's trials. If none ran with no workers, the first timing of samples stands in."""
    model = tuning.model
    trials = tuning.trials
    best = tuning.picks()[0].config
    if tuning.advisor.usable(Config()) and all(trial.config != Config() for trial in trials):
        alone = Trial(
            config=Config(),
            phase="sample",
            batch_cpu_seconds=model.costs.batch_cpu,
            batch_wait_seconds=model.costs.batch_wait,
        )
        trials = [alone, *trials]
    for trial in trials:
        if trial.phase != "sample" or trial.error:
            yield trial
            continue
        config = trial.config
        if config.num_workers and best.num_workers:
            # Samples show only the count, so the rest is as chosen.
            config = replace(best, num_workers=config.num_workers)
        yield model.with_gpu_time(replace(trial, config=config, job_seconds=model.predict(config)))
