"""Tells the threads that run the user's step from the program's others."""

import threading

from loadtune.system import torch_internals


def runs_step_of(thread: int) -> bool:
    """Whether this is `thread`, or one on which autograd runs backward for an accelerator."""
    return threading.get_ident() == thread or torch_internals.is_in_backward()
