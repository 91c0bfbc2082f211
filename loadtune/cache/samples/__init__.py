"""The sample cache: it keeps the part of each sample that is the same in every epoch.

A dataset's transforms are cut before their first random step. A miss runs the dataset's own code,
and stores the values at the cuts; a hit loads them, and runs only the steps after the cuts.
`finish_on_device` uses the same cuts to replace a transform's last steps with a lookup table.

trials/      On a copy of the dataset: finds the cuts, times them, and compares the batches.
dataset.py   What a loader's readers run; `batches.py` is for a dataset with `__getitems__`.
recording.py A miss. `entry.py` holds what it stores, and a hit.
transforms/  Intercepts a dataset's transforms, and runs them step by step.
"""
