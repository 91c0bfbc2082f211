"""Converts a model's tensors to `channels_last`."""

import torch


def to_convert(model: torch.nn.Module) -> list[torch.Tensor]:
    """The parameters and buffers that `channels_last` would lay out differently."""
    return list(filter(_needs_converting, (*model.parameters(), *model.buffers())))


def _needs_converting(tensor: torch.Tensor) -> bool:
    # `Module.to` would refuse the five dimensions of a 3-D convolution.
    if tensor.layout != torch.strided or tensor.ndim != 4:
        return False
    return tensor.stride() != converted(tensor, "meta").stride()


def converted(tensor: torch.Tensor, device: str | None = None) -> torch.Tensor:
    """A copy of the tensor in `channels_last`. On the meta device, it has only the layout."""
    twin = torch.empty_like(tensor.data, device=device, memory_format=torch.channels_last)
    return twin if device == "meta" else twin.copy_(tensor.data)


def convert_in_place(model: torch.nn.Module) -> None:
    """Converts the model. Its parameters stay the same objects, which an optimizer holds."""
    for tensor in to_convert(model):
        tensor.data = converted(tensor)
        if tensor.is_leaf and tensor.grad is not None:
            tensor.grad = converted(tensor.grad)
