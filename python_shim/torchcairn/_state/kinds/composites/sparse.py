"""Sparse tensors of every layout. The number of their elements may change."""

from typing import Any

import torch

from torchcairn._state.kind import register
from torchcairn._state.kinds.composites.base import CompositeKind
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Walk
from torchcairn._upstream.tensors import uncoalesced_parts

_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_INDICES = {
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}
_LAYOUTS = {str(layout): layout for layout in (torch.sparse_coo, *_INDICES)}


@register
class SparseTensors(CompositeKind):
    name = "sparse tensor"

    def takes(self, thing: Any) -> bool:
        return thing.is_sparse or thing.layout in _INDICES

    def outline(self, walk: Walk, thing: Any) -> dict[str, Any]:
        return {"format": str(thing.layout), **super().outline(walk, thing)}

    def parts(self, thing: Any) -> dict[str, Any]:
        thing = thing.detach()
        if thing.is_sparse:  # Coalescing would change the order in which its values add up.
            return uncoalesced_parts(thing) | {"is_coalesced": thing.is_coalesced()}
        return {name: getattr(thing, name)() for name in (*_INDICES[thing.layout], "values")}

    def assemble(self, saved: Saved, outline: dict[str, Any], parts: dict[str, Any]) -> Any:
        layout, values = _LAYOUTS[outline["format"]], parts["values"]
        # PyTorch makes and uses tensors that its own checks would refuse, such as unsorted ones.
        options: dict[str, Any] = {"device": values.device, "check_invariants": False}
        if layout is torch.sparse_coo:
            options["is_coalesced"] = parts["is_coalesced"]
            return torch.sparse_coo_tensor(parts["indices"], values, outline["shape"], **options)
        compressed, plain = (parts[name] for name in _INDICES[layout])
        return torch.sparse_compressed_tensor(
            compressed, plain, values, outline["shape"], layout=layout, **options
        )
