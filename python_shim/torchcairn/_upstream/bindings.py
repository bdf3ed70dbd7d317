"""What the calls of the native classes need of PyTorch's private bindings."""

from typing import Any

import torch


def without_torch_functions() -> Any:
    """A context in which no tensor subclass or mode sees a call."""
    return torch._C.DisableTorchFunction()


def custom_class_schemas() -> Any:
    return torch._C._jit_get_custom_class_schemas()  # type: ignore[attr-defined]
