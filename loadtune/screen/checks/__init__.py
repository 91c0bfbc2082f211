"""Judges what the dataset holds and what reading it showed, and gives a `Verdict`."""
