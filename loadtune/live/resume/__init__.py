"""Saves how far a loader has come, and carries on from there."""
