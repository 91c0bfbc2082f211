"""Compiled versions of the slowest library calls of a dataset, with identical output.

A kernel is compared with the installed library before use, and on some real calls. After any
difference or failure, the library's own call runs. No library is imported on the user's behalf.

`pillow/` and `torchvision/` hold the kernels, each a subclass of `Kernel`. A kernel describes its
machine code through `code.py`, `compiler.py` compiles that, and `gate.py` decides when it runs.
"""

from collections.abc import Callable, Collection
from functools import partial

from loadtune.kernels.gate import Gate
from loadtune.kernels.kernel import Kernel
from loadtune.kernels.pillow.blend import Blend
from loadtune.kernels.pillow.convert import Convert
from loadtune.kernels.pillow.filter_3x3 import Filter3x3
from loadtune.kernels.pillow.gaussian_blur import GaussianBlur
from loadtune.kernels.pillow.resize import Resize
from loadtune.kernels.pillow.to_bytes import ToBytes
from loadtune.kernels.pillow.warp import Warp
from loadtune.kernels.torchvision.blend import Brightness, Contrast, Saturation
from loadtune.kernels.torchvision.blur import TensorBlur
from loadtune.kernels.torchvision.hue import Hue
from loadtune.kernels.torchvision.normalize import Normalize, NormalizeV2
from loadtune.kernels.torchvision.to_dtype import ToDtype
from loadtune.kernels.torchvision.to_tensor import ToTensor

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
    """Names the kernels that have had a call they could take in this process, compiled or not."""
    return {gate.kernel.name for gate in _gates if gate.is_called and not gate.is_disabled}


def usage() -> dict[str, int]:
    """Counts the calls that each kernel has served in this process, if it has served any."""
    return {gate.kernel.name: gate.calls_served for gate in _gates if gate.calls_served}
