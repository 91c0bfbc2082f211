"""The command line's exit codes, other than 0."""

NOT_SAFE = 1
BAD_INPUT = 2
COULD_NOT_TELL = 3
INTERRUPTED = 130
