"""Kernels for the calls of Pillow, one file for each. `images.py` holds what they share."""
