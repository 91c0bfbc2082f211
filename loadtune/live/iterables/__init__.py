"""A live loader's epochs over an iterable dataset."""
