"""The keys under which modules hold an optimizer's parameters.

plugin/graph/optimizers.h finds a parameter's key by its memory. That fails if a module saves a
copy or nothing of the parameter, and if several parameters lie on one memory.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchcairn._state.description import Vertex

KeyedParameters = Iterable[tuple[str, Any]]


class ParameterKeys:
    def __init__(self) -> None:
        self._keys: dict[int, str] = {}  # By a parameter's id.
        self._modules: list[Callable[[], KeyedParameters]] = []
        self._lists: list[tuple[Vertex, list[Any]]] = []

    def add(self, parameters: KeyedParameters) -> None:
        """For a module that makes its own state dict."""
        for key, parameter in parameters:
            self._keys.setdefault(id(parameter), key)

    def add_if_needed(self, list_parameters: Callable[[], KeyedParameters]) -> None:
        """For any other module, since listing its parameters takes time."""
        self._modules.append(list_parameters)

    def note_group(self, vertex: Vertex, parameters: list[Any]) -> None:
        self._lists.append((vertex, parameters))

    def finish(self) -> None:
        """Gives each group's list of parameters their keys, if any are known."""
        listed = {id(it): it for _, group in self._lists for it in group}
        if _share_memory([it for it in listed.values() if type(it) is torch.nn.Parameter]):
            for list_parameters in self._modules:
                self.add(list_parameters())
        for vertex, parameters in self._lists if self._keys else ():
            vertex.value = [self._keys.get(id(it)) for it in parameters]


def _share_memory(parameters: list[torch.Tensor]) -> bool:
    try:
        addresses = [*filter(None, map(torch.Tensor.data_ptr, parameters))]
    except RuntimeError:  # A sparse one has no address.
        return True
    return len(set(addresses)) < len(addresses)
