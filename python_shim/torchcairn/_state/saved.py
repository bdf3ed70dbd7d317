"""Turns a saved graph into Python objects. No saved name is ever imported or called."""

import collections
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from torchcairn._native import classes, values, wire
from torchcairn._native.constants import Form, TypeName
from torchcairn._native.errors import MismatchError, UnsupportedError
from torchcairn._state.description import Ref, Vertex
from torchcairn._state.keys import type_name_of
from torchcairn._state.known import Known, way_out
from torchcairn._state.walk import Walk

_STAND_INS = (dict, collections.OrderedDict, types.SimpleNamespace)


class BuildingKind(Protocol):
    """What building needs of a Kind."""

    is_wrapper: bool

    def children(self, thing: Any) -> Mapping[Any, Any]: ...
    def new_child(self, thing: Any) -> Any: ...
    def build(self, saved: "Saved") -> Any: ...
    def build_like(self, saved: "Saved") -> Any: ...


class BuildingKinds(Protocol):
    def of(self, thing: Any) -> BuildingKind: ...
    def for_stored(self, form: int, type_name: str) -> BuildingKind: ...


class Matched(dict[Any, Any]):
    """A result that matching has arranged for the live object, and is not as it was saved."""


class Builder:
    """Builds each vertex once, so that shared objects stay shared."""

    def __init__(
        self,
        kinds: BuildingKinds,
        columns: "classes.Columns",
        tensors: Sequence[Any],
        live: Walk | None = None,
    ) -> None:
        """`live` is what a restore has described."""
        forms, children, labels, self.roots = columns
        self.live = live
        self.known = Known() if live is None else live.known
        self._lacks_names = False
        self._kinds = kinds
        self._vertices = [
            Vertex(form, 0, type_name, value, names, own_children)
            for form, own_children, type_name, value, names in zip(
                forms, children, *wire.decode(labels, self._supply), strict=True
            )
        ]
        self._tensors = tensors
        self._built: dict[Ref, Any] = {}

    def _supply(self, named: values.Named) -> Any:
        found = self.known.supply(named)
        if found is not named:
            return found
        self._lacks_names = self.live is not None
        return named if self._lacks_names else named.stand_in()

    def _with_names(self, vertex: Vertex, template: Any) -> Vertex:
        """Refuses a value that names what the program has not supplied."""
        value = vertex.value
        if type(value) is values.Named and isinstance(template, enum.Enum):
            value = self.known.supply(value, type(template))
        for leaf in values.leaves(value):
            if type(leaf) is values.Named and self.known.find(leaf.name) is not None:
                raise MismatchError(f"the live {leaf.name} has no member {leaf.member!r}")
            if type(leaf) is values.Named:
                raise MismatchError(way_out(leaf.name))
        return dataclasses.replace(vertex, value=value)

    def build(self, root: Ref, template: Any = None) -> Any:
        """`template` is the live counterpart, which lends the classes that are not stored."""
        try:
            return self._build(root, template)
        except RecursionError:
            raise UnsupportedError("the saved state nests too deeply for Python") from None

    def _build(self, ref: Ref, template: Any) -> Any:
        if ref < 0 and (template is None or isinstance(template, torch.Tensor)):
            return learning_like(self._tensors[~ref], template)
        template_kind = self._kinds.of(template)
        if ref in self._built and not template_kind.is_wrapper:
            return self._built[ref]
        vertex = Vertex(Form.TENSOR, children=[ref]) if ref < 0 else self._vertices[ref]
        if vertex.type_name == TypeName.KEPT:
            return template
        if self._lacks_names:
            vertex = self._with_names(vertex, template)
        saved = Saved(vertex, template, template_kind, self, ref)
        is_matched = vertex.type_name == TypeName.MATCHED
        built = saved.fill(Matched()) if is_matched else template_kind.build_like(saved)
        if built is NotImplemented:
            built = self._kinds.for_stored(vertex.form, vertex.type_name).build(saved)
        if vertex.type_name and self.live is not None:
            self._check_class(saved, built)
        if template_kind.is_wrapper or vertex.form == Form.VALUE:
            return built
        # A cycle through a tuple's item may have built the tuple meanwhile, and that one counts.
        return self._built.setdefault(ref, built)

    def _check_class(self, saved: "Saved", built: Any) -> None:
        """An object that only the live state could have lent must not come back as its contents."""
        vertex, template = saved.vertex, saved.template
        name = vertex.type_name.rpartition(" ")[2]
        is_state = vertex.type_name.startswith(TypeName.STATE_OF)
        is_object = is_state or vertex.form in (Form.MODULE, Form.OPTIMIZER)
        is_stand_in = type(built) in _STAND_INS and type_name_of(built) != name
        is_own = vertex.type_name.startswith("torchcairn.")
        if template is not None or is_own or not (is_state or is_stand_in):
            return
        if not is_object and not name.startswith("collections."):
            raise MismatchError(way_out(name))
        raise MismatchError(
            f"a {name} was saved in it, and there is no live one to restore that into. Make one "
            "first, or exclude the key and read its contents with torchcairn.load"
        )


