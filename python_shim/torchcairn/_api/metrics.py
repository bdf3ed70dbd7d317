"""The numbers that a program gives a manager with a step, and those that it gets back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import SupportsFloat, TypeGuard

import torch

from torchcairn._native.errors import InvalidArgumentError

Metrics = Mapping[str, SupportsFloat] | None


@dataclass(frozen=True)
class SaveCost:
    """What a committed save has cost. The times are this rank's, and the bytes all ranks'."""

    step: int
    stall_seconds: float
    """For which training stood still."""
    durable_seconds: float
    """From its beginning to the commit."""
    bytes_written: int
    bytes_shared: int
    """With an earlier step, by `reuse`."""
    is_recovery: bool
    """Of a recovery checkpoint, which comes after `step`."""


def _is_real_scalar(value: object) -> TypeGuard[torch.Tensor]:
    return (
        isinstance(value, torch.Tensor)
        and value.numel() == 1
        and not (value.is_complex() or value.is_meta)
    )


def detached(metrics: Metrics) -> Metrics:
    """A checked copy that holds no autograd graph, and does not wait for a device."""
    if not isinstance(metrics, Mapping):
        return as_floats(metrics)
    tensors = {
        name: it.detach().clone()
        for name, it in metrics.items()
        if isinstance(name, str) and _is_real_scalar(it)
    }
    return {**as_floats({k: it for k, it in metrics.items() if k not in tensors}), **tensors}


def as_floats(metrics: Metrics) -> dict[str, float]:
    try:
        numbers = {
            name: float(value.item() if hasattr(value, "item") else value)
            for name, value in (metrics or {}).items()
            if value is not None
        }
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"metrics must be a dict of numbers: {error}") from None
    for name in numbers:
        if not isinstance(name, str):
            raise InvalidArgumentError(f"metrics must have a str for a name, not {name!r}")
    return numbers
