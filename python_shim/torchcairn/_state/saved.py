"""Turns a saved graph into Python objects. No saved name is ever imported or called."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from torchcairn._native import classes, wire
from torchcairn._native.constants import Form
from torchcairn._native.errors import UnsupportedError
from torchcairn._state.description import Node, Ref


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


class Builder:
    """Builds each node once, so that shared objects stay shared."""

    def __init__(
        self,
        kinds: BuildingKinds,
        columns: "classes.Columns",
        tensors: Sequence[Any],
        *,
        restoring: bool = False,
    ) -> None:
        forms, children, labels, self.roots = columns
        self.restoring = restoring
        self._kinds = kinds
        self._nodes = [
            Node(form, 0, type_name, value, names, own_children)
            for form, own_children, type_name, value, names in zip(
                forms, children, *wire.decode(labels), strict=True
            )
        ]
        self._tensors = tensors
        self._built: dict[Ref, Any] = {}

    def build(self, root: Ref, template: Any = None) -> Any:
        """`template` is the live counterpart, which lends the classes that are not stored."""
        try:
            return self._build(root, template)
        except RecursionError:
            raise UnsupportedError("the saved state nests too deeply for Python") from None

    def _build(self, ref: Ref, template: Any) -> Any:
        if ref < 0 and (template is None or isinstance(template, torch.Tensor)):
            return self._tensors[~ref]
        template_kind = self._kinds.of(template)
        if ref in self._built and not template_kind.is_wrapper:
            return self._built[ref]
        node = Node(Form.TENSOR, children=[ref]) if ref < 0 else self._nodes[ref]
        saved = Saved(node, template, template_kind, self, ref)
        built = template_kind.build_like(saved)
        if built is NotImplemented:
            built = self._kinds.for_stored(node.form, node.type_name).build(saved)
        if template_kind.is_wrapper or node.form == Form.VALUE:
            return built
        # A cycle through a tuple's item may have built the tuple meanwhile, and that one counts.
        return self._built.setdefault(ref, built)


@dataclass(slots=True)
class Saved:
    """A saved node, for a kind to make an object of."""

    node: Node
    template: Any  # The live counterpart, or None.
    _template_kind: BuildingKind
    _builder: Builder
    _ref: Ref

    @property
    def is_for_restore(self) -> bool:
        return self._builder.restoring

    @property
    def is_mapping(self) -> bool:
        """A selection can leave gaps in a list, which then counts as a dict by index."""
        if self.node.form in (Form.LIST, Form.TUPLE):
            return self.node.names != list(range(len(self.node.names)))
        return self.node.form not in (Form.VALUE, Form.TENSOR)

    def tensor(self) -> Any:
        return self._builder._tensors[~self.node.children[0]]

    def items(self) -> Iterator[tuple[Any, Any]]:
        """Builds the children, each like the template's child of its name."""
        template_kind, live = self._template_kind, self._template_kind.children(self.template)
        for name, child in zip(self.node.names, self.node.children, strict=True):
            template = live[name] if name in live else template_kind.new_child(self.template)
            yield name, self._builder._build(child, template)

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
        """For a wrapper: the same node, built like what is inside."""
        return self._builder._build(self._ref, template)
