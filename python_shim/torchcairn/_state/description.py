"""Live state as a graph, with the means to hand restored results back."""

from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchcairn._native import classes, wire
from torchcairn._native.calls import call, run
from torchcairn._native.choices import Exclusions, choosing, prefixes_in
from torchcairn._native.constants import Form, Limit
from torchcairn._native.errors import UnsupportedError
from torchcairn._native.sizes import check_values
from torchcairn._state.allocation import materialise

# A node's number, or ~n for the nth tensor. Most children are tensors, which need no node.
Ref = int
MOST_CHILDREN = Limit.FIELDS // 3  # An edge takes three fields, even to a node that is shared.


def too_many_nodes(key: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"cannot checkpoint {key or 'the state'!r}: a state may have {Limit.NODES} containers, "
        "tensors and values. Keep bulk data in a few large tensors"
    )


def check_children(items: Collection[Any], key: str) -> None:
    """Saves a walk from finding out one item at a time that there are too many."""
    if len(items) > Limit.NODES and (
        len(items) > MOST_CHILDREN or len(set(map(id, items))) > Limit.NODES
    ):
        raise too_many_nodes(key)


class Target(NamedTuple):
    """What takes the result for a node."""

    template: Any  # The live thing, whose types the result takes on.
    apply: Callable[[Any], object]
    is_value: bool = True  # Whether Status.values lists the result.


@dataclass(slots=True)
class Node:
    form: int
    traits: int = 0
    type_name: str = ""
    value: Any = None
    names: list[str | int] = field(default_factory=list)
    children: list[Ref] = field(default_factory=list)  # A TENSOR has its tensor here, unnamed.
    target: Target | None = None


@dataclass(slots=True)
class StandIn:
    """Says that a plain tensor stands for `original`, as a local shard does for its DTensor."""

    original: Any

    def like(self, tensor: torch.Tensor) -> Any:
        """Wraps a new tensor that has the live one's shape and sharding."""
        return tensor

    def beside(self, whole: torch.Tensor, *, had_layout: bool) -> Any:
        """Wraps a new, whole tensor of another shape."""
        return whole

    def allocate(self, data: Any) -> None:
        """Gives an original that has no memory what like() has returned."""
        materialise(self.original, data)


def _is_many_floats(node: Node) -> bool:
    """As one value each, they would take nine times their size in C++."""
    is_long = node.form == Form.VALUE and type(node.value) is list and len(node.value) >= 4096
    return is_long and set(map(type, node.value)) == {float}


