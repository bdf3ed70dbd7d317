"""Optimizers, in the form that plugin/graph/optimizers.h takes."""

import functools
from typing import Any

import torch
from torch.optim import Optimizer

from torchcairn._native.calls import logger
from torchcairn._native.constants import Form, TensorTrait, Trait
from torchcairn._native.errors import UnsupportedError
from torchcairn._state.description import Ref, Target
from torchcairn._state.keys import join
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.stateful import AnyStateful
from torchcairn._state.walk import Assign, Walk

_HOOKS = [
    f"_optimizer_{method}_{when}_hooks"
    for method in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
]


def _is_standard(optimizer: Optimizer) -> bool:
    """Whether it keeps nothing but `state` and `param_groups`."""
    cls = type(optimizer)
    return (
        cls.state_dict is Optimizer.state_dict
        and cls.load_state_dict is Optimizer.load_state_dict
        and not any(getattr(optimizer, name, None) for name in _HOOKS)
    )


@register
class SelfLoadingOptimizers(AnyStateful):
    types = (Optimizer,)

    def takes(self, thing: Optimizer) -> bool:
        return not _is_standard(thing)

    def set_state(self, thing: Optimizer, state: Any) -> None:
        if any(isinstance(name, str) for name in state.get("state", ())):
            logger.warning(
                "this %s loads its own state, so its slots go by position and not by their saved "
                "keys. It must list its parameters in their saved order",
                type(thing).__name__,
            )
        thing.load_state_dict(state)


@register
class StandardOptimizers(Kind):
    types = (Optimizer,)

    def takes(self, thing: Optimizer) -> bool:
        return _is_standard(thing)

    def describe(self, walk: Walk, thing: Optimizer, key: str, assign: Assign) -> Ref:
        node = walk.add_container(thing, Form.OPTIMIZER, value=list(thing.defaults))
        state, groups = walk.add_node(Form.DICT), walk.add_node(Form.LIST)
        walk.link(node, "state", state)
        walk.link(node, "param_groups", groups)
        for number, group in enumerate(thing.param_groups):
            group_key = join(key, f"param_groups.{number}")
            walk.link(groups, number, _add_group(walk, thing, group, group_key))

        parameters = [parameter for group in thing.param_groups for parameter in group["params"]]
        positions = {id(parameter): position for position, parameter in enumerate(parameters)}
        first_slot = len(walk.tensors)
        for owner, slots in thing.state.items():
            name = owner if isinstance(owner, str) else positions.get(id(owner))
            if name is None:
                raise UnsupportedError(
                    f"cannot checkpoint {key or 'the state'!r}: it has state for something that is "
                    "not one of its parameters. Remove that from optimizer.state"
                )
            walk.link(state, name, walk.visit(slots, join(key, f"state.{name}"), _ignore))
        walk.mark_tensors(first_slot, TensorTrait.STEADY)

        if walk.restoring:
            slots_by_position = dict(enumerate(map(thing.state.get, parameters)))
            template = {"param_groups": thing.param_groups, "state": slots_by_position}
            install = functools.partial(_install, thing, parameters)
            walk.nodes[node].target = Target(template, install, is_value=False)
        return node


def _ignore(_: object) -> None:
    """Parts of an optimizer are not assigned one by one: _install() gets them together."""


def _add_group(walk: Walk, optimizer: Optimizer, group: dict[str, Any], key: str) -> Ref:
    node = walk.add_node(Form.DICT)
    for name, option in group.items():
        if name == "params":
            child = walk.add_node(Form.LIST)
            for i, parameter in enumerate(option):
                tensor = walk.visit_tensor(parameter, f"{key}.params.{i}", TensorTrait.STEADY)
                walk.link(child, i, tensor)
        else:
            child = walk.visit(option, join(key, name), _ignore)
        if name == "decoupled_weight_decay" and isinstance(optimizer, torch.optim.AdamW):
            walk.nodes[child].traits |= Trait.FIXED
        walk.link(node, name, child)
    return node


def _install(optimizer: Optimizer, parameters: list[torch.Tensor], saved: dict[str, Any]) -> None:
    for group, options in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group.update(options)
    for name, slots in saved["state"].items():
        owner: Any = parameters[name] if isinstance(name, int) else name
        if isinstance(slots, dict) and not slots:
            optimizer.state.pop(owner, None)
        else:
            optimizer.state[owner] = slots
    # As load_state_dict() does: these kernels want the step count beside its parameter.
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") or group.get("capturable") else ():
            slots = optimizer.state.get(parameter, {})
            if isinstance(slots.get("step"), torch.Tensor):
                slots["step"] = slots["step"].to(parameter.device)
    # Where optimizers upgrade the state of their older versions.
    optimizer.__setstate__({"state": optimizer.state, "param_groups": optimizer.param_groups})
