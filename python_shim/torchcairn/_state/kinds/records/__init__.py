"""Objects that are their named fields: dataclasses, named tuples, namespaces and their like."""

import collections
import copy
import functools
import types
from collections.abc import Mapping
from typing import Any

from torchcairn._native import values
from torchcairn._native.constants import Form, Role, Trait, TypeName
from torchcairn._native.errors import MismatchError
from torchcairn._state.annexes import is_of_the_process
from torchcairn._state.description import Ref, Target
from torchcairn._state.keys import join
from torchcairn._state.kind import DataKind, OngoingRestore, register
from torchcairn._state.kinds.plain import replace
from torchcairn._state.kinds.records.styles import BY_ATTRIBUTES, NAMESPACES, NO_RECORD, style_of
from torchcairn._state.known import Known, way_out
from torchcairn._state.saved import Matched, Saved
from torchcairn._state.walk import Assign, Walk

_NAMED_TUPLE = "namedtuple "
_DATACLASS = "dataclass "  # One with further attributes, which is an OBJECT.


@register
class Records(DataKind):
    precedence = 30
    forms = (Form.RECORD, Form.OBJECT)

    def __init__(self) -> None:
        self._caches: list[tuple[object, str]] = []

    def before_restore(self, restore: OngoingRestore, *, allocates: bool) -> None:
        for record, name in self._caches:  # They would go stale.
            vars(record).pop(name, None)

    def resembles(self, cls: type) -> bool:
        return style_of(cls) is not NO_RECORD

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        style = style_of(type(thing))
        is_frozen = style.is_frozen(thing)
        ref = walk.add_container(thing, Form.RECORD)
        vertex = walk.vertices[ref]
        if isinstance(thing, tuple):
            vertex.type_name = _NAMED_TUPLE + type(thing).__name__
        if walk.restoring:
            _note_classes(walk.known, type(thing))
            if is_frozen:
                vertex.role = Role.IMMUTABLE if assign else Role.FIXED
            vertex.traits = Trait.OPEN | Trait.IDENTITY * (style is BY_ATTRIBUTES)
            vertex.target = Target(thing, functools.partial(_refill, thing, assign))
        put = functools.partial(style.put, thing)
        walk.visit_children(ref, style.fields(thing).items(), key, None if is_frozen else put)

        with walk.inside(state_dict=True):
            extras, left_out = self._extras_of(walk, thing, key)
            for name, extra in extras.items():
                put_extra = functools.partial(put, name)
                walk.link(ref, name, walk.add_receiver(None, extra, join(key, name), put_extra))
        if extras or not style.is_plain_data:
            vertex.form = Form.OBJECT
            vertex.type_name = (_DATACLASS if style.is_plain_data else "") + vertex.type_name
        if vertex.form == Form.OBJECT or style.is_declared:
            vertex.value = (*extras, *left_out)
        return ref

    def _extras_of(self, walk: Walk, record: Any, key: str) -> tuple[dict[str, Any], list[str]]:
        """Its further attributes that are state, and the names of the others."""
        style = style_of(type(record))
        extras = style.extras(record)
        left_out = [
            name
            for name, it in extras.items()
            if (is_of_the_process(it) or style.is_cache(record, name))
            and not walk.can_store(it, join(key, name))
        ]
        if style is BY_ATTRIBUTES:  # A new one would be made without them.
            left_out = []
        if walk.restoring:
            caches = [name for name in extras if style.is_cache(record, name)]
            stale = [it for it in caches if it in left_out or values.is_plain(extras[it])]
            self._caches += [(record, name) for name in stale]
            left_out += stale
        return {name: it for name, it in extras.items() if name not in left_out}, left_out

    def children(self, thing: Any) -> Mapping[Any, Any]:
        style = style_of(type(thing))
        return style.fields(thing) | style.extras(thing)

    def build_like(self, saved: Saved) -> Any:
        template, style = saved.template, style_of(type(saved.template))
        if saved.vertex.form not in self.forms or isinstance(template, (*NAMESPACES.values(),)):
            return NotImplemented
        # The template may only be the item before it in a list.
        stored_class = saved.known.find(saved.vertex.type_name.removeprefix(_DATACLASS))
        if stored_class is not None and stored_class.__name__ != type(template).__name__:
            return NotImplemented
        fields, live_names = dict(saved.items()), list(style.fields(template))
        if set(fields) - set(saved.vertex.value or ()) != set(live_names):
            raise MismatchError(
                f"a saved {saved.vertex.type_name} has the fields {list(fields)}, but the live one "
                f"has {live_names}"
            )
        if isinstance(template, tuple):
            return template._replace(**fields)  # type: ignore[attr-defined]
        return _filled(copy.copy(template), fields)

    def build(self, saved: Saved) -> Any:
        type_name = saved.vertex.type_name.removeprefix(_DATACLASS)
        if type_name.startswith(_NAMED_TUPLE):
            return _named_tuple(type_name.removeprefix(_NAMED_TUPLE), dict(saved.items()))
        if type_name in NAMESPACES:
            return saved.fill(NAMESPACES[type_name]())
        if isinstance(saved.template, Mapping) or type_name.startswith(
            (TypeName.ANNEX, TypeName.STATE_OF)
        ):
            return saved.fill({})
        cls = saved.known.find(type_name)
        if isinstance(cls, type) and (style := style_of(cls)) is not NO_RECORD:
            return _filled(saved.remember(style.new(cls)), dict(saved.items()))
        is_dataclass = saved.vertex.form == Form.RECORD or type_name != saved.vertex.type_name
        if saved.is_for_restore and not is_dataclass:
            raise MismatchError(way_out(type_name))
        # Code that expects a dataclass can go on with a namespace.
        is_expected = saved.is_for_restore and saved.template is None
        return saved.fill(types.SimpleNamespace() if is_expected else {})


def _note_classes(known: Known, cls: type) -> None:
    """A field that is None or empty now still says what it may hold."""
    if known.note(cls):
        _note_annotated(known, cls)


def _note_annotated(known: Known, cls: type) -> None:
    for annotation in style_of(cls).annotations(cls):
        for found in known.note_annotation(annotation):
            _note_annotated(known, found)


def _named_tuple(name: str, fields: dict[str, Any]) -> Any:
    try:
        return collections.namedtuple(name, fields)(**fields)
    except (ValueError, TypeError):  # Not identifiers.
        return fields


def _filled(record: Any, fields: Mapping[str, Any]) -> Any:
    style = style_of(type(record))
    for name, value in fields.items():
        style.put(record, name, value)
    return record


def _refill(live: Any, assign: Assign, saved: Any) -> None:
    style = style_of(type(saved))
    is_frozen = style_of(type(live)).is_frozen(live)
    if isinstance(saved, Matched) or (isinstance(saved, dict) and not is_frozen):
        _filled(live, saved)
    elif is_frozen or style is NO_RECORD:
        replace(assign, saved)
    else:
        _filled(live, style.fields(saved) | style.extras(saved))
