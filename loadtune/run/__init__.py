"""Watches or tunes the loaders of an unmodified script, for `loadtune run`."""
