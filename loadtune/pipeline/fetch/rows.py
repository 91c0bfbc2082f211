"""A batch of plain tensors in one indexing operation."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from loadtune.pipeline.fetch.map_style import Fetcher
from loadtune.pipeline.keys import Request
from loadtune.system.accelerator import devices


class RowFetcher(Fetcher):
    """Makes the batch that `default_collate` would."""

    runs_user_code = False

    def take_rows(self, tensors: Sequence[torch.Tensor], rows: torch.Tensor) -> list[torch.Tensor]:
        places = {tensor.device for tensor in tensors}
        # A row that is out of range would end a GPU's context, so the host looks first.
        if places != {devices.CPU} and not _are_in_range(rows, tensors):
            raise IndexError("a row is out of range")
        rows_on = {device: _moved(rows, device) for device in places}
        return [tensor.index_select(0, rows_on[tensor.device]) for tensor in tensors]

    def _batch(self, request: Request) -> Any:
        dataset = self.source.dataset
        keys = request.keys
        # Keys that are not plain rows are read the usual way, and raise the usual errors.
        with suppress(IndexError, TypeError, ValueError, RuntimeError):
            while isinstance(dataset, torch.utils.data.Subset):
                indices: Any = dataset.indices
                is_array = isinstance(indices, torch.Tensor | np.ndarray)
                keys = np.asarray(indices)[_rows(keys)] if is_array else [indices[k] for k in keys]
                dataset = dataset.dataset
            return self.take_rows(dataset.tensors, torch.from_numpy(_rows(keys)))
        return super()._batch(request)


def _are_in_range(rows: torch.Tensor, tensors: Sequence[torch.Tensor]) -> bool:
    numbers = rows.numpy()
    return numbers.min() >= 0 and numbers.max() < min(map(len, tensors))


def _moved(rows: torch.Tensor, device: torch.device) -> torch.Tensor:
    if not devices.can_pin(device):
        return rows.to(device)
    with devices.selected(device):
        # From pageable memory, the copy would make the host wait for every queued step.
        return rows.pin_memory().to(device, non_blocking=True)


def _rows(keys: Any) -> Any:
    rows = np.asarray(keys)
    if rows.ndim != 1 or rows.dtype.kind != "i":
        raise TypeError("not a list of row numbers")
    return rows.astype(np.int64, copy=False)
