"""diff()."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchcairn._formats.opening import Steps, open_sources
from torchcairn._native import classes, wire
from torchcairn._native.calls import StrPath, run
from torchcairn._native.choices import Rename, Select, choosing, listed
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._native.progress import io_with_progress


class TensorOutline(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True)
class Change:
    """How one key differs between two checkpoints.

    `a` and `b` are plain values, or a tensor's `dtype` and `shape`. The rest is None unless both
    hold numbers that can be compared.
    """

    a: Any
    b: Any
    differing: int | None
    """How many elements differ."""
    largest_difference: float | None
    at: tuple[int, ...] | None
    """The index of the largest difference."""


@dataclass(frozen=True)
class Diff:
    """What diff() returns. It is true if anything differs. A key that only `b` has is added."""

    added: dict[str, Any]
    removed: dict[str, Any]
    changed: dict[str, Change]
    assets: dict[str, str]
    """Each is "added", "removed" or "changed", by name."""
    same: int
    """How many keys are the same."""
    largest_key: str | None
    """The tensor with the largest difference."""

    @property
    def equal(self) -> bool:
        return not (self.added or self.removed or self.changed or self.assets)

    @property
    def largest_difference(self) -> float | None:
        key = self.largest_key
        return None if key is None else self.changed[key].largest_difference

    def __bool__(self) -> bool:
        return not self.equal

    def __repr__(self) -> str:
        parts = [
            f"{len(keys)} {name} {list(keys)[:3]}{'...' * (len(keys) > 3)}"
            for name in ("added", "removed", "changed", "assets")
            if (keys := getattr(self, name))
        ]
        parts.append(f"{self.same} the same")
        if self.largest_key is not None:
            parts.append(f"by up to {self.largest_difference:.6g} in {self.largest_key!r}")
        return f"<Diff: {', '.join(parts)}>"


def diff(
    a: StrPath,
    b: StrPath | None = None,
    *,
    step: Steps = "latest",
    select: Select = None,
    exclude: Select = None,
    rename: Rename = None,
    atol: float = 0,
    rtol: float = 0,
    memory_budget: int | None = None,
    threads: int | None = None,
) -> Diff:
    """Compares two checkpoints of any formats, within the memory budget.

    Keys are named as `a` has them. Two steps are one for each side, or both of the run `a`. Without
    a tolerance the comparison is exact. docs/guides/tools.md has the details.
    """
    select = select if callable(select) else listed(select)
    sources = open_sources([a] if b is None else [a, b], step, select)
    if len(sources) != 2:
        raise InvalidArgumentError("diff takes two checkpoints, or one run and two steps")
    with (
        io_with_progress("comparing", memory_budget, threads) as io,
        choosing(select, exclude, rename) as keys,
    ):
        found = run(classes.Conversion.diff, sources, io, keys, float(atol), float(rtol))
    rows, *summary = wire.decode(found)
    lists: dict[str, dict[str, Any]] = {"added": {}, "removed": {}, "changed": {}}
    for kind, key, first, second, *numbers in rows:
        both = kind == "changed"
        lists[kind][key] = (
            Change(_side(first), _side(second), *numbers) if both else _side(first or second)
        )
    return Diff(lists["added"], lists["removed"], lists["changed"], *summary)


def _side(fields: list[Any]) -> Any:
    return fields[0] if len(fields) == 1 else TensorOutline(*fields)
