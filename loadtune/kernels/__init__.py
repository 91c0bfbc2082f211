"""Compiled versions of the dearest library calls of a dataset, with identical output.

A kernel is compared with the installed library before use, and on some real calls. After any
difference or failure, the library's own call runs. No library is imported on the user's behalf.
"""

from collections.abc import Callable, Collection
from functools import partial

from loadtune.kernels.blend import Blend
from loadtune.kernels.convert import Convert
from loadtune.kernels.filter_3x3 import Filter3x3
from loadtune.kernels.gate import Gate
from loadtune.kernels.gaussian_blur import GaussianBlur
from loadtune.kernels.kernel import Kernel
from loadtune.kernels.normalize import Normalize, NormalizeV2
from loadtune.kernels.resize import Resize
from loadtune.kernels.tensor_blend import Brightness, Contrast, Saturation
from loadtune.kernels.tensor_blur import TensorBlur
from loadtune.kernels.tensor_hue import Hue
from loadtune.kernels.to_bytes import ToBytes
from loadtune.kernels.to_dtype import ToDtype
from loadtune.kernels.to_tensor import ToTensor
from loadtune.kernels.warp import Warp

__all__ = ["NAMES", "called", "install", "prepare", "usage"]

KERNELS: tuple[type[Kernel], ...] = (
    Resize,
    Warp,
    Convert,
    Blend,
    Filter3x3,
    GaussianBlur,
    ToBytes,
    ToTensor,
    ToDtype,
    Normalize,
    NormalizeV2,
    TensorBlur,
    Brightness,
    Contrast,
    Saturation,
    Hue,
)
NAMES = tuple(kernel.name for kernel in KERNELS)

_gates = [Gate(kernel()) for kernel in KERNELS]


def install(on_wanted: Callable[[str], None] = lambda name: None) -> None:
    """Patches the calls of the libraries that are loaded. For workers only; may be repeated.

    A kernel is compiled once the library's call has taken as long as that will. It then calls
    `on_wanted` with its name, if it has passed its check.
    """
    for gate in _gates:
        gate.install(partial(on_wanted, gate.kernel.name))


def prepare(names: Collection[str] | None = None) -> None:
    """Compiles and checks these kernels now, or all of the loaded libraries. Patches nothing."""
    for gate in _gates:
        if names is None or gate.kernel.name in names:
            gate.prepare()


def called() -> set[str]:
    """The kernels that have had a call they could take in this process, compiled or not."""
    return {gate.kernel.name for gate in _gates if gate.is_called and gate.off_because is None}


def usage() -> dict[str, int]:
    """How many calls each kernel has served in this process. Those with none are left out."""
    return {gate.kernel.name: gate.calls_served for gate in _gates if gate.calls_served}
