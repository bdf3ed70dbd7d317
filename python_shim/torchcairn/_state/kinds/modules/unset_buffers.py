"""Buffers that are None until a module first runs."""

import itertools
from typing import Any

import torch
from torch.nn import Module

from torchcairn._upstream.modules import has_optional_buffers, own_buffers, transient_names


def unset_buffers(module: Module) -> list[str]:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    if not own_buffers(module) or is_scripted or has_optional_buffers(module):
        return []
    unset = (name for name, buffer in own_buffers(module).items() if buffer is None)
    return [name for name in unset if name not in transient_names(module)]


def fill_buffer(module: Module, name: str, saved: Any) -> None:
    """The buffer goes to the device of the module's other tensors."""
    if saved is None:  # Only other ranks had one.
        return
    if not isinstance(saved, torch.Tensor):
        raise TypeError(f"a {type(saved).__name__} cannot be a buffer")
    others = itertools.chain(module.parameters(), module.buffers())
    device = next((it.device for it in others if not it.is_meta), saved.device)
    own_buffers(module)[name] = saved.to(device)
