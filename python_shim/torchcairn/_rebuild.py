"""Turns a graph of results into Python objects. No saved name is ever imported or called."""

import argparse
import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchcairn import _modules
from torchcairn._describe import fields_of
from torchcairn._errors import MismatchError, UnsupportedError
from torchcairn._graph import KIND, VALUE, Kind
from torchcairn._wrappers import PerRank, Value

_MAPPING_TYPES: dict[str, Callable[[], Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "argparse.Namespace": argparse.Namespace,
    "types.SimpleNamespace": types.SimpleNamespace,
}


class Rebuilder:
    """Builds each node once, so that shared objects stay shared."""

    def __init__(self, rows: list[Any], tensors: Sequence[Any], *, restoring: bool = False) -> None:
        self._restoring = restoring
        self._rows = rows
        self._tensors = tensors
        self._built: dict[int, Any] = {}

    def build(self, node: int, template: Any = None) -> Any:
        """`template` is the live counterpart, which lends the classes that are not stored."""
        try:
            return self._build(node, template)
        except RecursionError:
            raise UnsupportedError("the saved state nests too deeply for Python") from None

    def _build(self, node: int, template: Any) -> Any:
        row = self._rows[node]
        if isinstance(template, PerRank | Value):
            box = copy.copy(template)
            # Per-rank state is still wrapped only if none of it is for this rank.
            if type(row) is int or row[KIND] != Kind.PER_RANK:
                box.value = self._build(node, template.value)
            return box
        if type(row) is int:
            return self._tensors[row]
        if row[KIND] == Kind.VALUE:
            return _in_class_of(template, row[VALUE])
        if node not in self._built:
            # A cycle through a tuple's item may build the tuple meanwhile, and that one counts.
            self._built.setdefault(node, self._build_new(node, template))
        return self._built[node]

    def _build_new(self, node: int, template: Any) -> Any:
        kind, _, type_name, value, names, children = self._rows[node]
        if kind == Kind.TENSOR:
            tensor = self._tensors[value]
            is_array = type_name == "numpy.ndarray" and hasattr(tensor, "numpy")
            return tensor.cpu().numpy() if is_array else tensor

        templates = _parts_of(template)
        items = (
            (
                name,
                self._build(child, templates[name] if name in templates else _new_part(template)),
            )
            for name, child in zip(names, children, strict=True)
        )
        # A selection can leave gaps in a list, which then becomes a dict by index.
        is_whole = kind in (Kind.LIST, Kind.TUPLE) and names == list(range(len(names)))
        if is_whole and kind == Kind.TUPLE:
            return tuple(item for _, item in items)
        if kind == Kind.RECORD and (_is_declared(template) or type_name.startswith("namedtuple ")):
            return _record(type_name, dict(items), template)

        # What can be changed is known before its items, which may lead back to it.
        if is_whole:
            is_deque = type_name == "collections.deque"
            sequence = self._built[node] = collections.deque(maxlen=value) if is_deque else []
            sequence.extend([item for _, item in items])
            return sequence
        mapping = self._built[node] = _empty_mapping(kind, type_name, value, template)
        if kind == Kind.RECORD and self._restoring and template is None and type(mapping) is dict:
            # Code that expects a dataclass can go on with this.
            mapping = self._built[node] = types.SimpleNamespace()
        (mapping if isinstance(mapping, dict) else vars(mapping)).update(dict(items))
        return mapping


def _parts_of(template: Any) -> Mapping[Any, Any]:
    if template is None:
        return {}
    if isinstance(template, Mapping):
        return template
    if type(template) in (list, tuple, collections.deque):
        return dict(enumerate(template))
    return fields_of(template) or {}


def _new_part(template: Any) -> Any:
    """A template for an item that the live container does not have yet."""
    if isinstance(template, collections.defaultdict) and template.default_factory:
        return template.default_factory()
    is_list = type(template) in (list, collections.deque) and template
    return template[-1] if is_list and dataclasses.is_dataclass(template[-1]) else None


def _in_class_of(template: Any, value: Any) -> Any:
    """A dict with keys of other types than str and int is stored as a value, without its class."""
    if type(value) is not dict or not isinstance(template, dict) or type(template) is dict:
        return value
    mapping = copy.copy(template)
    mapping.clear()
    mapping.update(value)
    return mapping


def _empty_mapping(kind: int, type_name: str, versions: Any, template: Any) -> Any:
    if kind == Kind.MODULE:
        state: Any = collections.OrderedDict()
        state._metadata = _modules.metadata_of(versions or {})
        return state
    if isinstance(template, collections.defaultdict):
        return collections.defaultdict(template.default_factory)
    return _MAPPING_TYPES.get(type_name, dict)()


def _is_declared(template: Any) -> bool:
    return dataclasses.is_dataclass(template) or hasattr(template, "_fields")


def _record(type_name: str, fields: dict[Any, Any], template: Any) -> Any:
    if not _is_declared(template):
        try:
            return collections.namedtuple(type_name.removeprefix("namedtuple "), fields)(**fields)
        except (ValueError, TypeError):  # Not identifiers.
            return fields
    live_names = list(_parts_of(template))
    if set(fields) != set(live_names):
        raise MismatchError(
            f"a saved {type_name} has the fields {list(fields)}, but the live one has {live_names}"
        )
    if isinstance(template, tuple):
        return template._replace(**fields)  # type: ignore[attr-defined]
    record = copy.copy(template)
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record
