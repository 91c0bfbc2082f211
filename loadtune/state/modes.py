"""The settings of a thread and its process that change what reading gives, such as autocast."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from loadtune.system import torch_internals

# How a message names them.
PATH = "torch's modes or the working folder"


class Modes(NamedTuple):
    """The modes at one time. The defaults are those of a new process."""

    has_grad: bool = True
    is_inference: bool = False
    autocast_dtype: torch.dtype | None = None
    default_dtype: torch.dtype = torch.float32
    # These two can only be compared: `entered` does not set them.
    function_modes: int = 0
    folder: str = ""

    @classmethod
    def now(cls) -> "Modes":
        is_cast = torch.is_autocast_enabled("cpu")
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_autocast_dtype("cpu") if is_cast else None,
            torch.get_default_dtype(),
            torch_internals.mode_depth(),
            _folder(),
        )

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Puts this thread in these modes, for the block."""
        default_dtype = torch.get_default_dtype()
        is_cast = self.autocast_dtype is not None
        torch.set_default_dtype(self.default_dtype)
        try:
            with (
                torch.inference_mode(self.is_inference),
                torch.set_grad_enabled(self.has_grad),
                torch.autocast("cpu", self.autocast_dtype or torch.bfloat16, is_cast),
            ):
                yield
        finally:
            torch.set_default_dtype(default_dtype)


def _folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""
