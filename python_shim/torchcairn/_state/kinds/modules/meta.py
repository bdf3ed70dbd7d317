"""Models that are built without memory, and their tensors that no state dict has."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from torchcairn._state.keys import join
from torchcairn._state.kinds.modules.wrappers import unwrap


@contextlib.contextmanager
def empty_parameters() -> Iterator[None]:
    """Puts the parameters of the modules that this thread builds on the meta device.

    A restore gives them their memory. Unlike under `torch.device("meta")`, buffers are made as
    usual, so those that are not saved, such as a rotary embedding's, have their values.
    """
    thread = threading.get_ident()
    twins: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]

    def to_meta(_module: Module, _name: str, parameter: Any) -> Any:
        is_ordinary = issubclass(type(parameter), Parameter)
        if threading.get_ident() != thread or not is_ordinary or parameter.is_meta:
            return None
        if parameter not in twins and not torch.nn.parameter.is_lazy(parameter):
            empty = torch.empty_like(parameter.data, device="meta")
            twin = torch.Tensor._make_subclass(type(parameter), empty, parameter.requires_grad)
            vars(twin).update(vars(parameter))
            twins[parameter] = twin
        return twins.get(parameter)

    with register_module_parameter_registration_hook(to_meta):
        yield


def unlisted_meta_tensors(module: Module, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Its buffers that are not persistent and its attributes, by their paths."""
    module = unwrap(module)
    # Weight normalisation and pruning compute these anew before each use.
    hooks = module._forward_pre_hooks.values()
    computed = {getattr(it, "name", None) or getattr(it, "_tensor_name", None) for it in hooks}
    transient = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    for name, it in (vars(module) | transient).items():
        if isinstance(it, torch.Tensor) and it.is_meta and name not in computed:
            yield join(path, name), it
    for name, child in module._modules.items():
        if child is not None:
            yield from unlisted_meta_tensors(child, join(path, name))