class Description:
    def __init__(self, native: classes.Description) -> None:
        self.native = native
        self.nodes: list[Node] = []
        self.tensors: list[torch.Tensor] = []
        self.tensor_traits: list[int] = []
        self.stand_ins: dict[int, StandIn] = {}  # By the tensor's position, like the next.
        self._owned: list[int] = []  # Positions, each with one of the next.
        self._owners: list[torch.Tensor] = []
        self._shards: dict[int, int] = {}  # By position, a number from the next.
        self._wholes: dict[tuple[tuple[int, ...], int], int] = {}  # By shape and partition.

    def add_node(self, form: int, traits: int = 0, type_name: str = "", value: Any = None) -> Ref:
        self.nodes.append(Node(form, traits, type_name, value))
        return len(self.nodes) - 1

    def link(self, parent: Ref, name: str | int, child: Ref) -> None:
        node = self.nodes[parent]
        node.names.append(name)
        node.children.append(child)
        if len(self.nodes) + len(self.tensors) > Limit.NODES or len(node.names) > MOST_CHILDREN:
            raise too_many_nodes()

    def add_tensor(self, tensor: torch.Tensor, traits: int = 0) -> Ref:
        self.tensors.append(tensor)
        self.tensor_traits.append(traits)
        return -len(self.tensors)

    def link_tensors(
        self, parent: Ref, names: Iterable[Any], tensors: Iterable[torch.Tensor], traits: int
    ) -> None:
        """Adds many plain tensors as children, far faster than one by one."""
        first = len(self.tensors)
        self.tensors.extend(tensors)
        if len(self.nodes) + len(self.tensors) > Limit.NODES:
            del self.tensors[first:]
            raise too_many_nodes()
        self.tensor_traits.extend([traits] * (len(self.tensors) - first))
        self.nodes[parent].names.extend(names)
        self.nodes[parent].children.extend(range(~first, ~len(self.tensors), -1))

    def add_tensor_node(self, tensor: Ref, traits: int = 0, type_name: str = "") -> Ref:
        """Gives a tensor a node of its own, which can have traits and a target."""
        self.nodes.append(Node(Form.TENSOR, traits, type_name, children=[tensor]))
        return len(self.nodes) - 1

    def add_shard(
        self, local: torch.Tensor, whole_shape: Sequence[int], partition: int, stand_in: StandIn
    ) -> Ref:
        """`partition` is from add_layout() or add_boxes() of `native`."""
        tensor = self.add_tensor(local)
        self.stand_ins[~tensor] = stand_in
        whole = tuple(whole_shape), partition
        self._shards[~tensor] = self._wholes.setdefault(whole, len(self._wholes))
        return tensor

    def add_owned_shard(
        self, local: torch.Tensor, owner: torch.Tensor, partition: int, traits: int
    ) -> Ref:
        """For a save, which needs no stand-in. `owner` has the whole shape."""
        position = len(self.tensors)
        self.tensors.append(local)
        self.tensor_traits.append(traits)
        whole = owner.shape, partition
        self._shards[position] = self._wholes.setdefault(whole, len(self._wholes))
        self._owned.append(position)
        self._owners.append(owner)
        return ~position

    def mark_tensors(self, first: int, traits: int) -> None:
        """Adds traits to all tensors from the position `first` on."""
        self.tensor_traits[first:] = [own | traits for own in self.tensor_traits[first:]]

    def own_tensors(self, first: int, owner: torch.Tensor) -> None:
        """Says that the tensors from the position `first` on change when `owner` does."""
        self._owned += range(first, len(self.tensors))
        self._owners += [owner] * (len(self.tensors) - first)

    def forget_from(self, node_count: int, tensor_count: int) -> None:
        del self.nodes[node_count:], self.tensors[tensor_count:], self.tensor_traits[tensor_count:]
        while self._owned and self._owned[-1] >= tensor_count:
            self._owned.pop()
            self._owners.pop()
        for table in (self.stand_ins, self._shards):
            while table and next(reversed(table)) >= tensor_count:
                table.popitem()

    def stand_in(self, position: int) -> StandIn:
        return self.stand_ins.get(position) or StandIn(self.tensors[position])

    def send(self, exclude: Exclusions | None = None, *, cuts: bool = False) -> None:
        """Hands the finished graph to `native`, which raises refusals that are not excluded.

        `cuts` is for a save: what the functions among the exclusions name is taken out.
        """
        has_function = any(map(callable, exclude or ()))
        nodes = self.nodes
        call(
            self.native.set_tensors,
            self.tensors,
            self.tensor_traits,
            list(self._shards),
            list(self._shards.values()),
            [list(shape) for shape, _ in self._wholes],
            [partition for _, partition in self._wholes],
        )
        if self._owners:
            call(self.native.set_owners, self._owners, self._owned)
        plain = [it.value for it in nodes]
        check_values(plain, "the state")
        packed = [row for row, it in enumerate(nodes) if cuts and _is_many_floats(it)]
        for row in packed:
            plain[row] = None
        labels = [[it.type_name for it in nodes], plain, [it.names for it in nodes]]
        call(
            self.native.set_rows,
            [it.form for it in nodes],
            [it.traits for it in nodes],
            [it.children for it in nodes],
            wire.encode_unchecked(labels),
            None if has_function else [wire.utf8(key) for key in prefixes_in(exclude)],
        )
        for row in packed:
            doubles = torch.frombuffer(array("d", nodes[row].value), dtype=torch.float64)
            call(self.native.set_doubles, row, doubles)
        if has_function:
            with choosing(exclude=exclude) as keys:
                run(self.native.exclude, keys, cuts)
