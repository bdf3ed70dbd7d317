"""Memory for tensors that have none: lazy ones, and those on the meta device."""

from typing import Any

import torch
from torch.nn import Parameter


def materialise(live: Any, data: torch.Tensor) -> None:
    """Gives a lazy or meta tensor `data`. It stays the same object, so ties and optimizers hold."""
    if torch.nn.parameter.is_lazy(live):
        live.materialize((0,), device=data.device)
        live.data = data
        return
    if not live.is_meta:  # A tied one comes once for each of its names.
        return
    if isinstance(live, Parameter):
        twin: Any = Parameter(data, live.requires_grad)
    else:
        twin = data.detach().requires_grad_(live.requires_grad)
    if type(data) is torch.Tensor and live._use_count() == 1:
        # swap_tensors() would refuse weak references, such as an LSTM's, though these stay good.
        torch._C._swap_tensor_impl(live, twin)
        return
    twin.__class__ = live.__class__
    twin.__dict__.update(live.__dict__)
    torch.utils.swap_tensors(live, twin)  # type: ignore[no-untyped-call]
