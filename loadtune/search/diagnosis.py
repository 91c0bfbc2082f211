"""What limits the job under the chosen settings, with the number behind it."""

from loadtune.records.config import Config, label, readers
from loadtune.records.findings import Finding, finding
from loadtune.records.units import count, percent, seconds
from loadtune.search.cost_model import CostModel

# Within this of the step alone, the loader is not the problem.
_NEAR_FLOOR = 1.2
_LARGE_SHARE = 0.3


def diagnose(model: CostModel, config: Config, *, workers_possible: bool) -> Finding:
    costs, job, floor = model.costs, model.predict(config), model.floor(config.compile)
    if config.compile and model.compilation:
        job = max(job - model.compilation.seconds, 1e-9)
    lead, rival = "", None
    if not readers(config) and workers_possible:
        rival = _best_with_workers(model)
        if model.predict(rival) > job:
            how = "took" if rival in model.trials else "are predicted to take"
            lead = (
                f"Workers cost more than they save here: with {label(rival)}, runs {how} "
                f"{model.predict(rival) / job:.2f} times as long. "
            )
    if floor is not None and job <= _NEAR_FLOOR * floor:
        share = min(1.0, floor / job)
        hidden = ""
        if readers(config):
            hidden = (
                f" A batch takes {seconds(costs.batch_cpu)} of CPU and {seconds(costs.batch_wait)}"
                f" of waiting on storage, which these settings hide."
            )
        message = f"{lead}The step itself, {seconds(costs.step)}, is {percent(share)} of the job."
        return finding("limit-step", message + hidden, step=costs.step or 0.0, share=share)
    with_workers = config if config.num_workers else rival
    overhead = _worker_overhead(model, with_workers, lead) if with_workers else None
    return overhead or _dataset_limit(model, lead)


def _best_with_workers(model: CostModel) -> Config:
    tried = [config for config in model.trials if config.num_workers]
    return min(tried or [Config(num_workers=1), Config(num_workers=2)], key=model.predict)


def _worker_overhead(model: CostModel, config: Config, lead: str) -> Finding | None:
    """Start-up or transfer, where either outweighs making the batches."""
    costs, shape, work = model.costs, model.shape(config), model.work
    making = costs.batch_cpu + costs.batch_wait
    starts = 1 if config.persistent_workers else work.epoch_count
    startup = shape.startup * starts / work.total_batches
    trial = model.trials.get(config, [None])[-1]
    moving = 0.0
    if trial is not None:
        in_worker = max(0.0, (trial.batch_cpu_seconds or 0.0) - costs.batch_cpu)
        moving = (trial.receive_seconds or 0.0) + in_worker
    pace = model.predict(config) / work.total_batches
    if startup > _LARGE_SHARE * pace and (startup > moving or startup > making):
        about = "" if trial is not None else "an estimated "
        message = (
            f"{lead}Starting and stopping {count(config.num_workers, 'worker')} takes {about}"
            f"{seconds(shape.startup)}, and making a whole epoch's batches takes "
            f"{seconds(making * work.batches)}."
        )
        return finding("limit-startup", message, startup=shape.startup)
    if moving > 0.8 * making:
        message = (
            f"{lead}Moving a batch between processes takes {seconds(moving)} of CPU, and making "
            f"it takes {seconds(making)}."
        )
        return finding("limit-transfer", message, transfer=moving, making=making)
    return None


def _dataset_limit(model: CostModel, lead: str) -> Finding:
    costs, machine = model.costs, model.machine
    cpu, wait = costs.batch_cpu, costs.batch_wait
    step = "" if costs.step is None else f"; the step takes {seconds(costs.step)}"
    if wait > cpu:
        message = f"{lead}A batch waits {seconds(wait)} on storage and uses {seconds(cpu)} of CPU"
        return finding("limit-storage", f"{message}{step}.", wait=wait, cpu=cpu)
    cores = count(machine.cores, "usable core")
    step_cores = (costs.step_cpu or 0.0) / costs.step if costs.step else 0.0
    held_back = machine.cores * machine.local_ranks < 0.75 * machine.host_cores
    if held_back or machine.cores <= 1 or (lead and step_cores > 0.6 * machine.cores):
        of_host = f" of the machine's {machine.host_cores}" if held_back else ""
        message = (
            f"{lead}A batch takes {seconds(cpu)} of CPU{step}, and they share {cores}{of_host}."
        )
        return finding("limit-cores", message, cores=machine.cores, cpu=cpu)
    message = f"{lead}A batch takes {seconds(cpu)} of CPU in the dataset, on {cores}{step}."
    return finding("limit-cpu", message, cpu=cpu, cores=machine.cores)
