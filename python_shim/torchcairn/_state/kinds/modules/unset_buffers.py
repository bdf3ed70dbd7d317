"""Buffers that are None until a module first runs."""

import itertools
from typing import Any

import torch
from torch.nn import Module

# In these, None says that the module does without.
_SETTLED = (
    torch.nn.modules.batchnorm._NormBase,
    torch.nn.modules.loss._Loss,
    torch.jit.ScriptModule,
)


def unset_buffers(module: Module) -> list[str]:
    if not module._buffers or isinstance(module, _SETTLED):
        return []
    unset = (name for name, buffer in module._buffers.items() if buffer is None)
    return [name for name in unset if name not in module._non_persistent_buffers_set]


def fill_buffer(module: Module, name: str, saved: Any) -> None:
    """It goes where the module's other tensors are."""
    if saved is None:  # Only other ranks had one.
        return
    if not isinstance(saved, torch.Tensor):
        raise TypeError(f"a {type(saved).__name__} cannot be a buffer")
    others = itertools.chain(module.parameters(), module.buffers())
    device = next((it.device for it in others if not it.is_meta), saved.device)
    module._buffers[name] = saved.to(device)
