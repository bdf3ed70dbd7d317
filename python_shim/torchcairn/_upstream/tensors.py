"""What PyTorch can do with a tensor only under a private name."""

from typing import Any

import torch


def dispatches_in_python(tensor: torch.Tensor) -> bool:
    """Whether its class has a __torch_dispatch__(), and so perhaps no data of its own."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def overlaps_itself(tensor: torch.Tensor) -> bool:
    return torch._debug_has_internal_overlap(tensor) == 1


def swap_if_unshared(live: torch.Tensor, twin: torch.Tensor) -> bool:
    """swap_tensors() would refuse weak references, such as an LSTM's, though these stay good."""
    is_unshared: bool = live._use_count() == 1  # type: ignore[attr-defined]
    if is_unshared:
        torch._C._swap_tensor_impl(live, twin)
    return is_unshared


def parameter_like(parameter: torch.Tensor, data: torch.Tensor) -> Any:
    """Of the same class, whose constructor is not called."""
    return torch.Tensor._make_subclass(type(parameter), data, parameter.requires_grad)


def strided_nested(values: torch.Tensor, *geometry: torch.Tensor) -> torch.Tensor:
    return torch._nested_view_from_buffer(values, *geometry)


def empty_quantized(shape: list[int], integers: torch.Tensor, **quantizer: Any) -> Any:
    """On the device and in the memory format of `integers`."""
    from torch._prims_common import suggest_memory_format  # noqa: PLC0415

    is_whole = "scale" in quantizer
    make: Any = (
        torch._empty_affine_quantized if is_whole else torch._empty_per_channel_affine_quantized
    )
    order = suggest_memory_format(integers)
    return make(shape, device=integers.device, memory_format=order, **quantizer)
