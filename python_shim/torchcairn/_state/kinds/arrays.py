"""NumPy arrays. Each is stored as a tensor if its dtype allows, since it may be large."""

from typing import Any

import torch

from torchcairn._native import values
from torchcairn._native.constants import Form, Role, Trait
from torchcairn._state.description import Ref, StandIn, Target
from torchcairn._state.kind import DataKind, register
from torchcairn._state.kinds.plain import add_value
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Assign, Walk


@register
class Arrays(DataKind):
    types = ("numpy.ndarray",)
    forms = (Form.TENSOR,)
    name = "numpy.ndarray"

    def takes(self, thing: Any) -> bool:
        return values.is_plain(thing)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        is_shared = thing.flags.writeable and min(thing.strides, default=0) >= 0
        try:
            tensor = walk.add_tensor(torch.from_numpy(thing if is_shared else thing.copy()))
        except (TypeError, ValueError):
            return add_value(walk, thing, assign)
        if is_shared:
            walk.stand_ins[~tensor] = StandIn(thing)
        vertex = walk.add_tensor_vertex(
            tensor, Trait.RESIZABLE if is_shared and assign else 0, self.name
        )
        if assign is not None or not is_shared:
            walk.vertices[vertex].role = Role.FIXED if assign is None else Role.VARIABLE
        walk.vertices[vertex].target = assign and Target(thing, assign)
        return walk.remember(thing, vertex)

    def build(self, saved: Saved) -> Any:
        data = saved.tensor()  # The live array itself, if that was filled in place.
        return data.cpu().numpy() if isinstance(data, torch.Tensor) else data
