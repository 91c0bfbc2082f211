"""Runs trials on the real data and step, and puts everything back. Start at `phases.py`."""
