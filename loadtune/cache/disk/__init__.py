"""The disk cache: bytes by name, in a folder that jobs share and that outlives them.

No process waits for another. Each appends to a file of its own, and the index is only a hint:
what it leads to counts once its name and checksum are right. docs/format.md has the layout.
"""
