"""Finds out, without touching the dataset, which settings are safe for it."""
