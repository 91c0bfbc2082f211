"""Each decision and its reason, at DEBUG. loadtune adds no handler but for `--verbose`."""

import logging

log = logging.getLogger("loadtune")
