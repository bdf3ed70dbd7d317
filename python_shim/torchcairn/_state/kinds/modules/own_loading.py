"""Modules with hooks or overrides, which insist on loading their own state."""

import dataclasses
import functools
import inspect
import sys
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from torchcairn._native import values
from torchcairn._native.calls import call
from torchcairn._state.allocation import materialise
from torchcairn._state.keys import join
from torchcairn._state.kind import OngoingRestore
from torchcairn._state.kinds.composites.base import overwrite
from torchcairn._state.kinds.composites.subclasses import Subclasses
from torchcairn._state.kinds.modules.unset_buffers import fill_buffer, unset_buffers
from torchcairn._state.kinds.modules.wrappers import Names
from torchcairn._state.kinds.tensors import is_wrapper_subclass
from torchcairn._state.walk import (
    ORDINARY_TENSOR_TYPES,
    is_dense,
    is_placeholder,
    placeholder_refusal,
)
from torchcairn._upstream.fsdp import FSDP2_PACKAGE
from torchcairn._upstream.modules import (
    METADATA,
    SAVE_OWN_ENTRIES,
    STATE_METHODS,
    call_before_load,
    hooks_after_load,
    hooks_after_save,
    hooks_before_load,
    own_buffers,
    own_parameters,
    transient_names,
)
from torchcairn._upstream.tensors import local_or_whole, overlaps_itself

# The hooks and overrides of these packages do nothing that a restore in place would miss.
_HARMLESS = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.nn.modules.lazy",
    FSDP2_PACKAGE,
    "torch.jit.",
)
# Methods that a program may set on one module. What SAVE_OWN_ENTRIES gives is restored in place.
_PATCHES = frozenset(STATE_METHODS) - {SAVE_OWN_ENTRIES}


def home_of(function: Any) -> str:
    """The Python module that defines a method or a hook, which PyTorch may have wrapped."""
    return getattr(getattr(function, "hook", function), "__module__", None) or ""


def _is_harmless(function: Any) -> bool:
    return home_of(function).startswith(_HARMLESS)


@functools.lru_cache(maxsize=1024)
def _overrides_state(cls: type) -> bool:
    return not all(_is_harmless(getattr(cls, name)) for name in STATE_METHODS)


def loads_itself(module: Module) -> bool:
    hooks = (
        *hooks_after_save(module).values(),
        *hooks_before_load(module).values(),
        *hooks_after_load(module).values(),
    )
    patches = (vars(module)[name] for name in vars(module).keys() & _PATCHES)
    cls: type = type(module)
    return _overrides_state(cls) or not all(map(_is_harmless, (*hooks, *patches)))


def own_state_dict(module: Module, names: Names) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entries and the metadata of the module's state dict, by key."""
    for name, parameter in module.named_parameters() if "deepspeed" in sys.modules else ():
        if is_placeholder(parameter):
            raise placeholder_refusal(name)
    takes_options = _is_harmless(module.state_dict)
    state = module.state_dict(keep_vars=True) if takes_options else module.state_dict()
    metadata = getattr(state, METADATA, {})
    return (
        {names.to_key(name): entry for name, entry in state.items()},
        {names.to_key(path): entry for path, entry in metadata.items()},
    )


