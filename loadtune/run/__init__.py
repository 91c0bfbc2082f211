"""Watches or tunes the loaders of an unmodified script, for `loadtune run`.

`runner.py` is where it begins.
"""
