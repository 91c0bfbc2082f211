"""The errors of data that gives no good batch."""

from typing import Any

from loadtune.pipeline.source import Source
from loadtune.records.errors import LoadtuneError, describe_error
from loadtune.system.process.failures import Failure


class BatchFailed(Exception):
    """The dataset raised for `keys`."""

    def __init__(self, failure: Failure, keys: Any) -> None:
        super().__init__(str(failure))
        self.failure = failure
        self.keys = keys


def no_batch_error(source: Source) -> LoadtuneError:
    if source.drop_last:
        return LoadtuneError(
            f"There are fewer samples than batch_size={source.batch_size}, so drop_last=True "
            "leaves no batch. Lower batch_size or set drop_last=False."
        )
    return LoadtuneError("The dataset is empty: it gives no batch. Check its path and sampler.")


def unreadable_error(error: Exception) -> LoadtuneError:
    return LoadtuneError(f"The dataset could not be read: {describe_error(error).rstrip('.')}.")
