"""Random generators, one by one or all global ones together."""

import random
import sys
from typing import Any

import torch

from torchcairn._native.constants import Trait
from torchcairn._state.kind import InPlaceKind, register
from torchcairn._state.kinds.per_rank import PerRank, Resize
from torchcairn._state.kinds.stateful import AnyStateful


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


class AnyGenerator(InPlaceKind):
    """Generators are restored last, since other objects may draw numbers as they load."""

    traits = Trait.GENERATOR


@register
class Globals(AnyGenerator, AnyStateful):
    types = (GlobalGenerators,)


@register
class TorchGenerators(AnyGenerator):
    types = (torch.Generator,)

    def get_state(self, thing: torch.Generator) -> Any:
        return thing.get_state()

    def set_state(self, thing: torch.Generator, state: Any) -> None:
        thing.set_state(state.cpu())


@register
class PythonGenerators(AnyGenerator):
    types = (random.Random,)

    def takes(self, thing: Any) -> bool:
        return type(thing) is random.Random  # SystemRandom has no state.

    def get_state(self, thing: random.Random) -> Any:
        return thing.getstate()

    def set_state(self, thing: random.Random, state: Any) -> None:
        thing.setstate(state)


@register
class NumpyRandomStates(AnyGenerator):
    types = ("numpy.random.RandomState",)

    def get_state(self, thing: Any) -> Any:
        return thing.get_state(legacy=False)

    def set_state(self, thing: Any, state: Any) -> None:
        thing.set_state(state)


@register
class NumpyGenerators(AnyGenerator):
    types = ("numpy.random.Generator",)

    def get_state(self, thing: Any) -> Any:
        return thing.bit_generator.state

    def set_state(self, thing: Any, state: Any) -> None:
        thing.bit_generator.state = state
