"""Runs, compiles and restores the user's training step."""
