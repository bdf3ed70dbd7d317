"""Gradients, for a save in the middle of their accumulation."""

import functools
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from torchcairn._native.constants import Form, Role, Trait
from torchcairn._native.errors import InvalidArgumentError, MismatchError, UnsupportedError
from torchcairn._state.description import Ref
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.modules.wrappers import Names
from torchcairn._state.kinds.per_rank import PerRank, Resize
from torchcairn._state.walk import Assign, Walk
from torchcairn._upstream.deepspeed import is_under_zero
from torchcairn._upstream.fsdp import has_unreduced_gradients
from torchcairn._upstream.modules import RECOMPUTED

_NAME = "torchcairn.gradients"


@dataclass
class Gradients:
    """The gradients of a model's parameters. A restore clears those that were not saved.

    Unless they are DTensors they are each rank's own, and `resize` is as for PerRank.
    """

    model: Module
    resize: Resize = "error"

    def __post_init__(self) -> None:
        if not isinstance(self.model, Module):
            raise InvalidArgumentError(f"Gradients takes a module, not a {type(self.model)}")
        PerRank(None, self.resize)  # Checks `resize`.


@register
class AccumulatedGradients(Kind):
    types = (Gradients,)
    forms = (Form.OBJECT,)
    name = _NAME

    def describe(self, walk: Walk, thing: Gradients, key: str, assign: Assign) -> Ref:
        names = Names(thing.model)
        parameters = {
            names.to_key(name.replace(f"{RECOMPUTED[-1]}.", "")): parameter
            for name, parameter in thing.model.named_parameters()
        }
        if any(map(is_under_zero, parameters.values())):
            raise UnsupportedError(
                f"cannot checkpoint {key!r}: DeepSpeed keeps the gradients in buffers of its own. "
                "Leave them out, and save when engine.global_steps has just advanced"
            )
        state: dict[str, Any]
        if walk.restoring:  # A new gradient is made like its parameter.
            state = {name: it.detach() for name, it in parameters.items()}
        else:
            _check_reduced(thing.model, key)
            state = {name: it.grad for name, it in parameters.items() if it.grad is not None}
        state = {
            name: it if hasattr(it, "device_mesh") else PerRank(it, thing.resize)
            for name, it in state.items()
        }
        load = functools.partial(_install, parameters, state)
        vertex = walk.add_receiver(thing, state, key, load, Role.LOADER, traits=Trait.IDENTITY)
        walk.vertices[vertex].form, walk.vertices[vertex].type_name = Form.OBJECT, _NAME
        return vertex

    def build(self, saved: Any) -> Any:
        return saved.fill({})


def _check_reduced(model: Module, key: str) -> None:
    if any(it.grad is not None and it.grad.shape != it.shape for it in model.parameters()):
        raise UnsupportedError(
            f"cannot checkpoint {key!r}: FSDP holds gradients that it has not reduced. Run the "
            "last backward pass before a save outside of no_sync()"
        )
    if any(map(has_unreduced_gradients, model.modules())):
        raise UnsupportedError(
            f"cannot checkpoint {key!r}: FSDP holds gradients that it has not reduced. "
            "Call set_requires_gradient_sync(True) for the last backward pass before a save"
        )


def _install(parameters: dict[str, Any], templates: dict[str, Any], saved: dict[str, Any]) -> None:
    if unknown := saved.keys() - parameters.keys():
        raise MismatchError(f"the model has no parameter {min(unknown)!r}")
    for name, parameter in parameters.items():
        if saved.get(name) is templates[name]:  # It is not selected.
            continue
        gradient, template = (
            it.value if isinstance(it, PerRank) else it for it in (saved.get(name), templates[name])
        )
        parameter.grad = None if gradient is template else gradient  # This rank had none.
