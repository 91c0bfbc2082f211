"""Finds the loader and model in a framework's object, and applies a result to them."""
