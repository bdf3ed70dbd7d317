"""Tensors, and those of their subclasses that have data of their own."""

from typing import Any

import torch
from torch.nn import Parameter

from torchcairn._native.constants import Form, TensorTrait, Trait
from torchcairn._native.errors import UnsupportedError
from torchcairn._state.annexes import warn_of_unsaved
from torchcairn._state.description import Ref, StandIn
from torchcairn._state.keys import type_name_of
from torchcairn._state.kind import Kind, register
from torchcairn._state.saved import Saved
from torchcairn._state.walk import (
    PLAIN_TENSOR_TYPES,
    Assign,
    Walk,
    has_shard_fields,
    lists_its_chunks,
)


def is_wrapper_subclass(thing: Any) -> bool:
    return (
        hasattr(thing, "__tensor_flatten__")
        and not lists_its_chunks(type(getattr(thing, "_local_tensor", thing)))
        and not thing.is_nested
        and torch._C._dispatch_keys(thing).has(torch._C.DispatchKey.Python)
    )


class AnyTensor(Kind):
    """The base of the kinds for tensors."""

    def has_identity(self, thing: Any) -> bool:
        return isinstance(thing, Parameter)

    def keep_if_parameter(self, walk: Walk, thing: Any, tensor: Ref) -> Ref:
        """An object that lists a model's parameters must not be given copies of them."""
        if walk.restoring and walk.is_in_state_dict and isinstance(thing, Parameter):
            return walk.add_tensor_node(tensor, Trait.IDENTITY)
        return tensor


@register
class Tensors(AnyTensor):
    types = (torch.Tensor,)
    forms = (Form.TENSOR,)

    def takes(self, thing: Any) -> bool:
        is_sparse = thing.layout is not torch.strided and not thing.is_mkldnn
        is_composite = is_sparse or thing.is_quantized or thing.is_nested
        is_shard = has_shard_fields(thing) or lists_its_chunks(type(thing))
        return not (is_composite or is_shard or is_wrapper_subclass(thing))

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        is_subclass = type(thing) not in PLAIN_TENSOR_TYPES
        if is_subclass and torch._C._dispatch_keys(thing).has(torch._C.DispatchKey.Python):
            raise UnsupportedError(
                f"cannot checkpoint {key!r}: a {type_name_of(thing)} has no data of its own. "
                "Store the plain tensors inside it, or name them in __tensor_flatten__()"
            )
        for name in vars(thing) if is_subclass and not isinstance(thing, Parameter) else ():
            if not name.startswith("_"):
                warn_of_unsaved(walk, thing, name, key, "a tensor is stored as its elements")
        return self.keep_if_parameter(walk, thing, walk.add_tensor(thing))

    def build(self, saved: Saved) -> Any:
        return saved.tensor()


@register
class LazyTensors(AnyTensor):
    """The parameters and buffers of a lazy module that has not run."""

    types = ("torch.nn.parameter.UninitializedTensorMixin",)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        empty = torch.empty(0, dtype=thing.dtype, device=thing.device)
        tensor = walk.add_tensor(empty, TensorTrait.UNSHAPED)
        walk.stand_ins[~tensor] = StandIn(thing)
        return walk.remember(thing, tensor)
