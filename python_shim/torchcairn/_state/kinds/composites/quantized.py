"""PyTorch's own quantized tensors."""

from typing import Any

import torch

from torchcairn._state.kind import register
from torchcairn._state.kinds.composites.base import CompositeKind
from torchcairn._state.saved import Saved
from torchcairn._upstream.tensors import empty_quantized


@register
class QuantizedTensors(CompositeKind):
    name = "quantized tensor"

    def takes(self, thing: Any) -> bool:
        return bool(thing.is_quantized)

    def parts(self, thing: Any) -> dict[str, Any]:
        integers = {"integers": thing.int_repr()}
        if thing.qscheme() == torch.per_tensor_affine:
            return integers | {"scale": thing.q_scale(), "zero_point": thing.q_zero_point()}
        return integers | {
            "scales": thing.q_per_channel_scales(),
            "zero_points": thing.q_per_channel_zero_points(),
            "axis": thing.q_per_channel_axis(),
        }

    def assemble(self, saved: Saved, outline: dict[str, Any], parts: dict[str, Any]) -> Any:
        integers = parts.pop("integers")
        tensor = empty_quantized(outline["shape"], integers, dtype=outline["dtype"], **parts)
        # Through its storage, since types of 4 and 2 bits have no other way in.
        inside = integers.new_empty(0).set_(tensor.untyped_storage())
        is_packed = integers.shape != tensor.shape
        (inside if is_packed else inside.as_strided(tensor.shape, tensor.stride())).copy_(integers)
        return tensor
