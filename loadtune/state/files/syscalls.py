"""Linux's numbers for the system calls that change files."""

import os

# For each call: what it does, then its number on x86-64 and on AArch64, which lacks the old ones.
# The names that end in "at" take a folder's descriptor before each path.
_CALLS = {
    "open": ("open", 2, None),
    "openat": ("open", 257, 56),
    "creat": ("create", 85, None),
    "mkdir": ("make", 83, None),
    "mkdirat": ("make", 258, 34),
    "link": ("link", 86, None),
    "linkat": ("link", 265, 37),
    "symlink": ("symlink", 88, None),
    "symlinkat": ("symlink", 266, 36),
    "unlink": ("delete", 87, None),
    "rmdir": ("delete", 84, None),
    "unlinkat": ("delete", 263, 35),
    "rename": ("rename", 82, None),
    "renameat": ("rename", 264, 38),
    "renameat2": ("rename", 316, 276),
    "truncate": ("change", 76, 45),
    "chmod": ("change", 90, None),
    "fchmodat": ("change", 268, 53),
    "utimensat": ("change", 280, 88),
    "pwrite64": ("overwrite", 18, 68),
    "pwritev": ("overwrite", 296, 70),
    "pwritev2": ("overwrite", 328, 287),
    "write": ("write", 1, 64),
    "writev": ("write", 20, 66),
    "ftruncate": ("truncate", 77, 46),
    "openat2": ("unsupported", 437, 437),
}
# For each machine: its column above, its number in a filter, and the number of `seccomp` itself.
_MACHINES = {"x86_64": (1, 0xC000003E, 317), "aarch64": (2, 0xC00000B7, 277)}


class Syscalls:
    """The numbers on this machine. Raises KeyError on one that is not listed."""

    def __init__(self) -> None:
        column, self.architecture, self.seccomp = _MACHINES[os.uname().machine]
        # By number: what the call does, and whether it takes a folder's descriptor.
        self.kinds: dict[int, tuple[str, bool]] = {}
        for name, row in _CALLS.items():
            number = row[column]
            if isinstance(number, int):
                has_folder = name != "creat" and name.rstrip("2").endswith("at")
                self.kinds[number] = row[0], has_folder
