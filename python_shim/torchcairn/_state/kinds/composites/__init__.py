"""Tensors that are stored as their parts."""

from torchcairn._state.kinds.composites import nested, packed, quantized, sparse, subclasses

__all__ = ["nested", "packed", "quantized", "sparse", "subclasses"]
