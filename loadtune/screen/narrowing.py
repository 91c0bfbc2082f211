"""Narrows a search space by what the screen and the first batch showed."""

from dataclasses import replace
from typing import Any

import torch

from loadtune.records.findings import finding
from loadtune.records.hazard import Hazard
from loadtune.screen.evidence import Verdict
from loadtune.screen.summary import bytes_of, differing, shapes_of, summarise, tensors_in
from loadtune.search.space import Space
from loadtune.system import devices, torch_internals


def note_verdict(space: Space, verdict: Verdict) -> None:
    space.hazards += verdict.hazards
    space.dataset_bytes, space.measured_worker_bytes = verdict.python_bytes, verdict.worker_bytes


def note_batch(space: Space, batch: Any, device: torch.device | None) -> None:
    tensors = tensors_in(batch)
    space.work = replace(
        space.work,
        shapes=shapes_of(batch),
        batch_bytes=bytes_of(batch),
        float_images=any(map(_looks_like_float_images, tensors)),
    )
    space.batch_tensors = len(tensors)
    if space.levers.pin_memory and (hazard := pinning_hazard(batch, device)):
        space.hazards.append(hazard)


def _looks_like_float_images(tensor: torch.Tensor) -> bool:
    """Three colour channels, first or last. One channel could as well be a spectrogram."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    is_float = is_dense and tensor.is_floating_point()
    return is_float and tensor.ndim == 4 and 3 in (tensor.shape[1], tensor.shape[3])


def pinning_hazard(batch: Any, device: torch.device | None) -> Hazard | None:
    try:
        with devices.selected(device):
            changed = differing(summarise(batch), summarise(torch_internals.pin_batch(batch)))
        trouble = f"changes the batch at {min(changed) or 'its top level'}" if changed else None
    except Exception as error:
        trouble = f"fails with {type(error).__name__}"
    if trouble is None:
        return None
    return Hazard(finding("batch-changes", f"Pinning {trouble}."), pin_memory=False, harmful=False)
