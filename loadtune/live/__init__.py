"""Loaders in a real job: the drop-in `DataLoader`, its tuner, and the watcher behind `run`."""
