"""Tensors, and those of their subclasses that have data of their own."""

import functools
from typing import Any

import torch
from torch.nn import Parameter

from torchcairn._native import values
from torchcairn._native.constants import Form, TensorTrait, Trait
from torchcairn._native.errors import MismatchError, UnsupportedError
from torchcairn._state.allocation import materialise
from torchcairn._state.annexes import is_of_the_process
from torchcairn._state.description import Ref, StandIn, Target
from torchcairn._state.keys import join, type_name_of
from torchcairn._state.kind import Kind, register
from torchcairn._state.known import way_out
from torchcairn._state.saved import Saved, learning_like
from torchcairn._state.walk import (
    ORDINARY_TENSOR_TYPES,
    Assign,
    Walk,
    has_shard_fields,
    is_placeholder,
    lists_its_boxes,
    placeholder_refusal,
)
from torchcairn._upstream.tensors import dispatches_in_python, local_or_whole

# These start the stored type name of a leaf that requires gradients.
_PARAMETER, _LEARNT = "learnt parameter ", "learnt tensor "


def is_wrapper_subclass(thing: Any) -> bool:
    return (
        hasattr(thing, "__tensor_flatten__")
        and not lists_its_boxes(type(local_or_whole(thing)))
        and not thing.is_nested
        and dispatches_in_python(thing)
    )


class AnyTensor(Kind):
    """The base of the kinds for tensors."""

    def has_identity(self, thing: Any) -> bool:
        return isinstance(thing, Parameter)

    def keep_if_parameter(self, walk: Walk, thing: Any, tensor: Ref) -> Ref:
        """An object that lists a model's parameters must not be given copies of them."""
        if walk.restoring and walk.is_in_state_dict and isinstance(thing, Parameter):
            return walk.add_tensor_vertex(tensor, Trait.IDENTITY)
        return tensor


@register
class Tensors(AnyTensor):
    types = (torch.Tensor,)
    forms = (Form.TENSOR,)

    def __init__(self) -> None:
        self._learning: dict[int, Any] = {}  # By the id of the tensor that was read, to keep ties.

    def takes(self, thing: Any) -> bool:
        is_sparse = thing.layout is not torch.strided and not thing.is_mkldnn
        is_composite = is_sparse or thing.is_quantized or thing.is_nested
        is_shard = has_shard_fields(thing) or lists_its_boxes(type(thing))
        return not (is_composite or is_shard or is_wrapper_subclass(thing))

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        is_subclass = type(thing) not in ORDINARY_TENSOR_TYPES
        if is_subclass and dispatches_in_python(thing):
            raise UnsupportedError(
                f"cannot checkpoint {key!r}: a {type_name_of(thing)} has no data of its own. "
                "Store the ordinary tensors inside it, or name them in __tensor_flatten__()"
            )
        if is_placeholder(thing):
            raise placeholder_refusal(key)
        tensor = walk.add_tensor(thing)
        if not is_subclass:
            return mark_if_learnt(walk, thing, self.keep_if_parameter(walk, thing, tensor))
        vertex = self.keep_if_parameter(walk, thing, tensor)
        if vertex < 0:
            vertex = walk.add_tensor_vertex(tensor)
        own = walk.vertices[vertex]
        own.type_name = _learnt_mark(walk, thing) + type_name_of(thing)
        own.value = _attributes_of(walk, thing, key)
        own.traits |= Trait.OPEN
        own.target = Target(None, functools.partial(_take, thing), is_value=False)
        return vertex

    def build_like(self, saved: Saved) -> Any:
        template = saved.template
        is_alike = saved.vertex.form == Form.TENSOR and _class_of(saved) == type_name_of(template)
        if not is_alike or type(template) in ORDINARY_TENSOR_TYPES:
            return NotImplemented
        tensor = saved.tensor()
        if tensor is not template:  # Others may have been given the same one.
            is_parameter = isinstance(template, Parameter)
            tensor = tensor.detach() if is_parameter else tensor.as_subclass(type(template))
            vars(tensor).update({} if is_parameter else vars(template))
        vars(tensor).update(saved.vertex.value or {})
        return tensor

    def build(self, saved: Saved) -> Any:
        if saved.vertex.value and saved.is_for_restore and saved.template is None:
            raise MismatchError(way_out(_class_of(saved)).partition(", or")[0])
        tensor, name = saved.tensor(), saved.vertex.type_name
        if isinstance(saved.template, torch.Tensor):
            return learning_like(tensor, saved.template)
        is_learnt = saved.is_for_restore and name.startswith((_PARAMETER, _LEARNT))
        if not is_learnt or tensor.requires_grad:
            return tensor
        new = Parameter(tensor) if name.startswith(_PARAMETER) else tensor.detach().requires_grad_()
        return self._learning.setdefault(id(tensor), new)


def _learnt_mark(walk: Walk, tensor: Any) -> str:
    if walk.restoring or not (tensor.requires_grad and tensor.is_leaf):
        return ""
    return _PARAMETER if isinstance(tensor, Parameter) else _LEARNT


def mark_if_learnt(walk: Walk, tensor: Any, ref: Ref) -> Ref:
    """So that a restore without a live tensor in its place gives one that goes on learning."""
    mark = _learnt_mark(walk, tensor)
    return walk.add_tensor_vertex(ref, 0, mark + type_name_of(tensor)) if mark else ref


def _class_of(saved: Saved) -> str:
    return saved.vertex.type_name.removeprefix(_PARAMETER).removeprefix(_LEARNT)


def _attributes_of(walk: Walk, tensor: Any, key: str) -> dict[str, Any]:
    """A subclass's attributes. Flags such as _is_param are what libraries put on any tensor."""
    attributes = {}
    for name, it in vars(tensor).items():
        if name.startswith(("__", "_is_")) or callable(it) or is_of_the_process(it):
            continue
        if values.is_plain(it):
            attributes[name] = it
        elif not (walk.is_in_own_state_dict and isinstance(tensor, Parameter)):
            raise UnsupportedError(
                f"cannot checkpoint {join(key, name)!r}: only plain values are stored among the "
                f"attributes of a tensor, and this is a {type_name_of(it)}. Keep it beside the "
                f"tensor, or call torchcairn.register({type(tensor).__name__}, get_state=...)"
            )
    if walk.restoring:
        walk.known.note_enums_in(attributes)
    return attributes


def _take(live: Any, result: Any) -> None:
    """A result is either the attributes of `live`, or its memory if it has none."""
    if isinstance(result, dict):
        vars(live).update(result)
    else:
        materialise(live, result)


@register
class LazyTensors(AnyTensor):
    """The parameters and buffers of a lazy module that has not run."""

    types = ("torch.nn.parameter.UninitializedTensorMixin",)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        empty = torch.empty(0, dtype=thing.dtype, device=thing.device)
        tensor = walk.add_tensor(empty, TensorTrait.UNSHAPED)
        walk.stand_ins[~tensor] = StandIn(thing)
        return walk.remember(thing, tensor)
