"""Which of a model's tensors `channels_last` changes."""

import torch


def to_convert(model: torch.nn.Module) -> list[torch.Tensor]:
    """`Module.to` would refuse the five dimensions of a 3-D convolution."""
    dense = (t for t in (*model.parameters(), *model.buffers()) if t.layout == torch.strided)
    return [t for t in dense if t.ndim == 4 and t.stride() != converted(t, "meta").stride()]


def converted(tensor: torch.Tensor, device: str | None = None) -> torch.Tensor:
    twin = torch.empty_like(tensor.data, device=device, memory_format=torch.channels_last)
    return twin if device == "meta" else twin.copy_(tensor.data)


def convert_in_place(model: torch.nn.Module) -> None:
    """The parameters stay the same objects, so an optimizer still holds them."""
    for tensor in to_convert(model):
        tensor.data = converted(tensor)
        if tensor.is_leaf and tensor.grad is not None:
            tensor.grad = converted(tensor.grad)
