"""Splits a job's time on a GPU: busy, waiting for data, and waiting for the host's launches."""

from dataclasses import replace

from loadtune.records.record import Compilation, Costs, Trial, Work


def with_gpu_time(trial: Trial, work: Work, costs: Costs, compilation: Compilation | None) -> Trial:
    """Within a step the device is busy or waits for launches. Outside one, and outside the copy of
    a batch, it waits for data. A trial with no step time of its own gets that of the step alone."""
    job, step, busy = trial.job_seconds, costs.step, costs.step_busy
    if job is None or step is None or not work.on_cuda:
        return trial
    if trial.config.compile and compilation:
        job, step = job - compilation.seconds, compilation.compiled_step
        busy = compilation.compiled_busy
    pace = max(job / work.total_batches, 1e-12)
    step = min(pace, step if trial.step_seconds is None else trial.step_seconds)
    copy = costs.copy_pinned if trial.config.pin_memory else costs.copy
    copy = min(pace - step, copy or 0.0)
    data = max(0.0, 1 - (step + copy) / pace)
    if busy is None:
        return replace(trial, gpu_data_wait=data)
    launch = max(0.0, step - busy) / pace
    return replace(
        trial,
        gpu_busy=max(0.0, 1 - data - launch),
        gpu_data_wait=data,
        gpu_launch_wait=launch,
        gpu_idle=data + launch,
    )
