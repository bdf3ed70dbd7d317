"""Small objects that tell torchcairn more about what they hold."""

import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import torch

from torchcairn._errors import InvalidArgumentError

T = TypeVar("T")
Resize = Literal["error", "keep", "wrap"]


@dataclass
class Value(Generic[T]):
    """A box that a restore can assign to. It takes whatever was saved under its key."""

    value: T


@dataclass
class PerRank(Generic[T]):
    """State that differs between ranks. Each rank gets its own back.

    `resize` says what a restore on another number of ranks does: raise an "error", "keep" the live
    state, or "wrap" round, so that rank r gets saved rank r % n.
    """

    value: T
    resize: Resize = "error"

    def __post_init__(self) -> None:
        if self.resize not in ("error", "keep", "wrap"):
            raise InvalidArgumentError(
                f"resize must be 'error', 'keep' or 'wrap', not {self.resize!r}"
            )


@dataclass(eq=False)
class Sharded:
    """This rank's part of a tensor that is sharded by hand.

    Each box is `(origin, shape)` or a tuple of slices. With several, `local` is those boxes joined
    along one axis.
    """

    local: torch.Tensor
    global_shape: Sequence[int]
    boxes: Sequence[tuple[Sequence[int], Sequence[int]] | tuple[slice, ...]]


class GlobalGenerators:
    """The global generators of torch, its accelerator, Python and NumPy."""

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"torch": torch.get_rng_state(), "python": random.getstate()}
        if numpy := sys.modules.get("numpy"):
            state["numpy"] = numpy.random.get_state(legacy=False)
        device = self._accelerator()
        # Asking would initialise it, and one that is not in use has drawn nothing.
        if device is not None and getattr(device, "is_initialized", lambda: True)():
            state["accelerator"] = device.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["torch"].cpu())
        if "python" in state:
            random.setstate(state["python"])
        if "numpy" in state:
            import numpy  # noqa: PLC0415

            numpy.random.set_state(state["numpy"])
        if "accelerator" in state and (device := self._accelerator()) is not None:
            device.set_rng_state(state["accelerator"].cpu())

    @staticmethod
    def _accelerator() -> Any:
        available = torch.accelerator.is_available()
        return torch.get_device_module() if available else None


class RNG(PerRank[GlobalGenerators]):
    """The global random generators of torch, Python and NumPy, for each rank."""

    def __init__(self, *, resize: Resize = "error") -> None:
        super().__init__(GlobalGenerators(), resize)
