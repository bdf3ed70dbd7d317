"""Sharded, for tensors that are sharded by hand."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchcairn._native.calls import call
from torchcairn._native.constants import Limit
from torchcairn._native.errors import InvalidArgumentError, UnsupportedError
from torchcairn._state.allocation import materialise
from torchcairn._state.description import Ref, StandIn
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.shards.parts import InParts, add_in_parts, stretch_of
from torchcairn._state.walk import Assign, Walk


@dataclass(eq=False)
class Sharded:
    """This rank's part of a tensor that is sharded by hand.

    Each box is `(origin, shape)` or a tuple of slices. With several, `local` is those boxes joined
    along one axis. With `start` instead, `local` is flat, and has the elements of the flattened
    whole from there on. What it has beyond the end is padding.
    """

    local: torch.Tensor
    global_shape: Sequence[int]
    boxes: Sequence[tuple[Sequence[int], Sequence[int]] | tuple[slice, ...]] | None = None
    start: int | None = None


class _ShardedStandIn(StandIn):
    def like(self, tensor: torch.Tensor) -> Any:
        return dataclasses.replace(self.original, local=tensor)

    def allocate(self, data: Any) -> None:
        materialise(self.original.local, data.local)


@register
class ShardedByHand(Kind):
    types = (Sharded,)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        if (thing.boxes is None) == (thing.start is None):
            raise InvalidArgumentError(f"cannot checkpoint {key!r}: Sharded takes boxes or a start")
        if thing.start is not None:
            return add_in_parts(walk, _stretch_of(thing, key))
        try:
            shape = [int(size) for size in thing.global_shape]
            listed = list(thing.boxes)
            if not walk.restoring and len(listed) > Limit.PIECES:
                raise UnsupportedError(
                    f"cannot checkpoint {key!r}: a tensor may have {Limit.PIECES} pieces, and it "
                    f"has {len(listed)} boxes. Join those that touch, or split the tensor"
                )
            boxes = [_box(box, shape) for box in listed]
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"cannot checkpoint {key!r}: Sharded takes a shape, and a list of boxes that are "
                f"each (origin, shape) or a tuple of slices ({error})"
            ) from None
        partition = call(
            walk.native.add_boxes, [box[0] for box in boxes], [box[1] for box in boxes]
        )
        return walk.add_shard(thing.local, shape, partition, _ShardedStandIn(thing))


def _stretch_of(thing: Any, key: str) -> InParts:
    local, start = thing.local, operator.index(thing.start)
    if local.dim() != 1 or not local.is_contiguous() or local.is_meta or start < 0:
        raise InvalidArgumentError(
            f"cannot checkpoint {key!r}: with a start, which is 0 or more, Sharded takes a "
            "contiguous tensor of one axis that has its memory"
        )
    size = min(max(math.prod(thing.global_shape) - start, 0), len(local))
    parts = stretch_of(thing.global_shape, start, local.detach()[:size])
    parts.original = thing
    parts.from_flat = lambda new: dataclasses.replace(
        thing, local=torch.cat([new, new.new_zeros(len(local) - size)])
    )
    return parts


def _box(box: Any, shape: list[int]) -> list[list[int]]:
    parts = (box,) if isinstance(box, slice) else tuple(box)
    if not all(isinstance(part, slice) for part in parts):
        origin, sizes = parts
        return [[int(start) for start in origin], [int(size) for size in sizes]]
    parts += (slice(None),) * (len(shape) - len(parts))
    ranges = [range(size)[part] for size, part in zip(shape, parts, strict=True)]
    if any(span.step != 1 for span in ranges):
        raise ValueError("a slice has a step")
    return [[span.start for span in ranges], [len(span) for span in ranges]]
