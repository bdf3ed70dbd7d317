"""FullyShardedDataParallel, the first FSDP, joins parameters into a flat one and shards that."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from torchcairn._native.errors import UnsupportedError
from torchcairn._state.kinds.shards.parts import InParts, Member, stretch_of
from torchcairn._state.walk import Walk

_NOTES = "flat parameters"


def is_fsdp(module: object) -> bool:
    library = sys.modules.get("torch.distributed.fsdp")
    return isinstance(module, getattr(library, "FullyShardedDataParallel", ()))


def is_flat(parameter: object) -> bool:
    return hasattr(parameter, "_shard_param_infos")


def members_of(walk: Walk, flat: Any) -> list[Member]:
    known = walk.notes.setdefault(_NOTES, {})
    if id(flat) not in known:
        known[id(flat)] = members = list(_members(flat))
        # With use_orig_params, these are what an optimizer has.
        known.update(zip(map(id, flat._params or ()), members, strict=False))
    return list(known[id(flat)])


def member_for(walk: Walk, parameter: object) -> Member | None:
    """For one that an FSDP in the state keeps as a view of its flat parameter."""
    if not getattr(parameter, "_fsdp_flattened", False) or is_flat(parameter):
        return None
    found: Member | None = walk.notes.get(_NOTES, {}).get(id(parameter))
    walk.wants_second_pass |= found is None  # The model may come later.
    return found


def as_one(flat: Any, shard: torch.Tensor) -> InParts:
    """Something that lies as the shard of `flat` does, as a part of one flat whole."""
    infos = flat._shard_param_infos
    held = [number for number, info in enumerate(infos) if info.in_shard]
    start = sum(flat._numels[: held[0]]) + infos[held[0]].intra_param_start_idx if held else 0
    size = sum(infos[number].numel_in_shard for number in held)
    parts = stretch_of([sum(flat._numels)], start, shard.detach()[:size])
    parts.original = shard
    parts.from_flat = lambda new: torch.nn.functional.pad(new, (0, len(shard) - size))
    return parts


def shard_of(flat: Any) -> torch.Tensor:
    """While FSDP computes with it, its own data is the whole."""
    shard: torch.Tensor = getattr(flat, "_local_shard", flat)
    return shard.detach()


def _members(flat: Any) -> Iterator[Member]:
    if any(it is not None for it in flat._param_extensions):
        raise UnsupportedError(
            f"cannot checkpoint {flat._fqns[0]!r}: FullyShardedDataParallel has flattened shards "
            "of tensor parallelism. Use fully_shard, or save the state dicts that it gathers"
        )
    shard = shard_of(flat)
    for shape, info in zip(flat._shapes, flat._shard_param_infos, strict=True):
        start, offset = info.intra_param_start_idx or 0, info.offset_in_shard or 0
        in_shard = slice(offset, offset + (info.numel_in_shard or 0))
        yield Member.of(shape, start, in_shard, shard)
