"""Predicts a config's time from measured costs."""
