"""TorchScript modules, which can hold weights that their state dicts do not show."""

import torch
from torch.jit import ScriptModule

from torchcairn import _errors


def check(module: torch.nn.Module, key: str, parent: torch.nn.Module | None = None) -> None:
    """Refuses a frozen or packed module, of which a checkpoint would hold nothing."""
    if not isinstance(module, ScriptModule) or isinstance(parent, ScriptModule):
        return
    try:
        torch.ops.torchcairn._check_script_module(module._c, key)
    except RuntimeError as error:
        raise _errors.from_native(error) from None
