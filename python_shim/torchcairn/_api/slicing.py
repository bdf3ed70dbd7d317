"""Turns an index into the boxes to read, and an index into those."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

# Rows that lie closer than this are read together with those between them.
_GAP_ELEMENTS = 1 << 14


class SlicePlan(NamedTuple):
    origins: list[list[int]]
    shapes: list[list[int]]
    shape: list[int]  # Of the boxes, one after another along the first axis.
    picks: tuple[Any, ...]  # The index into those.


def plan_slice(shape: Sequence[int], index: Any) -> SlicePlan:
    """Takes numbers, slices, None, `...`, and lists or tensors of numbers, as a tensor does."""
    items = [_normalised(it) for it in (index if isinstance(index, tuple) else (index,))]
    free = len(shape) - sum(it is not None and it is not ... for it in items)
    places = [place for place, it in enumerate(items) if it is ...] or [len(items)]
    if free < 0 or len(places) > 1:
        raise IndexError(f"too many indices for a tensor of shape {list(shape)}")
    items[places[0] : places[0] + 1] = [slice(None)] * free
    axes = [place for place, it in enumerate(items) if it is not None]
    row = torch.Size(shape[1:]).numel()
    runs: list[list[range]] = []
    for axis, (place, size) in enumerate(zip(axes, shape, strict=True)):
        gap = max(_GAP_ELEMENTS // max(row, 1), 1) if axis == 0 else size
        items[place], needed = _within_runs(items[place], size, gap)
        runs.append(needed)
    boxes = [[first, *(it[0] for it in runs[1:])] for first in runs[0]] if runs else [[]]
    boxes = [box for box in boxes if all(box)]
    return SlicePlan(
        [[it.start for it in box] for box in boxes],
        [[len(it) for it in box] for box in boxes],
        [sum(map(len, it)) for it in runs],
        tuple(items),
    )


def _normalised(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    numbers = torch.as_tensor(item, device="cpu")
    if numbers.dtype == torch.bool and numbers.ndim == 1:
        return numbers
    # PyTorch takes bytes for a mask, and nested lists for several indexes.
    is_ambiguous = numbers.dtype == torch.uint8 or (isinstance(item, list) and numbers.ndim > 1)
    is_numbers = not (numbers.is_floating_point() or numbers.dtype == torch.bool)
    if numbers.numel() and (is_ambiguous or not is_numbers):
        raise IndexError(
            f"a saved tensor cannot be indexed by a {type(item).__name__} of {numbers.dtype} with "
            f"{numbers.ndim} dimensions. Read it with [...] first"
        )
    return numbers.long() if numbers.ndim else operator.index(numbers)


def _within_runs(item: Any, size: int, gap: int) -> tuple[Any, list[range]]:
    """The stretches of an axis that `item` needs, and what picks the same from them."""
    if isinstance(item, slice):
        wanted = range(size)[item]
        if wanted.step < 0:
            raise IndexError("the step of a slice must be more than zero")
        if wanted.step > gap and wanted:
            return slice(None), [range(it, it + 1) for it in wanted]
        span = range(wanted[0], wanted[-1] + 1) if wanted else range(0)
        return slice(None, None, wanted.step), [span]
    numbers = torch.as_tensor(item, device="cpu")
    if numbers.dtype == torch.bool:
        if len(numbers) != size:
            raise IndexError(f"a mask of {len(numbers)} does not fit an axis of {size}")
        numbers = numbers.nonzero()[:, 0]
    if numbers.numel() and not -size <= numbers.min() <= numbers.max() < size:
        raise IndexError(f"the index {item} is out of range for an axis of {size}")
    numbers = numbers % max(size, 1)
    runs: list[range] = []
    places, total = {}, 0
    for number in sorted(set(numbers.flatten().tolist())):
        if runs and number - runs[-1][-1] <= gap:
            total += number - runs[-1][-1]
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            total += 1
            runs.append(range(number, number + 1))
        places[number] = total - 1
    moved = numbers.apply_(places.__getitem__)
    return (moved if moved.ndim else 0), runs or [range(0)]