@dataclass
class OwnLoad:
    """Calls load_state_dict(), and keeps it from casting or failing on what does not fit."""

    module: Module
    key: str
    names: Names
    restore: OngoingRestore
    # What each live tensor has been given, by its id.
    _given: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    # FSDP's views last only while their module loads, and another could get the same id.
    _filled: list[torch.Tensor] = dataclasses.field(default_factory=list)

    def load(self, saved: Any) -> None:
        state: Any = OrderedDict((self.names.to_own(key), entry) for key, entry in saved.items())
        metadata = getattr(saved, METADATA, {})
        setattr(state, METADATA, {self.names.to_own(path): it for path, it in metadata.items()})
        # Registered last, so they see the state as the module's own hooks have left it.
        guards = [call_before_load(module, self._guard) for module in self.module.modules()]
        try:
            result = self.module.load_state_dict(state, **self._options())
        finally:
            for guard in guards:
                guard.remove()
        # Any of the keys of a tied tensor restores it.
        live: dict[str, Any] = dict(self.module.named_parameters(remove_duplicate=False))
        live.update(self.module.named_buffers(remove_duplicate=False))
        used = {self.restore.origin_of(it) for it in self._given.values()} - {None}
        missing = (
            it for it in getattr(result, "missing_keys", ()) if id(live.get(it)) not in self._given
        )
        unused = (
            it
            for it in getattr(result, "unexpected_keys", ())
            if self.restore.origin_of(state.get(it)) not in used
        )
        self.restore.note_unmatched(map(self._key_of, missing), map(self._key_of, unused))

    def _key_of(self, own_name: str) -> str:
        return join(self.key, self.names.to_key(own_name))

    def _options(self) -> dict[str, bool]:
        if _is_harmless(self.module.load_state_dict):
            return {"strict": False}
        parameters = inspect.signature(self.module.load_state_dict).parameters
        return {"strict": False} if {"strict", "kwargs"} & set(parameters) else {}

    def _guard(self, module: Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name in unset_buffers(module):
            if isinstance(state.get(prefix + name), torch.Tensor):
                fill_buffer(module, name, state[prefix + name])
        for name, live in (*own_parameters(module).items(), *own_buffers(module).items()):
            is_persistent = name not in transient_names(module)
            if live is None or prefix + name not in state or not is_persistent:
                continue
            saved = state[prefix + name]
            if torch.nn.parameter.is_lazy(live):
                continue
            if not self._admit(self._key_of(prefix + name), saved, live):
                del state[prefix + name]
                continue
            self._given.setdefault(id(live), saved)
            self._filled.append(live)
            if type(live) not in ORDINARY_TENSOR_TYPES and _form_of(live) == "dense":
                vars(live).update({} if hasattr(live, "device_mesh") else vars(saved))
            if live.is_meta if _is_composite_subclass(live) else _form_of(live) != "dense":
                overwrite(live, saved)  # copy_() cannot change the number of elements.
                if live.is_nested:  # PyTorch would ask for its shape.
                    del state[prefix + name]
            elif live.is_meta:
                materialise(live, saved.to(live.dtype))

    def _admit(self, key: str, saved: Any, live: torch.Tensor) -> bool:
        outcome = self.restore.outcome
        if _form_of(saved) != _form_of(live):
            call(outcome.refuse, key, f"saved as {_form_of(saved)}, live as {_form_of(live)}")
            return False
        if live.is_nested or live.is_quantized:
            return True
        first, dtype = self._given.get(id(live), saved), values.dtype_name(saved.dtype)
        return call(
            outcome.admit,
            key,
            dtype,
            (self.restore.origin_of(saved) or (0, dtype))[1],
            list(saved.shape),
            values.dtype_name(live.dtype),
            list(live.shape),
            is_dense(live) and overlaps_itself(live) and live.numel() > 0,
            first is not saved and self._differ(first, saved),
        )

    def _differ(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        origin = self.restore.origin_of(first)
        if origin is not None and origin == self.restore.origin_of(second):
            return False
        return not torch.equal(first.nan_to_num(), second.nan_to_num())


def _form_of(thing: Any) -> str:
    """What copy_() would overlook or convert, beside a dense tensor's dtype and shape."""
    if not isinstance(thing, torch.Tensor):
        return type(thing).__name__
    if _is_composite_subclass(thing):
        return Subclasses().summary(local_or_whole(thing))
    if thing.is_nested:
        return f"nested {thing.layout} {thing.dtype}"
    if thing.is_quantized:
        return f"{thing.dtype}{list(thing.shape)}"
    return "dense" if thing.layout is torch.strided else f"{thing.layout} {thing.dtype}"


def _is_composite_subclass(tensor: Any) -> bool:
    return is_wrapper_subclass(local_or_whole(tensor))
