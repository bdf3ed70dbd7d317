"""The walk over live state. It knows about keys, sharing and cycles, but about no kind of state."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from torchcairn._native import classes
from torchcairn._native.constants import Form, Trait
from torchcairn._native.errors import UnsupportedError
from torchcairn._state.description import Description, Node, Ref, Target
from torchcairn._state.keys import join, type_name_of

# Puts a restored value in a thing's place. None where that cannot be done.
Assign = Callable[[Any], object] | None

PLAIN_TENSOR_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})

# A receiver takes on the node of its state, without these traits.
_ROLES = Trait.FIXED | Trait.RESIZABLE | Trait.RUNS_CODE | Trait.GENERATOR


class DescribingKind(Protocol):
    """What the walk needs of a Kind."""

    def describe(self, walk: "Walk", thing: Any, key: str, assign: Assign) -> Ref: ...


class Walk(Description):
    """A description under way. Kinds add their nodes to it, and call visit() for their children."""

    def __init__(
        self,
        native: classes.Description,
        kind_of: Callable[[Any], DescribingKind],
        *,
        restoring: bool,
    ) -> None:
        super().__init__(native)
        self.restoring = restoring
        self.receiver_depth = 0  # How many receivers the current thing is in.
        self._kind_of = kind_of
        # By id, with the object, which keeps the id from being reused.
        self._seen: dict[int, tuple[Ref, object]] = {}

    def visit_root(self, state: object) -> None:
        try:
            root = self.visit(state, "", None)
        except RecursionError:
            raise UnsupportedError("the state nests too deeply. Flatten it") from None
        if root < 0:  # Anything but a tensor has become the first node.
            self.add_tensor_node(root)

    def visit(self, thing: Any, key: str, assign: Assign) -> Ref:
        """Adds `thing`, unless it is there already."""
        if id(thing) not in self._seen:
            return self._kind_of(thing).describe(self, thing, key, assign)
        seen = self._seen[id(thing)][0]
        if seen < 0 or not self.restoring or not self.nodes[seen].traits & Trait.IMMUTABLE:
            return seen
        # One tuple in two places, as () always is, may have to become two different ones.
        twin = self.add_node(Form.TUPLE)
        self.become(twin, seen).traits = Trait.IMMUTABLE
        self.make_assignable(twin, thing, assign)
        return twin

    def visit_tensor(self, tensor: torch.Tensor, key: str, traits: int) -> Ref:
        """The same for a tensor of any class, with TensorTraits."""
        if type(tensor) in PLAIN_TENSOR_TYPES:
            return self.add_tensor(tensor, traits)
        first = len(self.tensors)
        found = self.visit(tensor, key, None)
        self.mark_tensors(first, traits)
        return found

    def visit_children(
        self,
        parent: Ref,
        items: Iterable[tuple[Any, Any]],
        key: str,
        assign_item: Callable[[Any, Any], object] | None,
    ) -> None:
        """`assign_item(name, value)` puts a restored value in a child's place."""
        for name, item in items:
            assign = assign_item and functools.partial(assign_item, name)
            self.link(parent, name, self.visit(item, join(key, name), assign))

    def remember(self, thing: object, found: Ref) -> Ref:
        """Makes every later visit to `thing` give `found`."""
        self._seen[id(thing)] = found, thing
        return found

    def add_container(self, thing: object, form: int, traits: int = 0, value: Any = None) -> Ref:
        """Adds the node for `thing`. Do so before its children, which may lead back to it."""
        name = "" if type(thing) in (dict, list, tuple) else type_name_of(thing)
        return self.remember(thing, self.add_node(form, traits, name, value))

    def add_receiver(
        self, owner: object, state: Any, key: str, load: Callable[[Any], object], traits: int = 0
    ) -> Ref:
        """Adds a receiver: something that has `state` now, and is handed all that was saved under
        its key, as new objects. `traits` may say that it runs code or is a generator.
        """
        receiver = self.add_node(Form.DICT)
        if owner is not None:
            self.remember(owner, receiver)
        self.receiver_depth += 1
        node = self.become(receiver, self.visit(state, key, None))
        self.receiver_depth -= 1
        node.traits = node.traits & ~_ROLES | Trait.RECEIVER | traits
        node.target = Target(state, load, is_value=not traits & (Trait.RUNS_CODE | Trait.GENERATOR))
        return receiver

    def make_assignable(self, node: Ref, thing: object, assign: Assign) -> None:
        """Lets a restore replace `thing` as a whole, through `assign`."""
        if self.restoring:
            self.nodes[node].target = assign and Target(thing, assign)
            self.nodes[node].traits |= 0 if assign else Trait.FIXED

    def become(self, node: Ref, other: Ref) -> Node:
        """Makes `node` a copy of `other`, with the same children."""
        is_tensor = other < 0
        self.nodes[node] = (
            Node(Form.TENSOR, children=[other]) if is_tensor else copy.copy(self.nodes[other])
        )
        return self.nodes[node]
