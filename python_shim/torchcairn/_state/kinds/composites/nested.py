"""Nested tensors. The number and the sizes of their members may change."""

from typing import Any

import torch

from torchcairn._state.kind import register
from torchcairn._state.kinds.composites.base import CompositeKind
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Walk
from torchcairn._upstream.tensors import nested_parts, strided_nested


@register
class NestedTensors(CompositeKind):
    name = "nested tensor"

    def takes(self, thing: Any) -> bool:
        return bool(thing.is_nested)

    def outline(self, walk: Walk, thing: Any) -> dict[str, Any]:
        return {"format": str(thing.layout), "dtype": thing.dtype}

    def parts(self, thing: Any) -> dict[str, Any]:
        return nested_parts(thing)

    def assemble(self, saved: Saved, outline: dict[str, Any], parts: dict[str, Any]) -> Any:
        if outline["format"] == str(torch.jagged):
            return torch.nested.nested_tensor_from_jagged(**parts).detach()
        geometry = (parts[name].cpu() for name in ("sizes", "strides", "offsets"))
        return strided_nested(parts["values"], *geometry).detach()
