"""Kernels for the calls of torchvision. `tensors.py` and `colors.py` hold what they share."""
