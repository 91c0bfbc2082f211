"""Reads disposable copies of the dataset, and records what happened. It judges nothing."""
