"""Functions and classes inside a state dict. Only their names are stored."""

from typing import Any

from torchcairn._native import values
from torchcairn._state.description import Ref
from torchcairn._state.kind import DataKind, register
from torchcairn._state.kinds.plain import add_value
from torchcairn._state.kinds.refused import refusal
from torchcairn._state.walk import Assign, Walk


@register
class Code(DataKind):
    types = values.CODE_TYPES

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        # A closure or a bound method may hold state that its name does not tell.
        has_state = getattr(thing, "__closure__", None) or "<lambda>" in thing.__qualname__
        if not walk.is_in_state_dict or has_state or thing.__module__ is None:
            raise refusal(thing, key)
        walk.known.note(thing)
        return add_value(walk, thing, assign)
