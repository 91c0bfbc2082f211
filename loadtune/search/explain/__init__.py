"""Turns a search's outcome into findings."""
