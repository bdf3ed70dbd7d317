"""Dicts and other mappings, a module's state dict among them."""

import collections
import functools
import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from torchcairn._native import values
from torchcairn._native.constants import Form, TensorTrait
from torchcairn._native.errors import InvalidArgumentError
from torchcairn._state.annexes import warn_of_unsaved
from torchcairn._state.description import Ref
from torchcairn._state.kind import DataKind, register
from torchcairn._state.kinds.keyed import add_keyed, empty_like
from torchcairn._state.kinds.plain import add_value, refilling
from torchcairn._state.saved import Saved
from torchcairn._state.state_dicts import is_optimizer_state, metadata_of, versions_of
from torchcairn._state.walk import Assign, Walk, are_dense, is_dense

_CLASSES: dict[str, Callable[[], Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
}
_FACTORIES = {it.__name__: it for it in (dict, list, set, int, float, str)}  # Of a defaultdict.


@register
class Mappings(DataKind):
    precedence = 20
    # What was saved from a module, an optimizer or all ranks is built as a dict too.
    forms = (Form.DICT, Form.MODULE, Form.OPTIMIZER, Form.PER_RANK)

    def resembles(self, cls: type) -> bool:
        return issubclass(cls, Mapping)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        for name in getattr(thing, "__dict__", ()) if isinstance(thing, dict) else ():
            if name not in thing and not name.startswith("_"):
                warn_of_unsaved(walk, thing, name, key, "a dict is stored as its items")
        if not set(map(type, thing)) <= {str} and not all(map(_is_edge_name, thing)):
            if isinstance(thing, dict) and values.is_plain(thing):
                walk.known.note_enums_in(thing if walk.restoring else None)
                return add_value(walk, thing, assign)
            return add_keyed(walk, thing, key, assign)
        if walk.restoring and walk.receiver_depth == 0 and (owner := _copied_from(thing)):
            raise InvalidArgumentError(
                f"{key or 'the state'!r} is a state_dict(), a copy that the {owner} would never "
                f"see. Pass the {owner} itself"
            )
        # A module's state_dict() shares its tensors with the module, but not its extra state.
        metadata = getattr(thing, "_metadata", None)
        if isinstance(metadata, Mapping):
            node = walk.add_container(thing, Form.MODULE, value=versions_of(metadata))
        else:
            node = walk.add_container(thing, Form.DICT, value=_factory_of(thing))
        walk.make_assignable(node, thing, refilling(thing, assign))

        if not walk.is_in_state_dict and are_dense(tensors := list(thing.values())):
            walk.link_tensors(node, thing, tensors, 0 if metadata is None else TensorTrait.BUFFER)
        else:
            is_writable = isinstance(thing, MutableMapping) and metadata is None
            assign_item = functools.partial(operator.setitem, thing) if is_writable else None
            walk.visit_children(node, thing.items(), key, assign_item)
        return node

    def children(self, thing: Mapping[Any, Any]) -> Mapping[Any, Any]:
        return thing

    def new_child(self, thing: Any) -> Any:
        has_default = isinstance(thing, collections.defaultdict) and thing.default_factory
        return thing.default_factory() if has_default else None

    def build_like(self, saved: Saved) -> Any:
        template = saved.template
        if type(template) is dict or not isinstance(template, dict):
            return NotImplemented
        # A dict with keys of other types than str and int is stored as a value, without its class.
        if saved.node.form == Form.VALUE and type(saved.node.value) is dict:
            mapping = empty_like(template)
            mapping.update(saved.node.value)
            return mapping
        is_bare = saved.is_mapping and saved.node.form not in (
            Form.MODULE,
            Form.RECORD,
            Form.OBJECT,
        )
        if is_bare and isinstance(template, collections.defaultdict):
            return saved.fill(collections.defaultdict(template.default_factory))
        return NotImplemented

    def build(self, saved: Saved) -> Any:
        if (
            saved.node.form == Form.DICT
            and saved.is_for_restore
            and saved.node.value in [*_FACTORIES]
        ):
            return saved.fill(collections.defaultdict(_FACTORIES[saved.node.value]))
        if saved.node.form != Form.MODULE:
            return saved.fill(_CLASSES.get(saved.node.type_name, dict)())
        state: Any = collections.OrderedDict()
        state._metadata = metadata_of(saved.node.value or {})
        return saved.fill(state)


def _factory_of(mapping: Mapping[Any, Any]) -> str | None:
    factory = mapping.default_factory if type(mapping) is collections.defaultdict else None
    return next((name for name, it in _FACTORIES.items() if it is factory), None)


def _is_edge_name(name: object) -> bool:
    return type(name) is str or (type(name) is int and -(2**63) <= name < 2**63)


def _copied_from(mapping: Mapping[Any, Any]) -> str | None:
    """What `mapping` is the state dict of, if restoring into it would not reach that."""
    if is_optimizer_state(mapping):
        return "optimizer"
    if "last_epoch" in mapping and "_last_lr" in mapping:
        return "scheduler"
    if "_growth_tracker" in mapping:
        return "gradient scaler"
    entries = mapping.values() if hasattr(mapping, "_metadata") else ()
    is_copy = (type(it) is torch.Tensor and (it.is_meta or not is_dense(it)) for it in entries)
    return "module" if any(is_copy) else None
