"""Models that are built without memory, and their tensors that no state dict has."""

import contextlib
import threading
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from torchcairn._state.annexes import contents_of
from torchcairn._state.keys import join
from torchcairn._state.kinds.modules.wrappers import unwrap
from torchcairn._upstream.modules import (
    children_of,
    computed_attributes,
    own_buffers,
    transient_names,
)
from torchcairn._upstream.tensors import parameter_like

_LISTED = frozenset(vars(Module()))


@contextlib.contextmanager
def empty_parameters() -> Iterator[None]:
    """Puts the parameters of the modules that this thread builds on the meta device.

    A restore gives them their memory. Unlike under `torch.device("meta")`, buffers are made as
    usual, so those that are not saved, such as a rotary embedding's, have their values.
    """
    thread = threading.get_ident()
    twins: Any = WeakIdKeyDictionary()

    def empty_view(data: torch.Tensor) -> torch.Tensor:
        """Parameters that share a storage still do."""
        if data.layout != torch.strided:
            return torch.empty_like(data, device="meta")
        storage = data.untyped_storage()
        if storage not in twins:
            whole = torch.empty(storage.nbytes(), dtype=torch.uint8, device="meta")
            twins[storage] = whole.untyped_storage()
        empty = torch.empty(0, dtype=data.dtype, device="meta")
        return empty.set_(twins[storage], data.storage_offset(), data.shape, data.stride())

    def to_meta(_module: Module, _name: str, parameter: Any) -> Any:
        is_ordinary = issubclass(type(parameter), Parameter)
        if threading.get_ident() != thread or not is_ordinary or parameter.is_meta:
            return None
        if parameter not in twins and not torch.nn.parameter.is_lazy(parameter):
            empty = empty_view(parameter.data)
            twin = parameter_like(parameter, empty)
            twin.__dict__ = parameter.__dict__  # The constructor may go on to mark the original.
            twins[parameter] = twin
        return twins.get(parameter)

    with register_module_parameter_registration_hook(to_meta):
        yield


def _inside(attribute: Any) -> Iterator[Any]:
    """The attribute or its contents, and what the user's helper objects among them hold."""
    for it in contents_of(attribute):
        yield it
        if not (callable(it) or type(it).__module__.startswith(("torch", "builtins"))):
            yield from contents_of(getattr(it, "__dict__", None))


def unlisted_meta_tensors(
    module: Module, listed: Container[int], path: str = ""
) -> Iterator[tuple[str, torch.Tensor]]:
    """The meta tensors among a module's attributes and transient buffers, by their paths.

    `listed` has the ids of the tensors that the restore knows already.
    """
    module = unwrap(module)
    computed = computed_attributes(module)
    transient = {name: own_buffers(module).get(name) for name in transient_names(module)}
    for name, attribute in (vars(module) | transient).items():
        if name not in computed and name not in _LISTED:
            found = (it for it in _inside(attribute) if isinstance(it, torch.Tensor) and it.is_meta)
            if (first := next((it for it in found if id(it) not in listed), None)) is not None:
                yield join(path, name), first
    for name, child in children_of(module).items():
        if child is not None:
            yield from unlisted_meta_tensors(child, listed, join(path, name))
