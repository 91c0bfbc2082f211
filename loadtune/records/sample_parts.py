"""Tells which parts of making a sample the chosen settings still run in every epoch."""

from collections.abc import Iterator, Mapping

from loadtune.records.config import Config
from loadtune.records.record import Savings

# The names of the parts that are not transforms. Saved results hold them.
READING = "reading (waiting on storage)"
DECODING = "decoding and other dataset code"
COLLATING = "collating"


def are_all_skipped(config: Config) -> bool:
    """Whether a batch is made by indexing tensors, with none of the dataset's own code."""
    return config.gather or config.resident


def is_cached(part: str, config: Config, savings: Savings | None) -> bool:
    """Whether a sample that comes from the sample cache skips this part."""
    if not config.sample_cache or savings is None:
        return False
    return fits_the_cache(part, savings)


def fits_the_cache(part: str, savings: Savings) -> bool:
    """Whether this part comes before the first random transform."""
    if savings.hit is None or part == COLLATING:
        return False
    if savings.is_whole or part in (READING, DECODING):
        return True
    cuts = savings.lessons.cuts
    return part in _steps_before(cuts) and part not in _steps_from(cuts)


def is_on_device(part: str, config: Config, savings: Savings | None) -> bool:
    """Whether `finish_on_device` has taken this part out of the workers."""
    if not config.finish_on_device or savings is None:
        return False
    return part in _steps_from(savings.lessons.tails)


def _steps_before(positions: Mapping[str, int]) -> set[str]:
    return {name for names, position in _chains(positions) for name in names[:position]}


def _steps_from(positions: Mapping[str, int]) -> set[str]:
    return {name for names, position in _chains(positions) for name in names[position:]}


def _chains(positions: Mapping[str, int]) -> Iterator[tuple[list[str], int]]:
    """Splits each key of `Lessons`, such as "Resize, Photos.flip", into the names of parts."""
    for signature, position in positions.items():
        steps = signature.removesuffix("(...)").split(", ")
        yield [step.rpartition(".")[2] for step in steps], position
