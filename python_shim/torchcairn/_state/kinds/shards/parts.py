"""A tensor of which this rank has some boxes, each a tensor of its own."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchcairn._native.calls import call
from torchcairn._native.constants import Trait
from torchcairn._native.errors import UnsupportedError
from torchcairn._state.description import Ref, StandIn
from torchcairn._state.kind import Kind, register
from torchcairn._state.walk import Assign, Walk

Boxes = list[tuple[Sequence[int], torch.Tensor]]  # Each with its origin in the whole.


@dataclass(eq=False)
class InParts(StandIn):
    shape: Sequence[int]
    boxes: Boxes
    model: torch.Tensor  # For the dtype and the device.
    # Makes something like `original` of a flat tensor that has the boxes one after the other.
    from_flat: Callable[[torch.Tensor], Any] | None = None

    def like(self, tensor: torch.Tensor) -> Any:
        if self.from_flat is None:
            raise UnsupportedError(f"a new {type(self.original).__name__} cannot be made")
        return self.from_flat(tensor)


@register
class TensorsInParts(Kind):
    types = (InParts,)

    def describe(self, walk: Walk, thing: InParts, key: str, assign: Assign) -> Ref:
        return walk.remember(thing, add_in_parts(walk, thing))


def add_in_parts(walk: Walk, parts: InParts) -> Ref:
    origins = [list(origin) for origin, _ in parts.boxes]
    partition = call(walk.native.add_parts, origins, [box for _, box in parts.boxes])
    return walk.add_shard(parts.model, list(parts.shape), partition, parts)


def add_kept_in_parts(walk: Walk, parts: InParts) -> Ref:
    """Inside a state dict too, it is filled where it lies, as DCP does."""
    tensor = add_in_parts(walk, parts)
    if walk.restoring and walk.receiver_depth > 0:
        return walk.add_tensor_vertex(tensor, Trait.IDENTITY)
    return walk.remember(parts.original, tensor)


def stretch_of(shape: Sequence[int], start: int, local: torch.Tensor) -> InParts:
    """`local` has the elements of the flattened whole from `start` on."""
    flat = local.detach().view(-1)
    spans = list(_spans(tuple(shape), start, start + len(flat)))
    views = flat.split_with_sizes([math.prod(sizes) for _, sizes in spans]) if spans else ()
    boxes: Boxes = [(at, it.view(sizes)) for (at, sizes), it in zip(spans, views, strict=True)]
    return InParts(local, shape, boxes, flat, lambda new: new.view(local.shape))


@dataclass(eq=False)
class Member:
    """One of the model's own parameters, and where this rank has a stretch of it in a buffer."""

    shape: torch.Size
    start: int  # In the flattened parameter.
    in_shard: slice
    parameter: InParts

    @classmethod
    def of(cls, shape: Sequence[int], start: int, in_shard: slice, shard: torch.Tensor) -> "Member":
        return cls(torch.Size(shape), start, in_shard, stretch_of(shape, start, shard[in_shard]))

    @property
    def size(self) -> int:
        return int(self.in_shard.stop - self.in_shard.start)

    def of_shard(self, shard: torch.Tensor) -> InParts:
        """Its part of something that lies as this rank's shard of the buffer does."""
        return stretch_of(self.shape, self.start, shard.detach()[self.in_shard])


def _spans(
    shape: tuple[int, ...], start: int, stop: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The origins and sizes of the boxes that these elements make, in their order."""
    if not shape and start < stop:
        yield (), ()
    while shape and start < stop:
        row_size = math.prod(shape[1:])
        row, skipped = divmod(start, row_size)
        if whole_rows := 0 if skipped else (stop - start) // row_size:
            yield (row, *[0] * len(shape[1:])), (whole_rows, *shape[1:])
            start += whole_rows * row_size
            continue
        end = min(row_size, skipped + stop - start)
        for origin, sizes in _spans(shape[1:], skipped, end):
            yield (row, *origin), (1, *sizes)
        start += end - skipped
