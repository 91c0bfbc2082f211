"""Trials: real batches from a copy of the dataset, timed under one configuration."""
