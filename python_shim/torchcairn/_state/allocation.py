"""Memory for tensors that have none: lazy ones, and those on the meta device."""

import collections
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from torchcairn._native.errors import MismatchError
from torchcairn._upstream.tensors import storage_id, swap_if_unshared

_shared: Any = WeakIdKeyDictionary()


class _SharedMemory:
    """Takes the place of a meta storage that several tensors are views of."""

    def __init__(self) -> None:
        self._elements = self._is_written = torch.empty(0)

    def place(self, live: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        if self._elements.numel() == 0:
            self._elements = data.new_zeros(live.untyped_storage().nbytes() // live.itemsize)
            self._is_written = torch.zeros_like(self._elements, dtype=torch.bool)
        view, is_written = (
            it.as_strided(live.shape, live.stride(), live.storage_offset())
            for it in (self._elements, self._is_written)
        )
        if view.dtype != data.dtype or not torch.equal(
            *(it[is_written].view(torch.uint8) for it in (view, data))
        ):
            raise MismatchError(
                "it shares memory with another live tensor that was saved otherwise"
            )
        is_written.fill_(value=True)
        return view.copy_(data).detach()


def note_shared_storages(tensors: Iterable[torch.Tensor]) -> None:
    """Meta tensors that share a storage will share their memory."""
    distinct = {id(it): it for it in tensors if it.is_meta and _has_storage(it)}
    counts = collections.Counter(map(storage_id, distinct.values()))
    for tensor in distinct.values():
        if counts[storage_id(tensor)] > 1:
            _shared[tensor.untyped_storage()] = _SharedMemory()


def _has_storage(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def materialise(live: Any, data: torch.Tensor) -> None:
    """Gives a lazy or meta tensor `data`. It stays the same object, so ties and optimizers hold."""
    if torch.nn.parameter.is_lazy(live):
        live.materialize((0,), device=data.device)
        live.data = data
        return
    if not live.is_meta:  # A tied one comes once for each of its names.
        return
    is_alike = _shared and type(data) is torch.Tensor and _has_storage(data)
    if is_alike and live.shape == data.shape and (memory := _shared.get(live.untyped_storage())):
        data = memory.place(live, data)
    if isinstance(live, Parameter):
        twin: Any = Parameter(data, live.requires_grad)
    else:
        twin = data.detach().requires_grad_(live.requires_grad)
    if type(data) is torch.Tensor and swap_if_unshared(live, twin):
        return
    twin.__class__ = live.__class__
    twin.__dict__.update(live.__dict__)
    torch.utils.swap_tensors(live, twin)  # type: ignore[no-untyped-call]
