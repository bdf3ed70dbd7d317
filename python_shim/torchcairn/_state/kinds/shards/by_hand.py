"""Sharded, for tensors that are sharded by hand."""

import dataclasses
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
from torchcairn._state.walk import Assign, Walk


@dataclass(eq=False)
class Sharded:
    """This rank's part of a tensor that is sharded by hand.

    Each box is `(origin, shape)` or a tuple of slices. With several, `local` is those boxes joined
    along one axis.
    """

    local: torch.Tensor
    global_shape: Sequence[int]
    boxes: Sequence[tuple[Sequence[int], Sequence[int]] | tuple[slice, ...]]


class _ShardedStandIn(StandIn):
    def like(self, tensor: torch.Tensor) -> Any:
        return dataclasses.replace(self.original, local=tensor)

    def allocate(self, data: Any) -> None:
        materialise(self.original.local, data.local)


@register
class ShardedByHand(Kind):
    types = (Sharded,)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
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
