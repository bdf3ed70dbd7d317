"""PerRank, for state that differs between ranks."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

from torchcairn._native.constants import Form, OnResize
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._state.description import Ref
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.boxes import refilled_copy
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Assign, Walk

T = TypeVar("T")
Resize = Literal["error", "keep", "wrap"]

_ON_RESIZE = {"keep": OnResize.NOTHING, "wrap": OnResize.RANK_MODULO_SAVED}


@dataclass
class PerRank(Generic[T]):
    """State that differs between ranks. Each rank gets its own back.

    `resize` says what a restore on another number of ranks does: raise an "error", "keep" the live
    state, or "wrap" round, so that rank r gets saved rank r % n.
    """

    value: T
    resize: Resize = "error"

    def __post_init__(self) -> None:
        if self.resize not in ("error", "keep", "wrap"):
            raise InvalidArgumentError(
                f"resize must be 'error', 'keep' or 'wrap', not {self.resize!r}"
            )

    @property
    def _type_name(self) -> str:
        """One of those that plugin/graph/ranks.h explains."""
        return ""


@register
class PerRankState(Kind):
    types: ClassVar[tuple[type | str, ...]] = (PerRank,)
    is_wrapper = True

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        vertex = walk.add_container(thing, Form.PER_RANK)
        walk.vertices[vertex].on_resize = _ON_RESIZE.get(thing.resize, OnResize.MISMATCH)
        walk.vertices[vertex].type_name = thing._type_name
        assign_value = functools.partial(setattr, thing, "value")
        was_per_rank, walk.is_per_rank = walk.is_per_rank, True
        try:
            walk.link(vertex, "value", walk.visit(thing.value, key, assign_value))
        finally:
            walk.is_per_rank = was_per_rank
        return vertex

    def build_like(self, saved: Saved) -> Any:
        return refilled_copy(saved)
