"""Predicts a configuration's time from measured costs."""
