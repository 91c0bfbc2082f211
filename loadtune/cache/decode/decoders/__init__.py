"""The decoders whose results are remembered: one file for each library.

No file imports its library: `install` is given the module, once the user has imported it.
To add a library, write such a file and list it here.
"""

import contextlib
from collections.abc import Mapping
from types import ModuleType

from loadtune.cache.decode.decoders import (
    nibabel,
    npz,
    opencv,
    pillow,
    pillow_tiff,
    pillow_webp,
    soundfile,
    torchvision_io,
)

_DECODERS = (pillow, pillow_tiff, pillow_webp, opencv, torchvision_io, soundfile, npz, nibabel)
# Each is also the name of the module that must have been imported.
NAMES = tuple(decoder.MODULE for decoder in _DECODERS)
# By name, a pattern for the file of the decoder's compiled code. None if any build gives the same.
SHARED_OBJECTS: dict[str, str | None] = {each.MODULE: each.SHARED_OBJECT for each in _DECODERS}

_patched: set[str] = set()


def patch_imported(modules: Mapping[str, ModuleType]) -> None:
    """Patches each library that is among `modules`, once."""
    for decoder in _DECODERS:
        module = modules.get(decoder.MODULE)
        if module is None or decoder.MODULE in _patched or _is_being_imported(module):
            continue
        _patched.add(decoder.MODULE)
        # A version that lacks what is patched, or a mock of the library, is left as it is.
        with contextlib.suppress(AttributeError, ImportError, KeyError, TypeError):
            decoder.install(module)


def _is_being_imported(module: ModuleType) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False) is True
