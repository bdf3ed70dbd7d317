"""Optimizers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from torchcairn._native.constants import Form, Trait
from torchcairn._native.errors import UnsupportedError
from torchcairn._state.description import Ref, Target
from torchcairn._state.keys import type_name_of
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.optimizers.flat import Unflattening
from torchcairn._state.kinds.optimizers.hidden import add_hidden, restore_group
from torchcairn._state.kinds.optimizers.holders import is_optimizer
from torchcairn._state.kinds.optimizers.nodes import (
    Groups,
    Listed,
    add_groups_and_slots,
    parameters_of,
    template_of,
)
from torchcairn._state.kinds.optimizers.own_loading import add_self_loading
from torchcairn._state.kinds.shards.flat_parameters import is_flat
from torchcairn._state.kinds.stateful import Stateful
from torchcairn._state.walk import Assign, Walk

_HOOKS = [
    f"_optimizer_{method}_{when}_hooks"
    for method in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
]


def _is_standard(optimizer: Any) -> bool:
    """Whether its state dict is nothing but `state` and `param_groups`."""
    cls = type(optimizer)
    return (
        isinstance(optimizer, Optimizer)
        and cls.state_dict is Optimizer.state_dict
        and cls.load_state_dict is Optimizer.load_state_dict
        and not any(getattr(optimizer, name, None) for name in _HOOKS)
    )


@register
class TrainersWrappers(Kind):
    """They add nothing to the optimizer inside."""

    types = (
        "accelerate.optimizer.AcceleratedOptimizer",
        "lightning.pytorch.core.optimizer.LightningOptimizer",
        "pytorch_lightning.core.optimizer.LightningOptimizer",
    )

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        return walk.visit(thing.optimizer, key, None)


@register
class SelfLoadingOptimizers(Stateful):
    types = (Optimizer,)
    precedence = Stateful.precedence - 1

    def takes(self, thing: Any) -> bool:
        return is_optimizer(thing) and not _is_standard(thing)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        return add_self_loading(walk, thing, key)


@register
class StandardOptimizers(Kind):
    types = (Optimizer,)

    def takes(self, thing: Optimizer) -> bool:
        return _is_standard(thing)

    def describe(self, walk: Walk, thing: Optimizer, key: str, assign: Assign) -> Ref:
        parameters = parameters_of(thing.param_groups)
        slots = _by_position(thing, parameters, key)
        install = functools.partial(_install, thing, parameters)
        if walk.is_per_rank or not any(map(is_flat, parameters)):
            return _add_standard(walk, thing, thing, (thing.param_groups, slots), key, install)
        shown = Unflattening(walk, thing, slots)

        def install_flat(saved: dict[str, Any]) -> None:
            install(saved | {"state": shown.flattened(saved["state"])})

        return _add_standard(walk, thing, thing, (shown.groups, shown.slots), key, install_flat)


@register
class ZeroRedundancyOptimizers(Kind):
    """Each rank has the slots of some parameters, in an optimizer of its own."""

    types = ("torch.distributed.optim.ZeroRedundancyOptimizer",)

    def takes(self, thing: Any) -> bool:
        return _is_standard(getattr(thing, "optim", thing))

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        local, parameters = thing.optim, parameters_of(thing.param_groups)
        own = set(map(id, parameters_of(local.param_groups)))
        groups = [
            group | {"params": [_unless_own(it, own) for it in group["params"]]}
            for group in thing.param_groups
        ]

        def install(saved: dict[str, Any]) -> None:
            thing._sync_param_groups(thing.param_groups, local.param_groups)
            _install(local, parameters, saved)
            thing._sync_param_groups(local.param_groups, thing.param_groups)

        slots = _by_position(local, parameters, key)
        return _add_standard(walk, thing, local, (groups, slots), key, install)


def _unless_own(parameter: Any, own: set[int]) -> Any:
    return parameter if id(parameter) in own else Listed(parameter, Trait.INDEPENDENT)


def _by_position(optimizer: Optimizer, parameters: list[Any], key: str) -> dict[Any, Any]:
    positions = {id(parameter): position for position, parameter in enumerate(parameters)}
    slots = {
        owner if isinstance(owner, str) else positions.get(id(owner)): own
        for owner, own in optimizer.state.items()
    }
    if None in slots:
        raise UnsupportedError(
            f"cannot checkpoint {key or 'the state'!r}: it has state for something that is "
            "not one of its parameters. Remove that from optimizer.state"
        )
    return slots


def _add_standard(  # noqa: PLR0917
    walk: Walk,
    thing: Any,
    stepping: Optimizer,
    contents: tuple[Groups, dict[Any, Any]],
    key: str,
    install: Callable[[Any], None],
) -> Ref:
    """`stepping` is the optimizer that does the work of `thing`."""
    groups, slots = contents
    node = walk.add_container(thing, Form.OPTIMIZER, Trait.IDENTITY, list(stepping.defaults))
    walk.nodes[node].type_name = type_name_of(stepping)
    add_groups_and_slots(walk, node, stepping, groups, slots.items(), key)
    add_hidden(walk, node, stepping, key, {id(stepping)})
    if walk.restoring:
        walk.nodes[node].target = Target(template_of(groups, slots), install, is_value=False)
    return node


def _install(optimizer: Optimizer, parameters: list[torch.Tensor], saved: dict[str, Any]) -> None:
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
