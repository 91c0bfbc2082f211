"""Intercepts the transforms that a dataset calls, and runs them step by step."""
