"""Shards that say where they belong, in one of the ways that PyTorch's DCP knows."""

import functools
import importlib
from typing import Any

import torch

from torchcairn._native.errors import UnsupportedError
from torchcairn._state.description import Ref
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.shards.parts import Boxes, InParts, add_kept_in_parts
from torchcairn._state.walk import Assign, Walk, has_shard_fields, lists_its_boxes
from torchcairn._upstream.tensors import SHARDED_TENSOR


@register
class ShardedTensors(Kind):
    types = (SHARDED_TENSOR,)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        whole = thing.metadata()
        boxes = [(it.metadata.shard_offsets, it.tensor) for it in thing.local_shards()]
        return add_kept_in_parts(walk, _of(thing, whole.size, whole.tensor_properties.dtype, boxes))


@register
class BoxLists(Kind):
    types = (torch.Tensor,)

    def resembles(self, cls: type) -> bool:
        return lists_its_boxes(cls)

    def takes(self, thing: Any) -> bool:
        return lists_its_boxes(type(thing))

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        return add_listed_boxes(walk, thing, key)


def add_listed_boxes(walk: Walk, thing: Any, key: str) -> Ref:
    index = importlib.import_module("torch.distributed.checkpoint.metadata").MetadataIndex
    boxes = [
        (chunk.offsets, thing.__get_tensor_shard__(index(key, chunk.offsets, number)))
        for number, chunk in enumerate(thing.__create_chunk_list__())
    ]
    if isinstance(thing, torch.Tensor) and not boxes:
        shape, dtype = thing.shape, thing.dtype
    elif items := thing.__create_write_items__(key, thing):
        shape, dtype = items[0].tensor_data.size, items[0].tensor_data.properties.dtype
    elif hasattr(thing, "size") and hasattr(thing, "dtype"):
        shape, dtype = thing.size(), thing.dtype
    else:
        raise UnsupportedError(
            f"cannot checkpoint {key!r}: it has no chunk on this rank to tell its shape. Give it "
            "size() and dtype, or leave it out of this rank's state"
        )
    return add_kept_in_parts(walk, _of(thing, shape, dtype, boxes))


@register
class TensorsWithFields(Kind):
    types = (torch.Tensor,)

    def takes(self, thing: Any) -> bool:
        return has_shard_fields(thing)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        return add_kept_in_parts(walk, by_fields(thing, thing))


def by_fields(owner: Any, local: torch.Tensor) -> InParts:
    """`local` is sharded as the fields of `owner` say."""
    boxes = list(zip(owner.global_offsets, _local_boxes(owner, local), strict=True))
    return InParts(local, owner.global_shape, boxes, local, functools.partial(_spread, owner))


def _local_boxes(owner: Any, local: torch.Tensor) -> list[torch.Tensor]:
    boxes = []
    for origin, sizes in zip(owner.local_offsets, owner.local_sizes, strict=True):
        box = local.detach()
        for axis, (start, size) in enumerate(zip(origin, sizes, strict=True)):
            box = box.narrow(axis, start, size)
        boxes.append(box)
    return boxes


def _spread(owner: Any, flat: torch.Tensor) -> torch.Tensor:
    local = flat.new_zeros(owner.shape)
    boxes = _local_boxes(owner, local)
    for box, part in zip(boxes, flat.split_with_sizes([it.numel() for it in boxes]), strict=False):
        box.copy_(part.view(box.shape))
    return local


def _of(thing: Any, shape: Any, dtype: torch.dtype, boxes: Boxes) -> InParts:
    return InParts(thing, shape, boxes, boxes[0][1] if boxes else torch.empty(0, dtype=dtype))
