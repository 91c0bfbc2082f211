"""Loaders in a real job: the drop-in `DataLoader`, its supervisor, and what reports to that.

dataloader.py  The public class. `runtime.py` starts each of its epochs.
supervisor.py  Owns the settings. `planner.py` turns settings into a plan, with its `guards/`.
tuning/        Proposes settings. `tuning_monitor.py` joins it to the supervisor.
monitors/      Time a job, run its screen and make its record. `watching.py` does so for `run`.
iterables/     Epochs over an iterable dataset.
resume/        `state_dict` and `load_state_dict`.
"""
