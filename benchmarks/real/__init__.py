"""Whole jobs on datasets that are written as public training code writes them."""
