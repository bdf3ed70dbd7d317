"""Dicts and other mappings, a module's state dict among them."""

import collections
import copy
import functools
import operator
import sys
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from torchcairn._native import values
from torchcairn._native.constants import Form, Role, TensorTrait
from torchcairn._native.errors import InvalidArgumentError, MismatchError
from torchcairn._state import annexes
from torchcairn._state.description import Ref, check_children
from torchcairn._state.keys import join, type_name_of
from torchcairn._state.kind import DataKind, register
from torchcairn._state.kinds.keyed import ByPlace, KeyedDicts, add_keyed, empty_like
from torchcairn._state.kinds.plain import add_value, refilling
from torchcairn._state.kinds.records.styles import slots_of
from torchcairn._state.kinds.tensors import mark_if_learnt
from torchcairn._state.known import way_out
from torchcairn._state.saved import Saved
from torchcairn._state.state_dicts import is_optimizer_state, metadata_of, versions_of
from torchcairn._state.walk import Assign, Walk, is_dense, placeholder_refusal
from torchcairn._upstream.modules import METADATA
from torchcairn._upstream.optimizers import owner_of_state

_CLASSES: dict[str, Callable[[], Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
}
# A restore makes these too. torchcairn.load gives a dict.
_WRAPPERS: dict[str, Callable[[Any], Any]] = {
    type_name_of(cls({})): cls
    for cls in (collections.UserDict, collections.ChainMap, types.MappingProxyType)
}
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_FACTORIES = {it.__name__: it for it in (dict, list, set, int, float, str)}  # Of a defaultdict.


@register
class Mappings(DataKind):
    precedence = 20
    # What was saved from a module, an optimizer or all ranks is built as a dict too.
    forms = (Form.DICT, Form.MODULE, Form.OPTIMIZER, Form.PER_RANK)

    def resembles(self, cls: type) -> bool:
        return issubclass(cls, Mapping)

    def describe(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        attributes = _attributes_of(thing)
        if isinstance(thing, collections.ChainMap) and walk.receiver_depth:
            attributes = annexes.Attributes(maps=thing.maps)  # Its items do not show the layers.
        vertex = self._add_items(walk, thing, key, assign)
        if attributes is not None and walk.vertices[vertex].form != Form.VALUE:
            # What a receiver gets is a new dict.
            load = None if walk.receiver_depth else functools.partial(_set_attributes, thing)
            annexes.add_attributes(walk, vertex, attributes, key, load=load)
        return vertex

    def _add_items(self, walk: Walk, thing: Any, key: str, assign: Assign) -> Ref:
        if not set(map(type, thing)) <= {str} and not all(map(_is_edge_name, thing)):
            is_plain = isinstance(thing, dict) and values.is_plain(thing)
            may_get_attributes = walk.restoring and _attributes_of(thing) is not None
            if is_plain and not (may_get_attributes or _holds_attributes(thing)):
                walk.known.note_enums_in(thing if walk.restoring else None)
                return add_value(walk, thing, assign)
            vertex = add_keyed(walk, thing, key, assign)
            if is_plain:  # As a value, it is replaced whole.
                walk.vertices[vertex].role = Role.IMMUTABLE
            return vertex
        check_children(thing.values(), key)
        if walk.restoring and walk.receiver_depth == 0 and (owner := _copied_from(thing)):
            raise InvalidArgumentError(
                f"{key or 'the state'!r} is a state_dict(), a copy that the {owner} would never "
                f"see. Pass the {owner} itself"
            )
        # A module's state_dict() shares its tensors with the module, but not its extra state.
        metadata = getattr(thing, METADATA, None)
        if isinstance(metadata, Mapping):
            _check_has_weights(thing, key)
            vertex = walk.add_container(thing, Form.MODULE, value=versions_of(metadata))
        else:
            vertex = walk.add_container(thing, Form.DICT, value=_factory_of(thing))
        walk.make_assignable(vertex, thing, refilling(thing, assign))

        # Any entry may be a buffer that the checkpoint's module does not store.
        traits = TensorTrait.BUFFER * (walk.restoring and metadata is not None)
        tensors = None if walk.is_in_state_dict else walk.add_tensors([*thing.values()], traits)
        if tensors is not None:
            is_loose = not walk.restoring and metadata is None  # Not a module's state dict.
            if is_loose and any(map(_REQUIRES_GRAD, thing.values())):
                tensors = list(
                    map(functools.partial(mark_if_learnt, walk), thing.values(), tensors)
                )
            walk.link_many(vertex, thing, tensors)
        else:
            is_writable = isinstance(thing, MutableMapping) and metadata is None
            assign_item = functools.partial(operator.setitem, thing) if is_writable else None
            walk.visit_children(vertex, thing.items(), key, assign_item)
        return vertex

    def children(self, thing: Mapping[Any, Any]) -> Mapping[Any, Any]:
        return thing

    def new_child(self, thing: Any) -> Any:
        has_default = isinstance(thing, collections.defaultdict) and thing.default_factory
        return thing.default_factory() if has_default else None

    def build_like(self, saved: Saved) -> Any:
        template = saved.template
        attributes = _attributes_of(template)
        is_keyed = saved.vertex.type_name == KeyedDicts.name
        is_alike = is_keyed or saved.vertex.type_name == type_name_of(template)
        if is_alike and attributes is None and not isinstance(template, dict):
            return _other_than_dict(saved, type(template))
        if is_alike and attributes is not None:
            mapping = (
                KeyedDicts().build(saved) if is_keyed else saved.remember(empty_like(template))
            )
            mapping.update({} if is_keyed else dict(saved.items()))
            _set_attributes(mapping, saved.annex(annexes.ATTRIBUTES, attributes) or {})
            return mapping
        if type(template) is dict or not isinstance(template, dict):
            return NotImplemented
        # A dict with keys of other types than str and int is stored as a value, without its class.
        if saved.vertex.form == Form.VALUE and type(saved.vertex.value) is dict:
            mapping = empty_like(template)
            mapping.update(saved.vertex.value)
            return mapping
        is_bare = saved.is_mapping and saved.vertex.form not in (
            Form.MODULE,
            Form.RECORD,
            Form.OBJECT,
        )
        if is_bare and isinstance(template, collections.defaultdict):
            return saved.fill(collections.defaultdict(template.default_factory))
        return NotImplemented

    def build(self, saved: Saved) -> Any:
        if (
            saved.vertex.form == Form.DICT
            and saved.is_for_restore
            and saved.vertex.value in [*_FACTORIES]
        ):
            return saved.fill(collections.defaultdict(_FACTORIES[saved.vertex.value]))
        if saved.is_for_restore and saved.template is None and saved.vertex.type_name in _WRAPPERS:
            return _other_than_dict(saved, _WRAPPERS[saved.vertex.type_name])
        if saved.is_for_restore and (made := _of_its_subclass(saved)) is not None:
            return made
        if saved.vertex.form != Form.MODULE:
            return saved.fill(_CLASSES.get(saved.vertex.type_name, dict)())
        state: Any = collections.OrderedDict()
        setattr(state, METADATA, metadata_of(saved.vertex.value or {}))
        return saved.fill(state)


def _other_than_dict(saved: Saved, make: Callable[[Any], Any]) -> Any:
    """A mapping that is no dict. `make` takes the items, unless the live mapping can be copied."""
    template, is_keyed = saved.template, saved.vertex.type_name == KeyedDicts.name
    items = dict(KeyedDicts().build(saved) if is_keyed else saved.items())
    if not isinstance(template, MutableMapping):
        mapping = make(items)
    else:
        mapping = empty_like(template)
        mapping.update(items)
    if isinstance(mapping, collections.ChainMap):
        live = annexes.Attributes(maps=getattr(template, "maps", None))
        mapping.maps = (saved.annex(annexes.ATTRIBUTES, live) or {"maps": [items]})["maps"]
    return saved.remember(mapping)


def _of_its_subclass(saved: Saved) -> Any:
    """For a mapping that has no live counterpart. As in unpickling, no constructor is run."""
    name, attributes = saved.vertex.type_name, saved.annex(annexes.ATTRIBUTES, annexes.Attributes())
    is_subclass = saved.vertex.form == Form.DICT and name and not name.startswith("collections.")
    cls: Any = saved.known.find(name) if is_subclass else None
    bases = (dict, collections.UserDict)
    if not (isinstance(cls, type) and issubclass(cls, bases)) or hasattr(cls, "default_factory"):
        if attributes:
            raise MismatchError(way_out(name))
        return None
    mapping = saved.remember(cls.__new__(cls))  # type: ignore[type-var]
    if isinstance(mapping, collections.UserDict):
        vars(mapping)["data"] = {}
    # The class's __setitem__() may need the attributes, and may change them.
    _set_attributes(mapping, {name: copy.copy(it) for name, it in (attributes or {}).items()})
    for key, item in saved.items():
        mapping[key] = item
    _set_attributes(mapping, attributes or {})
    return mapping


def _own_attributes(mapping: Any) -> dict[str, Any]:
    """Some classes show each item as an attribute too."""
    own = getattr(mapping, "__dict__", {})
    slots = {it: getattr(mapping, it) for it in slots_of(type(mapping)) if hasattr(mapping, it)}
    items = getattr(mapping, "data", None) if isinstance(mapping, collections.UserDict) else mapping
    return {
        name: it
        for name, it in (own | slots).items()
        if name != METADATA
        and not name.startswith("__")
        and it is not items
        and not (name in mapping and mapping[name] is it)
    }


def _attributes_of(mapping: Any) -> annexes.Attributes | None:
    """None unless the mapping has attributes, or is of a user's class that may get some."""
    if type(mapping) in (dict, ByPlace) or not isinstance(mapping, dict | collections.UserDict):
        return None
    own = _own_attributes(mapping)
    return (
        annexes.attributes_among(own) if own or type(mapping).__module__ != "collections" else None
    )


def _holds_attributes(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(_attributes_of(value)) or any(map(_holds_attributes, value.values()))
    return type(value) in (list, tuple) and any(map(_holds_attributes, value))


def _set_attributes(mapping: Any, saved: Mapping[str, Any]) -> None:
    for name, value in saved.items():
        if not annexes.is_of_the_process(getattr(mapping, "__dict__", {}).get(name)):
            object.__setattr__(mapping, name, value)


def _check_has_weights(state_dict: Mapping[Any, Any], key: str) -> None:
    """The copies in a state dict have lost the marks by which a placeholder is known."""
    for name, entry in state_dict.items() if "deepspeed" in sys.modules else ():
        if str(name).endswith("weight") and getattr(entry, "shape", None) == (0,):
            raise placeholder_refusal(join(key, name))


def _factory_of(mapping: Mapping[Any, Any]) -> str | None:
    factory = mapping.default_factory if type(mapping) is collections.defaultdict else None
    return next((name for name, it in _FACTORIES.items() if it is factory), None)


def _is_edge_name(name: object) -> bool:
    return type(name) is str or (type(name) is int and -(2**63) <= name < 2**63)


def _copied_from(mapping: Mapping[Any, Any]) -> str | None:
    """The owner of the state dict `mapping`, if restoring into it would not reach the owner."""
    if is_optimizer_state(mapping):
        return "optimizer"
    if owner := owner_of_state(mapping):
        return owner
    entries = mapping.values() if hasattr(mapping, METADATA) else ()
    is_copy = (type(it) is torch.Tensor and (it.is_meta or not is_dense(it)) for it in entries)
    return "module" if any(is_copy) else None
