"""Stops code that loadtune runs of its own accord before it changes a file."""
