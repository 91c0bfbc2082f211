"""`loadtune cache`: shows what a disk cache holds, or empties it."""

import argparse
import os
import sys
import time

from loadtune.cache.disk import contents
from loadtune.cache.disk.files import Shelf
from loadtune.cache.disk.folder import CacheFolder
from loadtune.records import units
from loadtune.records.errors import LoadtuneError, printable
from loadtune.records.options import CACHE_DIR_VARIABLE, cache_folder
from loadtune.report.outputs import say
from loadtune.system.local_disks import free_bytes

# For each shelf: its title, and the word for an entry.
_WORDS = {
    Shelf.DECODED: ("Decoded data", "result"),
    Shelf.COPIES: ("Copies of slow files", "block"),
    None: ("From other versions of loadtune", ""),
}


def run(options: argparse.Namespace) -> int:
    cache_dir = _existing_folder(options.folder)
    shown = printable(cache_dir)
    try:
        folder = CacheFolder(cache_dir)
        if options.clear:
            say(f"Freed {units.size(contents.clear(folder))} in {shown}.")
            return 0
        holdings = contents.holdings(folder)
    except FileNotFoundError:
        holdings = []
    except OSError as error:
        raise LoadtuneError(
            f"The disk cache in {cache_dir} cannot be used ({error.strerror}). Run this as the "
            "user whose jobs made it."
        ) from None
    held = units.size(sum(holding.size for holding in holdings)) if holdings else "no cached data"
    say(f"{shown} holds {held}. Its disk has {units.size(free_bytes(cache_dir))} free.")
    for holding in holdings:
        say(f"  {_describe(holding)}")
    return 0


def _existing_folder(given: str | None) -> str:
    if sys.platform != "linux":
        raise LoadtuneError("The disk cache needs Linux, so there is none on this system.")
    cache_dir = cache_folder(given)
    if cache_dir is None:
        raise LoadtuneError(f"Name the folder: loadtune cache FOLDER, or set {CACHE_DIR_VARIABLE}.")
    if not os.path.isdir(cache_dir):
        raise LoadtuneError(f"There is no folder {cache_dir}. Give the one that is your cache_dir.")
    return cache_dir


def _describe(holding: contents.Holding) -> str:
    title, noun = _WORDS[holding.shelf]
    amount = units.size(holding.size)
    if holding.entries is not None:
        amount += f" in {units.count(holding.entries, noun)}"
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(holding.used_ns // 10**9))
    return f"{title}: {amount}, last used {used}"
