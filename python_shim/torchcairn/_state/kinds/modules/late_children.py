"""Gives a child that is attached after a restore its pending state."""

import functools
from collections.abc import Mapping

from torch.nn import Module
from torch.nn.modules import module as module_hooks
from torch.utils.weak import WeakIdKeyDictionary

from torchcairn._state.keys import join
from torchcairn._state.kind import OngoingRestore

# For each module with pending keys: its key, and the latest restore that left some.
_waiting: dict[Module, tuple[str, OngoingRestore]] = WeakIdKeyDictionary()  # type: ignore[assignment]


def watch_for_children(restore: OngoingRestore, modules: Mapping[str, Module]) -> None:
    """`modules` are those of the restored state, by key."""
    for module in modules.values() if _waiting else ():
        if module in _waiting and _waiting[module][1] is not restore:
            del _waiting[module]
    for key in restore.pending() if modules else ():
        holder = key
        while holder and (holder := holder.rpartition(".")[0]) not in modules:
            pass
        if holder in modules:
            _install_hooks()
            _waiting[modules[holder]] = holder, restore


def _on_registration(module: Module, name: str, child: object) -> None:
    if not _waiting or child is None or module not in _waiting:
        return
    holder, restore = _waiting[module]
    key = join(holder, name)
    restore.attach(key, {key: child})


@functools.cache
def _install_hooks() -> None:
    module_hooks.register_module_module_registration_hook(_on_registration)
    module_hooks.register_module_parameter_registration_hook(_on_registration)
    module_hooks.register_module_buffer_registration_hook(_on_registration)
