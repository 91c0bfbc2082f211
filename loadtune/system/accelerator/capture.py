"""Keeps a thread that pins batches from spoiling a CUDA graph that the loop is capturing."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

# CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, in cuda.h. torch has no call that sets it for a thread.
_THREAD_LOCAL = 1


@cache
def cuda_driver() -> ctypes.CDLL | None:
    """NVIDIA's driver library, or None where torch does not use it."""
    if torch.version.cuda is None:
        return None
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


@contextmanager
def other_captures_ignored() -> Iterator[None]:
    """Lets this thread pin memory while another captures a CUDA graph.

    By default, an allocation of pinned memory on any thread ends a capture with an error.
    """
    if (driver := cuda_driver()) is None:
        yield
        return
    mode = ctypes.pointer(ctypes.c_int(_THREAD_LOCAL))
    driver.cuThreadExchangeStreamCaptureMode(mode)
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)
