"""How a loader warns of a finding while it runs."""

import warnings

from loadtune.records.findings import Finding


def warn_of(cause: Finding, consequence: str) -> None:
    warnings.warn(f"loadtune: {cause.message} {consequence} {cause.advice}", stacklevel=2)
