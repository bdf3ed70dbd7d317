"""An optimizer's options and slots, in the form that plugin/graph/optimizers.h takes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Parameter

from torchcairn._native.constants import Form, Role, TensorTrait, Trait, TypeName
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.optimizers.shards import as_shard, as_shards
from torchcairn._state.walk import Walk, has_shard_fields
from torchcairn._upstream.fsdp import FLAT_MARK, FLATTENED_MARK
from torchcairn._upstream.tensors import dtensor_like, local_of

Groups = Sequence[Mapping[str, Any]]


@dataclass
class Listed:
    """A parameter with the traits that plugin/graph/optimizers.h explains."""

    parameter: Any
    traits: int


def parameters_of(groups: Groups) -> list[Any]:
    return list(itertools.chain.from_iterable(group["params"] for group in groups))


def is_empty(slots: Any) -> bool:
    return isinstance(slots, dict) and not slots


def add_groups_and_slots(  # noqa: PLR0917
    walk: Walk,
    vertex: Ref,
    optimizer: Any,
    groups: Groups,
    slots: dict[Any, Any],
    key: str,
) -> None:
    """`groups` have the parameters themselves, and `slots` go by position or by a name."""
    state, listed = walk.add_vertex(Form.DICT), walk.add_vertex(Form.LIST)
    walk.link(vertex, "state", state)
    walk.link(vertex, "param_groups", listed)
    parameters = parameters_of(groups)
    are_whole = _are_whole(parameters)
    with walk.inside(state_dict=True):
        for number, group in enumerate(groups):
            group_key = join(key, f"param_groups.{number}")
            walk.link(
                listed, number, _add_group(walk, optimizer, group, group_key, are_whole=are_whole)
            )
        first_slot = len(walk.tensors)
        if not (are_whole and _add_table(walk, state, slots)):
            with walk.refusing(later=True):  # By then, slots have the keys of their parameters.
                walk.visit_children(
                    state, as_shards(walk, parameters, slots.items()), join(key, "state"), _ignore
                )
    walk.mark_tensors(first_slot, TensorTrait.STEADY)


def _are_whole(parameters: Sequence[Any]) -> bool:
    """Whether no parameter is marked as a shard, in which case its slots would be shards too."""
    if Listed in set(map(type, parameters)):
        return False
    marks = (FLAT_MARK, FLATTENED_MARK, "global_offsets", "ds_shape")
    return not any(any(map(hasattr, parameters, itertools.repeat(mark))) for mark in marks)


def _add_table(walk: Walk, state: Ref, slots: dict[Any, Any]) -> bool:
    """Adds all slots at once, if each parameter has the same simple tensors. Says if it has."""
    dicts = list(slots.values())
    if walk.receiver_depth > 0 or set(map(type, dicts)) != {dict} or walk.has_seen_any(dicts):
        return False
    names = list(dicts[0])
    if set(map(type, names)) != {str} or len(set(map(id, dicts))) < len(dicts):
        return False
    if list(itertools.chain.from_iterable(dicts)) != names * len(dicts):
        return False
    tensors = list(itertools.chain.from_iterable(map(dict.values, dicts)))
    # A restore must not take a slot that is a parameter for one of the optimizer's own.
    if walk.restoring and Parameter in set(map(type, tensors)):
        return False
    if (children := walk.add_tensors(tensors, 0)) is None:
        return False
    walk.link_many(state, slots, children)
    walk.vertices[state].type_name, walk.vertices[state].value = TypeName.TABLE, names
    return True


def template_of(groups: Groups, slots: Mapping[Any, Any]) -> dict[str, Any]:
    """`slots` go by position or by a name."""
    empty = {i: _NoSlots(it) for i, it in enumerate(parameters_of(groups)) if _is_dtensor(it)}
    return {
        "param_groups": groups,
        "state": empty | {i: it for i, it in slots.items() if not is_empty(it)},
    }


@dataclass
class _NoSlots:
    parameter: Any


@register
class _FutureSlots(Kind):
    """A new slot is sharded as its parameter is."""

    types = (_NoSlots,)

    def new_child(self, thing: _NoSlots) -> Any:
        return thing.parameter


def _is_dtensor(parameter: Any) -> bool:
    return hasattr(type(parameter), "device_mesh")


def _ignore(*_: object) -> None:
    """Parts of an optimizer are not assigned one by one, but installed together."""


def _add_group(
    walk: Walk, optimizer: Any, group: Mapping[str, Any], key: str, *, are_whole: bool
) -> Ref:
    vertex = walk.add_vertex(Form.DICT)
    for name, option in group.items():
        if name == "params":
            child = walk.add_vertex(Form.LIST)
            _add_parameters(walk, child, option, key, are_whole=are_whole)
        else:
            child = walk.visit(option, join(key, name), _ignore)
        if name == "decoupled_weight_decay" and (
            isinstance(optimizer, torch.optim.AdamW) or hasattr(optimizer, "adam_w_mode")
        ):
            walk.vertices[child].role = Role.FIXED
        walk.link(vertex, name, child)
    return vertex


def _add_parameters(
    walk: Walk, vertex: Ref, parameters: list[Any], key: str, *, are_whole: bool
) -> None:
    traits = TensorTrait.PARAMETER | TensorTrait.STEADY
    if are_whole:
        walk.parameter_keys.note_group(walk.vertices[vertex], parameters)
    if are_whole and (children := walk.add_tensors(list(parameters), traits)) is not None:
        walk.link_many(vertex, range(len(parameters)), children)
        return
    with walk.inside(state_dict=False):
        for i, parameter in enumerate(parameters):
            walk.link(vertex, i, _add_parameter(walk, parameter, f"{key}.params.{i}"))


def _add_parameter(walk: Walk, parameter: Any, key: str) -> Ref:
    traits = 0
    if isinstance(parameter, Listed):
        parameter, traits = parameter.parameter, parameter.traits
    if shard := as_shard(walk, parameter):
        parameter, traits = shard.parameter, traits | Trait.INDEPENDENT * shard.is_elsewhere
    elif walk.is_per_rank and has_shard_fields(parameter):
        parameter = parameter.detach()  # Its slots are like what this rank has of it.
    found = walk.visit_tensor(parameter, key, TensorTrait.PARAMETER | TensorTrait.STEADY)
    if found < 0 and traits:
        return walk.add_tensor_vertex(found, traits)
    if found >= 0 and walk.vertices[found].form == Form.TENSOR:
        walk.vertices[found].traits |= traits
    if found < 0 or walk.vertices[found].form != Form.COMPOSITE:
        return found
    pair = walk.add_vertex(Form.TUPLE)
    walk.link(pair, 0, walk.visit(_dense_like(parameter), key, None))
    walk.link(pair, 1, found)
    return pair


def _dense_like(tensor: Any) -> Any:
    """A dense tensor of the same shape and sharding, which takes no memory."""
    if _is_dtensor(tensor):
        local = _dense_like(local_of(tensor))
        return dtensor_like(tensor, local, tensor.placements, tensor.shape, tensor.stride())
    element = torch.empty((), dtype=tensor.dtype, device=tensor.device)
    return element if tensor.is_nested else element.expand(tensor.shape)
