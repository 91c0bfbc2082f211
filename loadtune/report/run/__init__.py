"""Views of a script's run."""
