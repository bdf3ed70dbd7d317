"""Optimizers, in the form that plugin/graph/optimizers.h takes."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from torchcairn import _native
from torchcairn._errors import UnsupportedError
from torchcairn._graph import TRAITS, Kind, Phase, Target, TensorTrait, Trait, join

if TYPE_CHECKING:
    from torchcairn._describe import Describer


def is_standard(thing: object) -> bool:
    """Whether it is an optimizer that keeps nothing but `state` and `param_groups`."""
    if not isinstance(thing, Optimizer):
        return False
    kind = type(thing)
    hooks = (
        f"_optimizer_{verb}_{when}_hooks"
        for verb in ("state_dict", "load_state_dict")
        for when in ("pre", "post")
    )
    return (
        kind.state_dict is Optimizer.state_dict
        and kind.load_state_dict is Optimizer.load_state_dict
        and not any(getattr(thing, name, None) for name in hooks)
    )


def load_by_position(optimizer: Optimizer, saved: Any) -> None:
    """For an optimizer that is not standard."""
    if any(isinstance(name, str) for name in saved.get("state", ())):
        _native.logger.warning(
            "this %s loads its own state, so its slots go by position and not by their saved keys. "
            "It must list its parameters in their saved order",
            type(optimizer).__name__,
        )
    optimizer.load_state_dict(saved)


def is_state_dict(mapping: Mapping[Any, Any]) -> bool:
    return len(mapping) == 2 and "param_groups" in mapping and "state" in mapping


def describe(describer: "Describer", optimizer: Optimizer, key: str) -> int:
    out = describer.out
    node = describer.container(optimizer, Kind.OPTIMIZER, value=list(optimizer.defaults))
    state, groups = out.add_node(Kind.DICT), out.add_node(Kind.LIST)
    out.link(node, "state", state)
    out.link(node, "param_groups", groups)

    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for number, group in enumerate(optimizer.param_groups):
        group_key = join(key, f"param_groups.{number}")
        out.link(groups, number, _describe_group(describer, optimizer, group, group_key))

    first_slot = len(out.tensors)
    positions = {id(parameter): position for position, parameter in enumerate(parameters)}
    for owner, slots in optimizer.state.items():
        name = owner if isinstance(owner, str) else positions.get(id(owner))
        if name is None:
            raise UnsupportedError(
                f"cannot checkpoint {key or 'the state'!r}: it has state for something that is not "
                "one of its parameters. Remove that from optimizer.state"
            )
        out.link(state, name, describer.visit(slots, join(key, f"state.{name}"), _ignore))
    out.traits[first_slot:] = [TensorTrait.STEADY] * (len(out.tensors) - first_slot)

    template = {
        "param_groups": optimizer.param_groups,
        "state": {i: optimizer.state.get(parameter) for i, parameter in enumerate(parameters)},
    }
    install = functools.partial(_install, optimizer, parameters)
    out.add_target(node, Target(Phase.OPTIMIZERS, template, install))
    return node


def _ignore(_: object) -> None:
    """Parts of an optimizer are not assigned one by one: _install() gets them together."""


def _describe_group(
    describer: "Describer", optimizer: Optimizer, group: dict[str, Any], key: str
) -> int:
    out = describer.out
    node = out.add_node(Kind.DICT)
    for name, option in group.items():
        if name == "params":
            child = out.add_node(Kind.LIST)
            for i, parameter in enumerate(option):
                out.link(
                    child, i, describer.tensor(parameter, f"{key}.params.{i}", TensorTrait.STEADY)
                )
        else:
            child = describer.visit(option, join(key, name), _ignore)
        if name == "decoupled_weight_decay" and isinstance(optimizer, torch.optim.AdamW):
            out.nodes[child][TRAITS] |= Trait.FIXED
        out.link(node, name, child)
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
