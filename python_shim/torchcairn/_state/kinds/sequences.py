"""Lists, tuples and deques."""

import collections
from collections.abc import Mapping
from typing import Any

from torchcairn._native import values
from torchcairn._native.constants import Form, Role, TypeName
from torchcairn._native.errors import MismatchError
from torchcairn._state.description import Ref, check_children
from torchcairn._state.kind import DataKind, register
from torchcairn._state.kinds.plain import add_value, check_if_long, refilling
from torchcairn._state.kinds.records.styles import style_of
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Assign, Walk


@register
class Sequences(DataKind):
    types = (list, tuple, collections.deque)
    forms = (Form.LIST, Form.TUPLE)

    def takes(self, thing: Any) -> bool:
        return type(thing) in self.types  # A subclass may hold more than its items.

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        is_deque = type(thing) is collections.deque
        if thing and not is_deque and set(map(type, thing)) <= values.SCALAR_TYPES:
            check_if_long(thing, key)
            return add_value(walk, thing, assign)
        check_children(thing, key)
        if type(thing) is tuple:
            vertex = walk.add_container(thing, Form.TUPLE, role=Role.IMMUTABLE)
        else:
            vertex = walk.add_container(thing, Form.LIST, value=thing.maxlen if is_deque else None)
        walk.make_assignable(vertex, thing, refilling(thing, assign))
        walk.visit_children(vertex, enumerate(thing), key, getattr(thing, "__setitem__", None))
        return vertex

    def children(self, thing: Any) -> Mapping[Any, Any]:
        return dict(enumerate(thing))

    def new_child(self, thing: Any) -> Any:
        if not thing or type(thing) is tuple:
            return None
        style = style_of(type(thing[-1]))
        return style.template_for_another(thing[-1]) if style.is_declared else None

    def build(self, saved: Saved) -> Any:
        if saved.is_mapping:
            if isinstance(saved.template, self.types):
                raise MismatchError(
                    f"a list has only the items {saved.vertex.names}, since the others are left "
                    "out. Give the live list its items, or exclude all of it"
                )
            return saved.fill({})
        if saved.vertex.form == Form.TUPLE:
            return tuple(item for _, item in saved.items())
        is_deque = saved.vertex.type_name == "collections.deque"
        sequence = saved.remember(collections.deque(maxlen=saved.vertex.value) if is_deque else [])
        sequence.extend([item for _, item in saved.items()])
        return sequence


@register
class Numbers(DataKind):
    """C++ stores a long list of numbers as a tensor."""

    forms = (Form.TENSOR,)
    name = TypeName.NUMBERS

    def build(self, saved: Saved) -> Any:
        return saved.tensor().tolist()
