"""Parameters that look like ordinary tensors, but are shards, as their slots then are."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torchcairn._state.kinds.shards.flat_parameters import as_one, is_flat, member_for
from torchcairn._state.kinds.shards.parts import InParts, stretch_of
from torchcairn._state.kinds.shards.self_describing import by_fields
from torchcairn._state.walk import Walk, has_shard_fields, is_dense
from torchcairn._upstream.fsdp import shard_of


def as_shards(
    walk: Walk, parameters: list[Any], slots: Iterable[tuple[Any, Any]]
) -> Iterator[tuple[Any, Any]]:
    """A plain slot of a parameter that is only a shard is a shard too."""
    for name, own in slots:
        shard = as_shard(walk, parameters[name]) if isinstance(name, int) else None
        if shard is None or not isinstance(own, dict):
            yield name, own
        elif not shard.is_elsewhere:
            yield name, {slot: shard.describe(it) for slot, it in own.items()}


@dataclass
class Shard:
    parameter: Any  # As the walk is to describe it.
    shapes: tuple[Any, ...]  # The shapes that its elementwise slots may have.
    in_parts: Callable[[torch.Tensor], InParts]
    is_elsewhere: bool = False  # Then it gets no gradient here, so its slots would go stale.

    def describe(self, slot: Any) -> Any:
        return self.in_parts(slot) if is_dense(slot) and slot.shape in self.shapes else slot


def as_shard(walk: Walk, parameter: Any) -> Shard | None:
    if walk.is_per_rank:
        return None
    if is_flat(parameter):
        shard = shard_of(parameter)
        return Shard(as_one(parameter, shard), (shard.shape,), functools.partial(as_one, parameter))
    if member := member_for(walk, parameter):
        # FSDP leaves a parameter its shape if it does not shard.
        local = member.parameter.original
        shape = parameter.shape if parameter.numel() == len(local) else local.shape
        member.parameter.from_flat = lambda flat: flat.view(shape)
        in_parts = functools.partial(stretch_of, member.shape, member.start)
        return Shard(member.parameter, (local.shape, shape), in_parts, member.size == 0)
    if has_shard_fields(parameter):
        return Shard(parameter, (parameter.shape,), functools.partial(by_fields, parameter))
    return None
