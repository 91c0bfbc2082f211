"""Tells builds of a library apart. Two with one version number may decode a file differently."""

import ctypes
import os
import re
from bisect import bisect_right
from functools import cache
from pathlib import Path

import xxhash

from loadtune.state.files import audit
from loadtune.state.files.policy import stat_file
from loadtune.system.machine import cpu_name

# A function of each codec, which leads to the shared object that a library takes that codec from.
_CODEC_FUNCTIONS = (
    *("jpeg_read_header", "png_read_info", "inflate", "TIFFOpen", "WebPDecode", "WebPDemuxGetI"),
    *("opj_decode", "avifDecoderCreate", "dav1d_open", "aom_codec_decode", "JxlDecoderCreate"),
    *("FLAC__stream_decoder_new", "vorbis_synthesis", "opus_decode", "mpg123_read"),
    # `cv::imread`, which is in a file of its own where OpenCV is not from a wheel.
    "_ZN2cv6imreadERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEi",
)
# The environment variables that choose a codec's code.
_VARIABLES = ("JSIMD_", "OPENCV_", "LD_PRELOAD")


@cache
def build_of(shared_object: str | None) -> bytes | None:
    """A digest of the loaded code whose file's name starts as the pattern `shared_object` says.

    With no pattern it is empty, for a format whose standard leaves one result. It is None where
    the build cannot be told, as when its files have been replaced since they were loaded.
    """
    if shared_object is None:
        return b""
    try:
        with audit.muted():
            files = [(path, *_size_and_time(path)) for path in _files_of(shared_object)]
            cpu = cpu_name()
    except OSError:
        return None
    names = sorted(name for name in os.environ if name.startswith(_VARIABLES))
    facts = files, cpu, [(name, os.environ[name]) for name in names]
    return xxhash.xxh3_128_digest(ascii(facts).encode()) if files else None


def _files_of(shared_object: str) -> list[str]:
    """The paths of the shared objects that match, and of the codecs that those use."""
    starts, paths = _mapped_files()
    found = {path for path in set(paths) if re.match(shared_object, os.path.basename(path))}
    for path in list(found):
        library = ctypes.CDLL(path, os.RTLD_NOLOAD)
        for name in _CODEC_FUNCTIONS:
            if hasattr(library, name):
                address = ctypes.cast(library[name], ctypes.c_void_p).value or 0
                found.add(paths[bisect_right(starts, address) - 1])
    return sorted(found)


def _mapped_files() -> tuple[list[int], list[str]]:
    """The addresses at which this process has files mapped, in order, and their paths."""
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    mapped = [line for line in lines if "/" in line]
    starts = [int(line.partition("-")[0], 16) for line in mapped]
    return starts, [line[line.index("/") :] for line in mapped]


def _size_and_time(path: str) -> tuple[int, int]:
    status = stat_file(path)
    return status.st_size, status.st_mtime_ns
