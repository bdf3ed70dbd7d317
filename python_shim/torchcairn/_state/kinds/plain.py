"""Plain values, which are stored in the manifest. _native/values.py lists their types."""

import collections
import functools
from typing import Any

from torchcairn._native import values
from torchcairn._native.constants import Form
from torchcairn._native.sizes import check_values
from torchcairn._state.description import Ref
from torchcairn._state.kind import DataKind, register
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Assign, Walk

_REFILLABLE = (list, dict, set, bytearray, collections.deque)
_MAY_BE_LONG = (str, bytes, bytearray, list, tuple, set, frozenset)


@register
class PlainValue(DataKind):
    types = (*values.LEAF_TYPES, "numpy.generic")
    forms = (Form.VALUE,)

    def takes(self, thing: Any) -> bool:
        return values.is_plain(thing)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        check_if_long(thing, key)
        if walk.restoring and type(thing) not in values.SCALAR_TYPES:
            walk.known.note_enums_in(thing)
        return add_value(walk, thing, assign)

    def build(self, saved: Saved) -> Any:
        return saved.vertex.value


def check_if_long(thing: Any, key: str) -> None:
    """All values are checked together later, but then no key can be named, or excluded."""
    if isinstance(thing, _MAY_BE_LONG) and len(thing) > 1_000_000:
        check_values([thing], repr(key or "the state"))


def add_value(walk: Walk, thing: Any, assign: Assign) -> Ref:
    """Adds `thing` as one value, with all that is in it."""
    vertex = walk.add_vertex(Form.VALUE, value=thing)
    if isinstance(thing, _REFILLABLE):
        walk.remember(thing, vertex)
    walk.make_assignable(vertex, thing, refilling(thing, assign))
    return vertex


def refilling(live: Any, assign: Assign) -> Assign:
    """Changes a container in place where it can, for the sake of other references to it."""
    return functools.partial(_refill, live, assign) if isinstance(live, _REFILLABLE) else assign


def replace(assign: Assign, saved: object) -> None:
    if assign is None:
        raise TypeError(f"a {type(saved).__name__} was saved here. Wrap the live one in Value")
    assign(saved)


def _refill(live: Any, assign: Assign, saved: Any) -> None:
    if isinstance(live, dict | set):
        fits, add = isinstance(saved, dict if isinstance(live, dict) else set), live.update
    else:
        fits, add = isinstance(saved, list | tuple | bytearray | collections.deque), live.extend
    if not fits:
        replace(assign, saved)
        return
    live.clear()
    add(saved)
