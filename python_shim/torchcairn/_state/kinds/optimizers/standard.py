"""An optimizer whose state is nothing but its groups and its slots."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from torchcairn._native.constants import Form, Trait
from torchcairn._native.errors import UnsupportedError
from torchcairn._state.description import Ref, Target
from torchcairn._state.keys import type_name_of
from torchcairn._state.kinds.optimizers.hidden import add_hidden, restore_group
from torchcairn._state.kinds.optimizers.vertices import Groups, add_groups_and_slots, template_of
from torchcairn._state.walk import Walk
from torchcairn._upstream.optimizers import has_state_hooks


def is_standard(optimizer: Any) -> bool:
    """Whether its state dict is nothing but `state` and `param_groups`."""
    cls = type(optimizer)
    return (
        isinstance(optimizer, Optimizer)
        and cls.state_dict is Optimizer.state_dict
        and cls.load_state_dict is Optimizer.load_state_dict
        and not has_state_hooks(optimizer)
    )


def by_position(optimizer: Optimizer, parameters: list[Any], key: str) -> dict[Any, Any]:
    positions = dict(zip(map(id, parameters), itertools.count()))
    names: list[Any] = list(map(positions.get, map(id, optimizer.state)))
    if None in names:
        names = [it if isinstance(it, str) else positions.get(id(it)) for it in optimizer.state]
    slots = dict(zip(names, optimizer.state.values(), strict=True))
    if None in slots:
        raise UnsupportedError(
            f"cannot checkpoint {key or 'the state'!r}: it has state for something that is "
            "not one of its parameters. Remove that from optimizer.state"
        )
    return slots


def add_standard(  # noqa: PLR0917
    walk: Walk,
    thing: Any,
    stepping: Optimizer,
    contents: tuple[Groups, dict[Any, Any]],
    key: str,
    install: Callable[[Any], None],
) -> Ref:
    """`stepping` is the optimizer that does the work of `thing`."""
    groups, slots = contents
    vertex = walk.add_container(thing, Form.OPTIMIZER, Trait.IDENTITY, list(stepping.defaults))
    walk.vertices[vertex].type_name = type_name_of(stepping)
    add_groups_and_slots(walk, vertex, stepping, groups, slots, key)
    if not type(stepping).__module__.startswith("deepspeed."):  # Those have only their kernels.
        add_hidden(walk, vertex, stepping, key, {id(stepping)})
    if walk.restoring:
        walk.vertices[vertex].target = Target(template_of(groups, slots), install, is_value=False)
    return vertex


def install_saved(
    optimizer: Optimizer, parameters: list[torch.Tensor], saved: dict[str, Any]
) -> None:
    for group, options in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        restore_group(optimizer, group, options)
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
