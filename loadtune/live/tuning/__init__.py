"""Proposes a live loader's next settings."""
