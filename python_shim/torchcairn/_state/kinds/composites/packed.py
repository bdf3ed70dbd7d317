"""The packed weights of torch.ao's recurrent modules, which are objects of C++ classes."""

from typing import Any

import torch

from torchcairn._native.errors import UnsupportedError
from torchcairn._state.kind import RebuiltKind, register
from torchcairn._upstream.tensors import script_class_of

_CLASSES = {
    f"__torch__.torch.classes.{name}"
    for name in (
        "rnn.CellParamsBase",
        "sparse.LinearPackedParamsBase",
        *(f"quantized.{it}PackedParamsBase" for it in ("Linear", "Conv2d", "Conv3d", "Embedding")),
    )
}


@register
class PackedWeights(RebuiltKind):
    types = (torch.ScriptObject,)
    name = "packed weights"

    def takes(self, thing: Any) -> bool:
        return script_class_of(thing) in _CLASSES

    def children(self, thing: Any) -> dict[str, Any]:
        return dict(zip(("state", "class"), thing.__getstate__(), strict=True))

    def rebuild(self, children: dict[str, Any]) -> Any:
        if children["class"] not in _CLASSES:
            raise UnsupportedError(f"{children['class']!r} is no class of packed weights")
        packed: Any = torch.ScriptObject.__new__(torch.ScriptObject)
        packed.__setstate__((children["state"], children["class"]))
        return packed
