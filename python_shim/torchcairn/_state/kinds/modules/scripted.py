"""What a TorchScript module keeps beside its state dict. See plugin/adapters/script.h."""

import functools
from typing import Any

from torch.jit import ScriptModule
from torch.nn import Module

from torchcairn._native import classes
from torchcairn._native.calls import call
from torchcairn._native.constants import TypeName
from torchcairn._state.annexes import add_optional
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.walk import Walk


def add_assigned(walk: Walk, node: Ref, module: Module, key: str, path: str) -> set[str]:
    """Adds the attributes that its methods change, and returns the keys of the buffers they replace.

    Refuses a frozen or packed module, whose state dict does not show its weights.
    """
    attributes, buffers = call(classes.Description.check_script_module, module._c, join(key, path))
    names_by_owner: dict[str, list[str]] = {}
    for attribute in attributes:
        below, _, name = attribute.rpartition(".")
        names_by_owner.setdefault(below, []).append(name)
    for below, names in names_by_owner.items():
        parts = below.split(".") if below else []
        owner: Any = functools.reduce(lambda it, part: it.getattr(part), parts, module._c)
        values = {name: owner.getattr(name) for name in names}
        edge = join(join(path, below), TypeName.ASSIGNED)
        add_optional(walk, node, edge, values, key, load=functools.partial(_assign, owner, names))
    return {join(join(key, path), name) for name in buffers}


def _assign(owner: Any, names: list[str], saved: dict[str, Any]) -> None:
    for name in saved.keys() & names:
        owner.setattr(name, saved[name])


def outermost_scripted(module: Module, path: str = "") -> list[tuple[str, Module]]:
    """By their paths."""
    if isinstance(module, ScriptModule):
        return [(path, module)]
    children = module.named_children()
    return [it for name, child in children for it in outermost_scripted(child, join(path, name))]
