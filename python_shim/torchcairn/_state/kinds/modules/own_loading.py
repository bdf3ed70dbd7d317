"""Modules with hooks or overrides, which insist on loading their own state."""

import dataclasses
import functools
import inspect
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from torchcairn._native import classes, values, wire
from torchcairn._native.calls import call
from torchcairn._state.allocation import materialise
from torchcairn._state.keys import join
from torchcairn._state.kinds.modules.wrappers import Names

# Their hooks and overrides do nothing that a restore in place would miss.
_HARMLESS = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.nn.modules.lazy",
    "torch.distributed.fsdp._fully_shard",
    "torch.jit.",
)
_STATE_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")


def _is_harmless(function: Any) -> bool:
    function = getattr(function, "hook", function)
    return (getattr(function, "__module__", None) or "").startswith(_HARMLESS)


@functools.lru_cache(maxsize=1024)
def _overrides_state(cls: type) -> bool:
    return not all(_is_harmless(getattr(cls, name)) for name in _STATE_METHODS)


def loads_itself(module: Module) -> bool:
    hooks = (
        *module._state_dict_hooks.values(),
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    )
    cls: type = type(module)
    return _overrides_state(cls) or not all(map(_is_harmless, hooks))


def own_state_dict(module: Module, names: Names) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its entries and its metadata, by key."""
    takes_options = _is_harmless(type(module).state_dict)
    state = module.state_dict(keep_vars=True) if takes_options else module.state_dict()
    metadata = getattr(state, "_metadata", {})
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
    outcome: classes.RestoreOutcome
    # What each live tensor has been given, by its id.
    _given: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)

    def load(self, saved: Any) -> None:
        state: Any = OrderedDict((self.names.to_own(key), entry) for key, entry in saved.items())
        metadata = getattr(saved, "_metadata", {})
        state._metadata = {self.names.to_own(path): entry for path, entry in metadata.items()}
        # Registered last, so they see the state as the module's own hooks have left it.
        guards = [
            module._register_load_state_dict_pre_hook(self._guard, with_module=True)  # type: ignore[no-untyped-call]
            for module in self.module.modules()
        ]
        try:
            result = self.module.load_state_dict(state, **self._options())
        finally:
            for guard in guards:
                guard.remove()
        missing, unused = (
            [wire.utf8(self._key_of(name)) for name in getattr(result, side, ())]
            for side in ("missing_keys", "unexpected_keys")
        )
        call(self.outcome.note_unmatched, missing, unused)

    def _key_of(self, own_name: str) -> str:
        return join(self.key, self.names.to_key(own_name))

    def _options(self) -> dict[str, bool]:
        if _is_harmless(type(self.module).load_state_dict):
            return {"strict": False}
        parameters = inspect.signature(self.module.load_state_dict).parameters
        return {"strict": False} if {"strict", "kwargs"} & set(parameters) else {}

    def _guard(self, module: Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name, live in (*module._parameters.items(), *module._buffers.items()):
            saved = state.get(prefix + name)
            if (
                live is None
                or torch.nn.parameter.is_lazy(live)
                or not isinstance(saved, torch.Tensor)
            ):
                continue
            if not self._admit(self._key_of(prefix + name), saved, live):
                del state[prefix + name]
                continue
            self._given.setdefault(id(live), saved)
            if live.is_meta:
                materialise(live, saved.to(live.dtype))

    def _admit(self, key: str, saved: torch.Tensor, live: torch.Tensor) -> bool:
        first = self._given.get(id(live), saved)
        return call(
            self.outcome.admit,
            key,
            values.dtype_name(saved.dtype),
            list(saved.shape),
            values.dtype_name(live.dtype),
            list(live.shape),
            first is not saved and not torch.equal(first.nan_to_num(), saved.nan_to_num()),
        )
