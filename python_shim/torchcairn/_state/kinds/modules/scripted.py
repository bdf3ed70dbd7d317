"""What a TorchScript module keeps beside its state dict. See plugin/adapters/script.h."""

import functools
from collections.abc import Mapping
from typing import Any

from torch.jit import ScriptModule
from torch.nn import Module

from torchcairn._native import classes
from torchcairn._native.calls import call
from torchcairn._state.annexes import add_optional
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.walk import Walk
from torchcairn._upstream.modules import native_module


def add_assigned(walk: Walk, vertex: Ref, module: Module, key: str, path: str) -> set[str]:
    """Adds the attributes that the module's methods change. Returns the keys of replaced buffers.

    Refuses a frozen or packed module, whose state dict does not show its weights.
    """
    extras = classes.Description.script_extras
    annexes, buffers = call(extras, native_module(module), join(key, path), walk.restoring)
    for name, contents in annexes.items():
        load = functools.partial(_restore_annex, native_module(module), name)
        add_optional(walk, vertex, join(path, name), contents, key, load=load)
    return {join(join(key, path), name) for name in buffers}


def _restore_annex(module: Any, name: str, saved: Any) -> None:
    call(classes.Description.restore_script_annex, module, name, _in_tuples(saved))


def _in_tuples(thing: Any) -> Any:
    """As state_from_tuples() in plugin/adapters/script_values.h takes it."""
    if isinstance(thing, Mapping):
        return "dict", tuple(map(str, thing)), tuple(map(_in_tuples, thing.values()))
    if isinstance(thing, list | tuple):
        return "list", tuple(map(_in_tuples, thing))
    return thing


def outermost_scripted(module: Module, path: str = "") -> list[tuple[str, Module]]:
    """By their paths."""
    if isinstance(module, ScriptModule):
        return [(path, module)]
    children = module.named_children()
    return [it for name, child in children for it in outermost_scripted(child, join(path, name))]
