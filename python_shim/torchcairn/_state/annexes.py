"""What an object keeps outside the state that it declares."""

import dis
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torchcairn._native.calls import logger
from torchcairn._native.constants import Form, Trait, TypeName
from torchcairn._state.description import Ref
from torchcairn._state.keys import join, type_name_of
from torchcairn._state.walk import Walk

_ATTRIBUTES = "_attributes"
_CONDITIONS = "_conditions"
_INNER = "_inner"
_ANNEX = Trait.IDENTITY | Trait.OPTIONAL
_SETTING_UP = ("__init__", "__setstate__", "load_state_dict")

_reported: set[tuple[str, str]] = set()


@functools.lru_cache(maxsize=256)
def assigned_later(cls: type) -> frozenset[str]:
    """The attributes that the class's methods assign, apart from those that set it up."""
    methods = (
        inspect.unwrap(member)
        for base in cls.__mro__
        if not base.__module__.startswith("torch.")
        for name, member in vars(base).items()
        if inspect.isfunction(member) and name not in _SETTING_UP
    )
    steps = (
        step for it in filter(inspect.isfunction, methods) for step in dis.get_instructions(it)
    )
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def storable(walk: Walk, owner: object, attributes: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Those that can be stored. A save warns of the others, once for each class."""
    kept = {}
    for name, attribute in attributes.items():
        reason = walk.why_unstorable(attribute, join(key, name))
        if reason is None:
            kept[name] = attribute
        elif not walk.restoring and (type_name_of(owner), name) not in _reported:
            _reported.add((type_name_of(owner), name))
            logger.warning("the attribute %r is not saved: %s", join(key, name), reason)
    return kept


def add_attributes(
    walk: Walk,
    parent: Ref,
    owner: object,
    attributes: Mapping[str, Any],
    key: str,
    *,
    load: Callable[[dict[str, Any]], object],
) -> None:
    """Once `owner` is restored, `load` gets the attributes that were saved, if any."""
    with walk.inside(state_dict=True, receivers=1):
        kept = storable(walk, owner, attributes, key)
    if kept or walk.restoring:
        annex = walk.add_receiver(
            None, kept, join(key, _ATTRIBUTES), load, Trait.RUNS_CODE | _ANNEX
        )
        _attach(walk, parent, _ATTRIBUTES, annex)


def add_inner(walk: Walk, parent: Ref, objects: Mapping[str, Any], key: str) -> None:
    """For objects whose loss no reader may overlook."""
    if objects:
        annex = walk.add_node(Form.OBJECT, Trait.FIXED | _ANNEX)
        walk.visit_children(annex, objects.items(), join(key, _INNER), None)
        _attach(walk, parent, _INNER, annex)


def add_condition(walk: Walk, parent: Ref, counted: str, count: int, advice: str) -> None:
    """A receiver is a mismatch, and stays as it is, if it was saved with another `count`."""
    annex = walk.add_node(Form.DICT)
    walk.link(annex, counted, walk.add_node(Form.VALUE, 0, advice if walk.restoring else "", count))
    _attach(walk, parent, _CONDITIONS, annex)


def _attach(walk: Walk, parent: Ref, name: str, annex: Ref) -> None:
    walk.nodes[annex].type_name = TypeName.ANNEX
    node = walk.nodes[parent]
    if node.form not in (Form.VALUE, Form.TENSOR, Form.LIST, Form.TUPLE) and name not in node.names:
        node.names, node.children = [*node.names, name], [*node.children, annex]
