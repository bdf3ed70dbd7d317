"""Lists the parameters of modules that have nothing else, so that they can be added in bulk."""

import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.jit import ScriptModule
from torch.nn import Module, Parameter
from torch.optim.swa_utils import AveragedModel

from torchcairn._native.constants import TensorTrait
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.kinds.modules.own_loading import home_of
from torchcairn._state.kinds.modules.wrappers import is_wrapper_class
from torchcairn._state.walk import Walk
from torchcairn._upstream.fsdp import FSDP2_PACKAGE
from torchcairn._upstream.modules import (
    STATE_METHODS,
    extras_in,
    members_in,
    resharding_hooks_in,
    version_of,
)

_TRAINED = TensorTrait.PARAMETER | TensorTrait.STEADY
_BY_REQUIRES_GRAD = bytes([_TRAINED | TensorTrait.FROZEN, _TRAINED]).ljust(256)


def entry_traits(tensor: torch.Tensor, *, steady: bool = True, is_parameter: bool = False) -> int:
    if not isinstance(tensor, Parameter):
        return TensorTrait.PARAMETER if is_parameter else TensorTrait.BUFFER
    return (
        TensorTrait.PARAMETER
        | TensorTrait.STEADY * steady
        | TensorTrait.FROZEN * (not tensor.requires_grad)
    )


def is_ordinary_class(cls: type) -> bool:
    return (
        all(getattr(cls, it) is getattr(Module, it) for it in (*STATE_METHODS, "get_extra_state"))
        and not issubclass(cls, ScriptModule | AveragedModel)
        and not is_wrapper_class(cls)
        and not cls.__module__.startswith("torch.distributed.")
    )


def _any_not_of_fsdp(hooks: Mapping[int, Any]) -> bool:
    """FSDP2 gives hooks to every module with parameters, which only put its shards in place."""
    return not all(home_of(hook).startswith(FSDP2_PACKAGE) for hook in hooks.values())


@dataclass
class Listing:
    """Adds submodules to the vertex of the module at `key`, in the order of its state dict."""

    walk: Walk
    vertex: Ref
    key: str
    is_ordinary: Callable[[type], bool]
    add_other: Callable[[Module, str, Module], None]  # Takes a module, its path and its parent.
    by_key: dict[str, Module] | None  # Gets the ordinary modules.
    _names: list[str] = field(default_factory=list)
    _parameters: list[Any] = field(default_factory=list)

    def add(self, parent: Module, children: Mapping[str, Any], path: str) -> None:
        self._list(parent, children, f"{path}." if path else "")
        self._add_listed()

    def _list(self, parent: Module, children: Mapping[str, Any], prefix: str) -> None:
        versions, names, parameters = (
            self.walk.vertices[self.vertex].value,
            self._names,
            self._parameters,
        )
        is_ordinary, by_key = self.is_ordinary, self.by_key
        for name, module in children.items():
            if module is None:
                continue
            path, own = prefix + name, module.__dict__
            if (
                not is_ordinary(type(module))
                or any(extras_in(own))
                or not own.keys().isdisjoint(STATE_METHODS)
                or (any(hooks := resharding_hooks_in(own)) and any(map(_any_not_of_fsdp, hooks)))
            ):
                self._add_listed()
                self.add_other(module, path, parent)
                continue
            for reshard in hooks[0].values() if hooks[0] else ():  # Those that run before a save.
                reshard(module, path + ".", True)
            versions[path] = version_of(module)
            if by_key is not None:
                by_key[join(self.key, path)] = module
            leaves, below = members_in(own)
            for leaf, parameter in leaves.items():
                if parameter is not None:
                    names.append(f"{path}.{leaf}")
                    parameters.append(parameter)
            if below:
                self._list(module, below, path + ".")

    def _add_listed(self) -> None:
        walk, names, parameters = self.walk, self._names, self._parameters
        if not parameters:
            return
        children = None
        if all(map(isinstance, parameters, itertools.repeat(Parameter))):
            requires_grad = bytes(map(operator.attrgetter("requires_grad"), parameters))
            children = walk.add_tensors(parameters, requires_grad.translate(_BY_REQUIRES_GRAD))
        if children is None:
            children = [
                walk.visit_tensor(it, join(self.key, name), entry_traits(it))
                for name, it in zip(names, parameters, strict=True)
            ]
        walk.link_many(self.vertex, names, children)
        names.clear()
        parameters.clear()
