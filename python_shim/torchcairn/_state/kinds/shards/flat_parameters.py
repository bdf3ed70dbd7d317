"""FullyShardedDataParallel, the first FSDP, joins parameters into a flat one and shards that."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from torchcairn._native.errors import UnsupportedError
from torchcairn._state.kinds.shards.parts import InParts, Member, stretch_of
from torchcairn._state.walk import Walk
from torchcairn._upstream import fsdp

_NOTES = "flat parameters"


def is_fsdp(module: object) -> bool:
    library = sys.modules.get("torch.distributed.fsdp")
    return isinstance(module, getattr(library, "FullyShardedDataParallel", ()))


def is_flat(parameter: object) -> bool:
    return hasattr(parameter, fsdp.FLAT_MARK)


def members_of(walk: Walk, flat: Any) -> list[Member]:
    known = walk.notes.setdefault(_NOTES, {})
    if id(flat) not in known:
        known[id(flat)] = members = list(_members(flat))
        # With use_orig_params, an optimizer has the original parameters.
        known.update(zip(map(id, fsdp.member_originals(flat) or ()), members, strict=False))
    return list(known[id(flat)])


def member_for(walk: Walk, parameter: object) -> Member | None:
    """None unless an FSDP in the state keeps the parameter as a view of a flat one."""
    if not getattr(parameter, fsdp.FLATTENED_MARK, False) or is_flat(parameter):
        return None
    found: Member | None = walk.notes.get(_NOTES, {}).get(id(parameter))
    walk.wants_second_pass |= found is None  # The model may come later.
    return found


def as_one(flat: Any, shard: torch.Tensor) -> InParts:
    """Places `shard`, which is laid out like the local shard of `flat`, in one flat whole."""
    infos, sizes = fsdp.member_shards(flat), fsdp.member_sizes(flat)
    held = [number for number, info in enumerate(infos) if info.in_shard]
    start = sum(sizes[: held[0]]) + infos[held[0]].intra_param_start_idx if held else 0
    size = sum(infos[number].numel_in_shard for number in held)
    parts = stretch_of([sum(sizes)], start, shard.detach()[:size])
    parts.original = shard
    parts.from_flat = lambda new: torch.nn.functional.pad(new, (0, len(shard) - size))
    return parts


def _members(flat: Any) -> Iterator[Member]:
    if name := fsdp.name_if_tensor_parallel(flat):
        raise UnsupportedError(
            f"cannot checkpoint {name!r}: FullyShardedDataParallel has flattened shards "
            "of tensor parallelism. Use fully_shard, or save the state dicts that it gathers"
        )
    shard = fsdp.shard_of(flat)
    for shape, info in zip(fsdp.member_shapes(flat), fsdp.member_shards(flat), strict=True):
        start, offset = info.intra_param_start_idx or 0, info.offset_in_shard or 0
        in_shard = slice(offset, offset + (info.numel_in_shard or 0))
        yield Member.of(shape, start, in_shard, shard)
