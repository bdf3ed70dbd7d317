"""Dataclasses, named tuples and namespaces."""

import argparse
import collections
import copy
import dataclasses
import functools
import types
from collections.abc import Mapping
from typing import Any

from torchcairn._native.constants import Form, Trait
from torchcairn._native.errors import MismatchError
from torchcairn._state.description import Ref
from torchcairn._state.kind import DataKind, register
from torchcairn._state.kinds.plain import replace
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Assign, Walk

_NAMED_TUPLE = "namedtuple "
_NAMESPACES: dict[str, type] = {
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
}


@register
class Records(DataKind):
    precedence = 30
    forms = (Form.RECORD,)

    def resembles(self, cls: type) -> bool:
        return _is_record(cls)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        is_tuple = isinstance(thing, tuple)
        frozen = is_tuple or (
            hasattr(thing, "__dataclass_params__") and thing.__dataclass_params__.frozen
        )
        node = walk.add_container(thing, Form.RECORD, Trait.IMMUTABLE if frozen else 0)
        if is_tuple:
            walk.nodes[node].type_name = _NAMED_TUPLE + type(thing).__name__
        walk.make_assignable(
            node, thing, assign if frozen else functools.partial(_refill, thing, assign)
        )
        assign_field = None if frozen else functools.partial(setattr, thing)
        walk.visit_children(node, _fields_of(thing).items(), key, assign_field)
        return node

    def children(self, thing: Any) -> Mapping[Any, Any]:
        return _fields_of(thing)

    def build_like(self, saved: Saved) -> Any:
        template = saved.template
        is_declared = isinstance(template, tuple) or dataclasses.is_dataclass(template)
        if saved.node.form != Form.RECORD or not is_declared:
            return NotImplemented
        fields, live_names = dict(saved.items()), list(_fields_of(template))
        if set(fields) != set(live_names):
            raise MismatchError(
                f"a saved {saved.node.type_name} has the fields {list(fields)}, but the live one "
                f"has {live_names}"
            )
        if isinstance(template, tuple):
            return template._replace(**fields)  # type: ignore[attr-defined]
        record = copy.copy(template)
        for name, value in fields.items():
            object.__setattr__(record, name, value)
        return record

    def build(self, saved: Saved) -> Any:
        type_name = saved.node.type_name
        if not type_name.startswith(_NAMED_TUPLE):
            # Code that expects a dataclass can go on with a namespace.
            is_expected = saved.is_for_restore and saved.template is None
            fallback = types.SimpleNamespace if is_expected else dict
            return saved.fill(_NAMESPACES.get(type_name, fallback)())
        fields = dict(saved.items())
        try:
            return collections.namedtuple(type_name.removeprefix(_NAMED_TUPLE), fields)(**fields)
        except (ValueError, TypeError):  # Not identifiers.
            return fields


def _is_record(cls: type) -> bool:
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    is_namespace = issubclass(cls, (*_NAMESPACES.values(),))
    return is_named_tuple or is_namespace or dataclasses.is_dataclass(cls)


def _fields_of(record: Any) -> dict[str, Any]:
    if isinstance(record, argparse.Namespace | types.SimpleNamespace):
        return vars(record)
    if isinstance(record, tuple):
        return dict(zip(record._fields, record, strict=True))  # type: ignore[attr-defined]
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def _refill(live: Any, assign: Assign, saved: Any) -> None:
    if not isinstance(saved, dict) and not _is_record(type(saved)):
        replace(assign, saved)
        return
    for name, value in (saved if isinstance(saved, dict) else _fields_of(saved)).items():
        setattr(live, name, value)
