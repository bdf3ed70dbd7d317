"""DTensors. Each is described as its local shard, with its layout."""

import sys
from typing import Any

import torch

from torchcairn._native.calls import call
from torchcairn._native.errors import CheckpointError, UnsupportedError
from torchcairn._state.description import Ref, StandIn
from torchcairn._state.kind import register
from torchcairn._state.kinds.composites.sharded import build_sharded, describe_sharded
from torchcairn._state.kinds.shards.self_describing import add_listed_boxes
from torchcairn._state.kinds.tensors import AnyTensor, is_wrapper_subclass
from torchcairn._state.saved import Saved
from torchcairn._state.walk import ORDINARY_TENSOR_TYPES, Assign, Shards, Walk, lists_its_boxes
from torchcairn._upstream.tensors import (
    SHARD_PLACEMENTS,
    dtensor_like,
    local_of,
    replicated_like,
    spec_of,
)

_LIBRARY = "torch.distributed.tensor"


class _DTensorStandIn(StandIn):
    def like(self, tensor: torch.Tensor) -> Any:
        model = self.original
        return dtensor_like(model, tensor, model.placements, model.shape, model.stride())

    def beside(self, whole: torch.Tensor, *, had_layout: bool) -> Any:
        return replicated_like(self.original, whole) if had_layout else whole


@register
class DTensors(AnyTensor):
    types = ("torch.distributed.tensor.DTensor",)

    def __init__(self) -> None:
        self._partitions: dict[tuple[Any, Any, bool], int] = {}

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        if lists_its_boxes(type(local_of(thing))):
            return add_listed_boxes(walk, thing, key)
        partition = self._partition_of(walk, _layout_of(spec_of(thing)), key)
        local = local_of(thing)
        if hasattr(local, "trigger_wait"):  # The result of a collective that may be under way.
            local = local.trigger_wait()
        if type(local) is not torch.Tensor and is_wrapper_subclass(local):
            return describe_sharded(walk, thing, key)
        shard = walk.add_shard(local, list(thing.shape), partition, _DTensorStandIn(thing))
        return self.keep_if_parameter(walk, thing, shard)

    def shards_of(self, walk: Walk, tensors: list[Any]) -> Shards | None:
        if walk.restoring or type(tensors[0]) is not sys.modules[_LIBRARY].DTensor:
            return None
        shards = list(map(local_of, tensors))
        if not set(map(type, shards)) <= ORDINARY_TENSOR_TYPES:
            return None
        specs = list(map(spec_of, tensors))
        by_id = dict(zip(map(id, specs), specs, strict=True))
        layout, partition = None, -1
        for number, spec in by_id.items():
            # Neighbours mostly have one layout, and comparing is quicker than looking up.
            if (own := _layout_of(spec)) != layout:
                try:
                    layout, partition = own, self._partition_of(walk, own, "")
                except CheckpointError:  # describe() will refuse it by its key.
                    return None
            by_id[number] = partition
        return Shards(shards, list(map(by_id.__getitem__, map(id, specs))))

    def _partition_of(self, walk: Walk, layout: tuple[Any, Any, bool], key: str) -> int:
        if (partition := self._partitions.get(layout)) is None:
            partition = self._partitions[layout] = _add_layout(walk, *layout, key)
        return partition

    def build_like(self, saved: Saved) -> Any:
        return build_sharded(saved)


def _layout_of(spec: Any) -> tuple[Any, Any, bool]:
    is_literal = getattr(spec, "use_strided_shard_as_shard_order", None) is False
    return spec.mesh, spec.placements, is_literal


def _add_layout(walk: Walk, mesh: Any, placements: Any, is_literal: bool, key: str) -> int:
    for axis, placement in enumerate(placements):
        if not placement.is_replicate() and (mesh.mesh.diff(dim=axis) < 0).any():
            # Sorting would be as much of a guess: a tensor does not tell which API has made it.
            raise UnsupportedError(
                f"cannot checkpoint {key!r}: it is sharded over ranks that do not ascend, along "
                f"dimension {axis} of its mesh. distribute_tensor places shards in the mesh's "
                "order, but FSDP and the collectives in that of the ranks, so where this shard "
                "belongs is ambiguous. Build the mesh with ascending ranks, as init_device_mesh "
                "does, or say where the shard lies with Sharded"
            )
    coordinate = mesh.get_coordinate()
    return call(
        walk.native.add_layout,
        list(mesh.mesh_dim_names or (f"dim{i}" for i in range(mesh.ndim))),
        list(mesh.shape),
        mesh.mesh.flatten().tolist(),
        [_placement(each, key) for each in placements],
        None if coordinate is None else list(coordinate),
        is_literal,
    )


def _placement(placement: Any, key: str) -> list[int]:
    """[axis, split factor], or nothing for a replica."""
    if placement.is_partial():
        raise UnsupportedError(
            f"cannot checkpoint {key!r}: it is {placement!r}, so no rank has its values. "
            "redistribute() it to Replicate or Shard first"
        )
    if placement.is_replicate():
        return []
    if type(placement).__name__ not in SHARD_PLACEMENTS:
        raise UnsupportedError(
            f"cannot checkpoint {key!r}: the placement {placement!r} is unknown. Describe the "
            "local shard with Sharded"
        )
    return [placement.dim, int(getattr(placement, "split_factor", 1))]
