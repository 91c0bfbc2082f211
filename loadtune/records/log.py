"""The logger, which gets each decision and its reason at DEBUG. `--verbose` adds a handler."""

import logging

log = logging.getLogger("loadtune")
