"""Narrows a search space by what the screen and the first batch showed."""

from dataclasses import replace
from typing import Any

import torch

from loadtune.pipeline.nested import tensors_in
from loadtune.records.findings import Hazard
from loadtune.screen.checks.verdict import Verdict
from loadtune.search.space import Space
from loadtune.state.values.summary import bytes_of, shapes_of


def note_verdict(space: Space, verdict: Verdict) -> None:
    """Rules out the verdict's hazards, and passes on what the screen measured."""
    space.rule_out(*verdict.hazards)
    if verdict.same_seed is not None:
        # The draws then depend on the count of workers.
        own = space.baseline.num_workers
        space.rule_out(
            Hazard(
                verdict.same_seed,
                min_workers=own,
                max_workers=own,
                rules_out=("threads",),
                harmful=False,
            )
        )
    if verdict.traits.has_transform_generators:
        space.withdraw("threads")
    space.update_facts(
        savings=verdict.savings,
        dataset_bytes=verdict.costs.python_bytes,
        worker_bytes=verdict.costs.worker_bytes,
    )


def note_batch(space: Space, batch: Any) -> None:
    """Passes on the shapes and the size of a real batch."""
    tensors = tensors_in(batch)
    work = replace(
        space.work,
        shapes=shapes_of(batch),
        batch_bytes=bytes_of(batch),
        float_images=any(map(_looks_like_float_images, tensors)),
    )
    space.set_work(work)
    space.update_facts(batch_tensors=len(tensors))


def _looks_like_float_images(tensor: torch.Tensor) -> bool:
    """Whether this is a float batch with three channels. One could as well be a spectrogram."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    is_float = is_dense and tensor.is_floating_point()
    return is_float and tensor.ndim == 4 and 3 in (tensor.shape[1], tensor.shape[3])
