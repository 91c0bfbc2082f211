"""The safety check: finds which settings are safe for a dataset, without changing it."""
