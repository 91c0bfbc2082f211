"""Gives each trial on samples the job that the model predicts for it, for the record."""

from collections.abc import Iterator
from dataclasses import replace

from loadtune.records.config import Config
from loadtune.records.record import Trial
from loadtune.search.offline import Tuning


def trials_to_record(tuning: Tuning) -> Iterator[Trial]:
    """The search's, after the samples that were read with no workers if no trial did that."""
    model = tuning.model
    trials = tuning.trials
    best = tuning.picks()[0].config
    if tuning.advisor.usable(Config()) and all(trial.config != Config() for trial in trials):
        cpu = model.costs.batch_cpu
        wait = model.costs.batch_wait
        alone = Trial(config=Config(), batch_cpu_seconds=cpu, batch_wait_seconds=wait)
        trials = [replace(alone, phase="sample"), *trials]
    for trial in trials:
        if trial.phase == "sample" and not trial.error:
            # Samples show only the count, so the rest is as chosen.
            workers = trial.config.num_workers
            config = replace(best, num_workers=workers) if best.num_workers else trial.config
            config = config if workers else trial.config
            trial = replace(trial, config=config, job_seconds=model.predict(config))
            trial = model.with_gpu_time(trial)
        yield trial
