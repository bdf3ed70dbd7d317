"""Value, the box that a restore can assign to."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torchcairn._native import values
from torchcairn._native.constants import Form
from torchcairn._state.description import Ref
from torchcairn._state.kind import DataKind, Kinds, register
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Assign, Walk

T = TypeVar("T")


@dataclass
class Value(Generic[T]):
    """A box that a restore can assign to. It takes whatever was saved under its key."""

    value: T


@register
class Boxes(DataKind):
    types = (Value,)
    is_wrapper = True

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        assign_value = functools.partial(setattr, thing, "value")
        if self._holds_objects(thing.value, set()):  # These are restored in place, box or no box.
            return walk.visit(thing.value, key, assign_value)
        return walk.add_receiver(thing, thing.value, key, assign_value)

    def children(self, thing: Any) -> Mapping[Any, Any]:
        return {"value": thing.value}

    def build_like(self, saved: Saved) -> Any:
        return refilled_copy(saved)

    @functools.cached_property
    def _kinds(self) -> Kinds:
        return Kinds()

    def _holds_objects(self, thing: Any, seen: set[int]) -> bool:
        if type(thing) in values.SCALAR_TYPES or id(thing) in seen:
            return False
        seen.add(id(thing))
        kind = self._kinds.of(thing)
        children = kind.children(thing).values()
        return kind.has_identity(thing) or any(self._holds_objects(it, seen) for it in children)


def refilled_copy(saved: Saved) -> Any:
    """A copy of a template that has a `value`, with what was saved as that."""
    box = copy.copy(saved.template)
    # Per-rank state is still wrapped only if none of it is for this rank.
    if saved.vertex.form != Form.PER_RANK:
        box.value = saved.build_like(box.value)
    return box
