"""Dicts whose keys are not all names, but parameters for example. See plugin/graph/keyed.h."""

import copy
import enum
import functools
import operator
from collections import UserDict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from torchcairn._native import values
from torchcairn._native.constants import Form, TypeName
from torchcairn._native.errors import MismatchError, UnsupportedError
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.kind import DataKind, register
from torchcairn._state.kinds.plain import refilling
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Assign, Walk


class ByPlace(dict[Any, Any]):
    """Keyed by parameters, for a dict that an optimizer keys by (group, index)."""

    __slots__ = ("places",)
    places: Mapping[Any, tuple[int, int]]


@register
class KeyedDicts(DataKind):
    forms = (Form.OBJECT,)
    name = TypeName.KEYED

    def build(self, saved: Saved) -> Any:
        template = saved.template
        is_model = isinstance(template, dict | UserDict) and not isinstance(template, ByPlace)
        mapping = empty_like(template) if is_model else {}
        saved.remember(mapping).update(dict(saved.items(functools.partial(self._key, saved))))
        return mapping

    def _key(self, saved: Saved, name: str) -> Any:
        key = saved.vertex.value[name]
        if not isinstance(key, values.TensorKey):
            return key
        if not saved.is_for_restore:
            return key[0] if isinstance(key[-1], int) else key[-1]
        if key[0] is not None:
            return saved.live_tensor(key[0])
        live_keys = list(saved.template) if isinstance(saved.template, Mapping) else []
        if name.isdigit() and len(live_keys) == len(saved.vertex.names):
            return live_keys[key[-1]]
        raise MismatchError(
            f"it is keyed by the tensor {name!r}, which the live state lacks. Save and restore the "
            "model together with it"
        )


@register
class DictsByPlace(KeyedDicts):
    name = f"{TypeName.KEYED} by place"

    def build(self, saved: Saved) -> Any:
        items = saved.items(functools.partial(self._key, saved))
        return ByPlace(items) if saved.is_for_restore else dict(items)


def empty_like(template: Any) -> Any:
    """A mapping with the template's class and attributes, such as a default factory."""
    mapping = copy.copy(template)
    mapping.clear()
    return mapping


def add_keyed(walk: Walk, thing: Mapping[Any, Any], key: str, assign: Assign) -> Ref:
    keys: dict[str, Any] = {}
    vertex = walk.add_container(thing, Form.OBJECT, value=keys)
    walk.vertices[vertex].type_name = (
        DictsByPlace if isinstance(thing, ByPlace) else KeyedDicts
    ).name
    walk.make_assignable(vertex, thing, refilling(thing, assign))
    for position, (own_key, item) in enumerate(thing.items()):
        is_tensor = isinstance(own_key, torch.Tensor)
        name = str(position) if is_tensor else _name_of(own_key)
        if name in keys or not (is_tensor or values.is_plain(own_key)):
            raise UnsupportedError(
                f"cannot checkpoint {key or 'the state'!r}: the keys of a dict must be tensors, or "
                f"plain values that read differently, unlike {own_key!r}"
            )
        put = isinstance(thing, MutableMapping) and functools.partial(
            operator.setitem, thing, own_key
        )
        child = walk.visit(item, join(key, name), put or None)
        if is_tensor:
            keys[name] = thing.places[own_key] if isinstance(thing, ByPlace) else position
            entry = walk.add_vertex(Form.TUPLE, 0, TypeName.KEYED_ENTRY)
            walk.link(entry, 0, walk.visit_tensor(own_key, join(key, name), 0))
            walk.link(entry, 1, child)
            child = entry
        else:
            keys[name] = own_key
            walk.known.note_enums_in(own_key)
        walk.link(vertex, name, child)
    return vertex


def _name_of(key: Any) -> str:
    return (key.name or str(key.value)) if isinstance(key, enum.Enum) else str(key)