def learning_like(tensor: Any, template: Any) -> Any:
    is_learnt = template is not None and template.requires_grad and template.is_leaf
    is_new = is_learnt and type(template) is torch.Tensor and tensor.dtype == template.dtype
    return tensor.requires_grad_() if is_new else tensor


@dataclass(slots=True)
class Saved:
    """A saved vertex, for a kind to make an object of."""

    vertex: Vertex
    template: Any  # The live counterpart, or None.
    _template_kind: BuildingKind
    _builder: Builder
    _ref: Ref

    @property
    def is_for_restore(self) -> bool:
        return self._builder.live is not None

    @property
    def known(self) -> Known:
        return self._builder.known

    def live_tensor(self, ref: Ref) -> Any:
        return None if self._builder.live is None else self._builder.live.original(ref)

    @property
    def is_mapping(self) -> bool:
        """A selection can leave gaps in a list, which then counts as a dict by index."""
        if self.vertex.form in (Form.LIST, Form.TUPLE):
            names = [name for name, _ in self._children()]
            return names != list(range(len(names)))
        return self.vertex.form not in (Form.VALUE, Form.TENSOR)

    def tensor(self) -> Any:
        return self._builder._tensors[~self.vertex.children[0]]

    def items(self, key_of: Callable[[Any], Any] = lambda name: name) -> Iterator[tuple[Any, Any]]:
        """Builds the children, each like the template's child of its name, or of that one's key."""
        template_kind, live = self._template_kind, self._template_kind.children(self.template)
        for name, child in self._children():
            key = key_of(name)
            template = live[key] if key in live else template_kind.new_child(self.template)
            yield key, self._builder._build(child, template)

    def annex(self, name: str, template: Any) -> Any:
        """The optional annex of this name, built like `template`, or None."""
        for own_name, child in zip(self.vertex.names, self.vertex.children, strict=True):
            if own_name == name and self._is_optional_annex(child):
                return self._builder._build(child, template)
        return None

    def _children(self) -> Iterator[tuple[Any, Ref]]:
        pairs = zip(self.vertex.names, self.vertex.children, strict=True)
        return (it for it in pairs if not self._is_optional_annex(it[1]))

    def _is_optional_annex(self, ref: Ref) -> bool:
        vertex = None if ref < 0 else self._builder._vertices[ref]
        return (
            vertex is not None and vertex.type_name == TypeName.ANNEX and vertex.form == Form.DICT
        )

    def remember(self, unfinished: Any) -> Any:
        """Call it with a container before building its items, which may lead back to it."""
        self._builder._built[self._ref] = unfinished
        return unfinished

    def fill(self, mapping: Any) -> Any:
        """Gives an empty dict or namespace the items."""
        self.remember(mapping)
        (mapping if isinstance(mapping, dict) else vars(mapping)).update(dict(self.items()))
        return mapping

    def build_like(self, template: Any) -> Any:
        """For a wrapper: the same vertex, built like what is inside."""
        return self._builder._build(self._ref, template)
