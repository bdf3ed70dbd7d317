"""The quick way through trees of modules that have nothing but simple parameters."""

import functools
from collections.abc import Callable
from typing import Any

from torch.jit import ScriptModule
from torch.nn import Module, Parameter
from torch.optim.swa_utils import AveragedModel

from torchcairn._native.constants import TensorTrait
from torchcairn._state.description import Ref
from torchcairn._state.kinds.modules.own_loading import STATE_METHODS, has_harmless_hooks
from torchcairn._state.kinds.modules.wrappers import is_wrapper_class
from torchcairn._state.walk import Walk


def _is_ordinary_class(cls: type) -> bool:
    return (
        all(getattr(cls, it) is getattr(Module, it) for it in (*STATE_METHODS, "get_extra_state"))
        and not issubclass(cls, ScriptModule | AveragedModel)
        and not is_wrapper_class(cls)
        and not cls.__module__.startswith("torch.distributed.")
    )


class OrdinaryModules:
    """Adds them just as the general way would, with a fraction of its calls."""

    def __init__(self, walk: Walk, node: Ref, by_key: dict[str, Module], key: str) -> None:
        self._walk, self._node = walk, walk.nodes[node]
        self._by_key = by_key if walk.restoring else None
        self._prefix = f"{key}." if key else ""
        self._is_ordinary = functools.cache(_is_ordinary_class)

    def add(self, module: Any, path: str, add_other: Callable[[Module, str, Module], None]) -> bool:
        """Says whether it has taken this submodule. `add_other` gets those in it that it cannot."""
        cls: type = type(module)
        if not self._is_ordinary(cls):
            return False
        own = module.__dict__
        if own["_buffers"] or own["_non_persistent_buffers_set"] or "_save_to_state_dict" in own:
            return False
        if (
            own["_state_dict_hooks"]
            or own["_state_dict_pre_hooks"]
            or own["_load_state_dict_pre_hooks"]
            or own["_load_state_dict_post_hooks"]
        ):
            if not has_harmless_hooks(module):
                return False
            # fully_shard's, which puts the shards back. It may run again on the general way.
            for hook in own["_state_dict_pre_hooks"].values():
                hook(module, f"{path}.", True)
        if own["_parameters"] and not self._add_parameters(own["_parameters"], path):
            return False

        self._node.value[path] = module._version
        if self._by_key is not None:
            self._by_key[self._prefix + path] = module
        for name, child in own["_modules"].items():
            if child is not None and not self.add(child, f"{path}.{name}", add_other):
                add_other(child, f"{path}.{name}", module)
        return True

    def _add_parameters(self, parameters: dict[str, Any], path: str) -> bool:
        """Adds all or none, and says which."""
        walk, names, children = self._walk, self._node.names, self._node.children
        first, count = len(walk.tensors), len(names)
        for name, parameter in parameters.items():
            if parameter is None:
                continue
            child = None
            if isinstance(parameter, Parameter):
                traits = (
                    TensorTrait.PARAMETER
                    | TensorTrait.STEADY
                    | (0 if parameter.requires_grad else TensorTrait.FROZEN)
                )
                child = walk.add_simple(parameter, traits)
            if child is None:
                walk.forget_from(len(walk.nodes), first)
                del names[count:], children[count:]
                return False
            names.append(f"{path}.{name}")
            children.append(child)
        return True
