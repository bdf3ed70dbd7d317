"""Sharded tensors other than DTensors."""

from torchcairn._state.kinds.shards import by_hand, parts, self_describing

__all__ = ["by_hand", "parts", "self_describing"]
