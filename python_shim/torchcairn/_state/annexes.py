"""What an object keeps outside the state that it declares."""

from collections.abc import Callable, Mapping
from typing import Any

from torchcairn._native.calls import logger
from torchcairn._native.constants import Form, Trait, TypeName
from torchcairn._state.description import Ref
from torchcairn._state.keys import join, type_name_of
from torchcairn._state.walk import Walk
from torchcairn._state.writes import writes_of

_ATTRIBUTES = "_attributes"
_CONDITIONS = "_conditions"
_INNER = "_inner"
_ANNEX = Trait.IDENTITY | Trait.OPTIONAL

_reported: set[tuple[str, str]] = set()


def storable(walk: Walk, owner: object, attributes: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Those that can be stored. A save warns of the others, once for each class."""
    kept = {}
    for name, attribute in attributes.items():
        reason = walk.why_unstorable(attribute, join(key, name))
        if reason is None:
            kept[name] = attribute
        else:
            warn_of_unsaved(walk, owner, name, key, reason)
    return kept


def warn_of_unsaved(walk: Walk, owner: object, name: str, key: str, reason: str) -> None:
    if not walk.restoring and (type_name_of(owner), name) not in _reported:
        _reported.add((type_name_of(owner), name))
        logger.warning("the attribute %r is not saved: %s", join(key, name), reason)


def add_attributes(
    walk: Walk,
    parent: Ref,
    owner: object,
    attributes: Mapping[str, Any],
    key: str,
    *,
    load: Callable[[dict[str, Any]], object],
) -> None:
    """Once `owner` is restored, `load` gets the attributes that were saved, if any.

    Those that it has made since the save are removed.
    """
    with walk.inside(state_dict=True, receivers=1):
        kept = storable(walk, owner, attributes, key)
    cls: type = type(owner)
    made_later = writes_of(cls).new_attributes

    def replace(saved: dict[str, Any]) -> None:
        for name in made_later & kept.keys() - saved.keys():
            vars(owner).pop(name, None)
        load(saved)

    if kept or made_later or walk.restoring:
        annex = walk.add_receiver(
            None, kept, join(key, _ATTRIBUTES), replace, Trait.RUNS_CODE | _ANNEX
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
