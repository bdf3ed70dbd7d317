"""Random generators, one by one or all global ones together."""

import functools
import random
import sys
from typing import Any

import torch

from torchcairn._native import classes
from torchcairn._native.calls import call, current_device
from torchcairn._native.constants import Role, TypeName
from torchcairn._state import annexes
from torchcairn._state.description import Ref
from torchcairn._state.kind import InPlaceKind, register
from torchcairn._state.kinds.per_rank import PerRank, Resize
from torchcairn._state.kinds.stateful import AnyStateful
from torchcairn._state.walk import Assign, Walk

_SEEDS = "_seed_sequence"


class GlobalGenerators:
    """The global generators of torch, its accelerators, Python and NumPy."""

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"torch": torch.get_rng_state(), "python": random.getstate()}
        if numpy := sys.modules.get("numpy"):
            state["numpy"] = numpy.random.get_state(legacy=False)
        # Asking for the current device would initialise the accelerator.
        for name, device in _accelerators().items() if current_device() else ():
            if call(classes.Process.is_in_use, str(device)):
                state[name] = torch.get_device_module(device).get_rng_state(device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["torch"].cpu())
        if "python" in state:
            random.setstate(state["python"])
        if "numpy" in state:
            import numpy  # noqa: PLC0415

            numpy.random.set_state(state["numpy"])
        has_accelerators = any(name.startswith("accelerator") for name in state)
        for name, device in _accelerators().items() if has_accelerators else ():
            if name in state:
                torch.get_device_module(device).set_rng_state(state[name].cpu(), device)


def _accelerators() -> dict[str, torch.device]:
    """The current device's name has no index, which may be another on the next machine."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not torch.accelerator.is_available():
        return {}
    current = torch.accelerator.current_device_index()
    return {
        "accelerator" if index == current else f"accelerator:{index}": torch.device(
            accelerator.type, index
        )
        for index in range(torch.accelerator.device_count())
    }


class RNG(PerRank[GlobalGenerators]):
    """The global random generators of torch, Python and NumPy, for each rank.

    On another number of ranks, new ranks keep their live generators, unless `resize` says
    otherwise.
    """

    def __init__(self, *, resize: Resize | None = None) -> None:
        super().__init__(GlobalGenerators(), "error" if resize is None else resize)
        self._is_resized_by_default = resize is None

    @property
    def _type_name(self) -> str:
        return TypeName.GENERATORS if self._is_resized_by_default else ""


class AnyGenerator(InPlaceKind):
    """Generators are restored last, since other objects may draw numbers as they load."""

    role = Role.GENERATOR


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


class AnyNumpyGenerator(AnyGenerator):
    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        vertex = super().describe(walk, thing, key, assign)
        conditions = {"bit_generator": self.get_state(thing)["bit_generator"]}
        annexes.add_conditions(
            walk, vertex, conditions, "Make one of the saved class, or exclude it"
        )
        # spawn() makes its children from the seed sequence, which the state leaves out.
        seeds: Any = getattr(getattr(thing, "bit_generator", None), "seed_seq", None)
        if type(seeds) is sys.modules["numpy.random"].SeedSequence:
            load = functools.partial(_reseed, seeds)
            annexes.add_optional(walk, vertex, _SEEDS, seeds.state, key, load=load)
        return vertex


def _reseed(seeds: Any, saved: dict[str, Any]) -> None:
    """A seed sequence has no setters, and the program may hold this one elsewhere too."""
    seeds.__init__(**saved)


@register
class NumpyRandomStates(AnyNumpyGenerator):
    types = ("numpy.random.RandomState",)

    def get_state(self, thing: Any) -> Any:
        return thing.get_state(legacy=False)

    def set_state(self, thing: Any, state: Any) -> None:
        thing.set_state(state)


@register
class NumpyGenerators(AnyNumpyGenerator):
    types = ("numpy.random.Generator",)

    def get_state(self, thing: Any) -> Any:
        return thing.bit_generator.state

    def set_state(self, thing: Any, state: Any) -> None:
        thing.bit_generator.state = state
