"""Finds out how a library's code cuts, joins and turns tensors, by running it on stand-ins."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_Numbers = tuple[int, ...]


@dataclass(frozen=True)
class _Piece:
    """A box of the original at `key`, and where it lies now."""

    key: str
    start: _Numbers
    sizes: _Numbers
    origin: _Numbers
    axes: _Numbers  # For each axis now, the original's. -1 is for a new one.


def _spliced(numbers: _Numbers, axis: int, removed: int, *new: int) -> _Numbers:
    return (*numbers[:axis], *new, *numbers[axis + removed :])


class Traced:
    """Anything that is no cut, join or turn raises AttributeError or TypeError."""

    def __init__(self, shape: Iterable[int], pieces: Iterable[_Piece]) -> None:
        self.shape, self.pieces = torch.Size(shape), list(pieces)
        self.ndim = len(self.shape)

    @classmethod
    def original(cls, key: str, shape: Sequence[int]) -> "Traced":
        start = (0,) * len(shape)
        return cls(shape, [_Piece(key, start, tuple(shape), start, tuple(range(len(shape))))])

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        return getattr(cls, function.__name__)(*arguments, **keywords or {})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"it takes {name}(), and not only cuts and joins")

    def __getitem__(self, index: object) -> Any:
        raise TypeError("it takes indexing, and not only cuts and joins")

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def contiguous(self) -> "Traced":
        return self

    def transpose(self, dim0: int, dim1: int) -> "Traced":
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self._with_axes(order)

    def squeeze(self, dim: int) -> "Traced":
        kept = (it for it in range(self.ndim) if it != dim % self.ndim or self.shape[it] != 1)
        return self._with_axes(list(kept))

    def unsqueeze(self, dim: int) -> "Traced":
        return self._with_axes(_spliced(tuple(range(self.ndim)), dim % (self.ndim + 1), 0, -1))

    def _with_axes(self, order: Sequence[int]) -> "Traced":
        def moved(numbers: _Numbers, new: int) -> _Numbers:
            return tuple(new if it < 0 else numbers[it] for it in order)

        pieces = (
            _Piece(it.key, it.start, it.sizes, moved(it.origin, 0), moved(it.axes, -1))
            for it in self.pieces
        )
        return Traced(moved(self.shape, 1), pieces)

    def narrow(self, dim: int, start: int, length: int) -> "Traced":
        dim %= self.ndim
        pieces = []
        for it in self.pieces:
            axis, origin = it.axes[dim], it.origin[dim]
            first = max(origin, start)
            size = min(origin + (1 if axis < 0 else it.sizes[axis]), start + length) - first
            if size <= 0:
                continue
            box = it.start, it.sizes
            if axis >= 0:
                corner = _spliced(it.start, axis, 1, it.start[axis] + first - origin)
                box = corner, _spliced(it.sizes, axis, 1, size)
            pieces.append(_Piece(it.key, *box, _spliced(it.origin, dim, 1, first - start), it.axes))
        return Traced(_spliced(self.shape, dim, 1, length), pieces)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> list["Traced"]:
        total = self.shape[dim]
        if isinstance(sizes, int):
            sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
        if sum(sizes) != total:
            raise ValueError(f"a size of {total} cannot be split into {list(sizes)}")
        ends = itertools.accumulate(sizes)
        return [self.narrow(dim, end - size, size) for end, size in zip(ends, sizes, strict=True)]

    def chunk(self, chunks: int, dim: int = 0) -> list["Traced"]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def unbind(self, dim: int = 0) -> list["Traced"]:
        return [it.squeeze(dim) for it in self.split(1, dim)]

    @staticmethod
    def stack(tensors: Iterable["Traced"], dim: int = 0) -> "Traced":
        return Traced.cat([it.unsqueeze(dim) for it in tensors], dim)

    @staticmethod
    def cat(tensors: Sequence["Traced"], dim: int = 0) -> "Traced":
        dim %= tensors[0].ndim
        if len({_spliced(it.shape, dim, 1) for it in tensors}) > 1:
            raise ValueError("the parts of a tensor have shapes that do not fit each other")
        pieces, total = [], 0
        for tensor in tensors:
            for it in tensor.pieces:
                origin = _spliced(it.origin, dim, 1, it.origin[dim] + total)
                pieces.append(dataclasses.replace(it, origin=origin))
            total += tensor.shape[dim]
        return Traced(_spliced(tensors[0].shape, dim, 1, total), pieces)


def cutouts_of(results: Mapping[str, Traced]) -> dict[str, list[Any]]:
    """By the key of each original, as cutouts_in() of plugin/interop/assembly.h takes them."""
    series = defaultdict(list)
    for name, result in results.items():
        for it in result.pieces:
            before, found, after = name.rpartition(f".{it.start[0]}." if it.start else "\0")
            pattern = f"{before}.*.{after}" if found and it.sizes[0] == 1 else name
            likeness = it.key, pattern, result.shape, it.origin, it.start[1:], it.sizes, it.axes
            fields = result.shape, it.origin, it.start, it.sizes, it.axes
            series[likeness].append([name, *map(list, fields)])
    cutouts = defaultdict(list)
    for (key, pattern, *_), rows in series.items():
        starts = [row[3][:1] for row in rows]
        if len(rows) > 1 and pattern.count("*") == 1 and starts == [[i] for i in range(len(rows))]:
            cutouts[key].append([pattern, *rows[0][1:], len(rows)])
        else:
            cutouts[key] += [[*row, 0] for row in rows]
    return cutouts
