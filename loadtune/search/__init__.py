"""Predicts, searches and explains. Pure: measurements come in as a function."""
