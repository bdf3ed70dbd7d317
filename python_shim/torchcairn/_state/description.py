"""Live state as a graph, with the means to hand restored results back."""

import functools
import itertools
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchcairn._native import classes, wire
from torchcairn._native.calls import call, run
from torchcairn._native.choices import Exclusions, choosing, prefixes_in
from torchcairn._native.constants import Form, Limit, OnResize, Role, TypeName
from torchcairn._native.errors import UnsupportedError
from torchcairn._native.sizes import check_values
from torchcairn._state.allocation import materialise

# A vertex's number, or ~n for the nth tensor. Most children are tensors, which need no vertex.
Ref = int
MOST_CHILDREN = Limit.FIELDS // 3  # An edge takes three fields, even to a vertex that is shared.


def too_many_vertices(key: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"cannot checkpoint {key or 'the state'!r}: a state may have {Limit.VERTICES} containers, "
        "tensors and values. Keep bulk data in a few large tensors"
    )


def check_children(items: Collection[Any], key: str) -> None:
    """Saves a walk from finding out one item at a time that there are too many."""
    if len(items) > Limit.VERTICES and (
        len(items) > MOST_CHILDREN or len(set(map(id, items))) > Limit.VERTICES
    ):
        raise too_many_vertices(key)


class Target(NamedTuple):
    """What takes the result for a vertex."""

    template: Any  # The live thing, whose types the result takes on.
    apply: Callable[[Any], object]
    is_value: bool = True  # Whether Status.values lists the result.


@dataclass(slots=True)
class Vertex:
    form: int
    traits: int = 0
    type_name: str = ""
    value: Any = None
    names: list[str | int] = field(default_factory=list)
    children: list[Ref] = field(default_factory=list)  # A TENSOR has its tensor here, unnamed.
    target: Target | None = None
    role: int = Role.IN_PLACE
    on_resize: int = OnResize.MISMATCH


@dataclass(slots=True)
class StandIn:
    """Says that an ordinary tensor stands for `original`, as a local shard does for its DTensor."""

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


def _is_many_floats(value: object) -> bool:
    """As one value each, the floats of a long list would take nine times their size in C++."""
    return type(value) is list and len(value) >= 4096 and set(map(type, value)) == {float}


def _packed(numbers: list[int]) -> bytes:
    return array("i", numbers).tobytes()


@functools.cache
def _adding(traits: int) -> bytes:
    return bytes(own | traits for own in range(256))


class Description:
    def __init__(self, native: classes.Description) -> None:
        self.native = native
        self.vertices: list[Vertex] = []
        self.tensors: list[torch.Tensor] = []
        self.tensor_traits = bytearray()
        self.stand_ins: dict[int, StandIn] = {}  # By the tensor's position.
        self._owned: list[int] = []  # Positions of tensors, parallel to _owners.
        self._owners: list[torch.Tensor] = []
        self._shards: list[int] = []  # Positions of tensors, parallel to _partitions.
        self._partitions: list[int] = []
        self._wholes: dict[int, list[int]] = {}  # By position. Other shards have their owners'.

    def add_vertex(
        self,
        form: int,
        traits: int = 0,
        type_name: str = "",
        value: Any = None,
        *,
        role: int = Role.IN_PLACE,
    ) -> Ref:
        self.vertices.append(Vertex(form, traits, type_name, value, role=role))
        return len(self.vertices) - 1

    def link(self, parent: Ref, name: str | int, child: Ref) -> None:
        vertex = self.vertices[parent]
        vertex.names.append(name)
        vertex.children.append(child)
        if (
            len(self.vertices) + len(self.tensors) > Limit.VERTICES
            or len(vertex.names) > MOST_CHILDREN
        ):
            raise too_many_vertices()

    def add_tensor(self, tensor: torch.Tensor, traits: int = 0) -> Ref:
        self.tensors.append(tensor)
        self.tensor_traits.append(traits)
        return -len(self.tensors)

    def add_many(self, tensors: Sequence[torch.Tensor], traits: bytes) -> range:
        """Ordinary tensors, with a byte of traits for each."""
        first = len(self.tensors)
        if len(self.vertices) + first + len(tensors) > Limit.VERTICES:
            raise too_many_vertices()
        self.tensors += tensors
        self.tensor_traits += traits
        return range(~first, ~len(self.tensors), -1)

    def link_many(self, parent: Ref, names: Iterable[Any], children: Iterable[Ref]) -> None:
        self.vertices[parent].names += names
        self.vertices[parent].children += children

    def add_tensor_vertex(self, tensor: Ref, traits: int = 0, type_name: str = "") -> Ref:
        """Gives a tensor a vertex of its own, which can have traits and a target."""
        self.vertices.append(Vertex(Form.TENSOR, traits, type_name, children=[tensor]))
        return len(self.vertices) - 1

    def add_shard(
        self, local: torch.Tensor, whole_shape: Sequence[int], partition: int, stand_in: StandIn
    ) -> Ref:
        """`partition` is from add_layout() or add_boxes() of `native`."""
        tensor = self.add_tensor(local)
        self.stand_ins[~tensor] = stand_in
        self._shards.append(~tensor)
        self._partitions.append(partition)
        self._wholes[~tensor] = list(whole_shape)
        return tensor

    def mark_as_shards(
        self, positions: list[int], owners: list[torch.Tensor], partitions: list[int]
    ) -> None:
        """For a save, which needs no stand-ins. Each owner has the shape of the whole."""
        self._shards += positions
        self._partitions += partitions
        self._owned += positions
        self._owners += owners

    def mark_tensors(self, first: int, traits: int) -> None:
        """Adds traits to all tensors from the position `first` on."""
        self.tensor_traits[first:] = self.tensor_traits[first:].translate(_adding(traits))

    def own_tensors(self, first: int, owner: torch.Tensor) -> None:
        """Says that the tensors from the position `first` on change when `owner` does."""
        self._owned += range(first, len(self.tensors))
        self._owners += [owner] * (len(self.tensors) - first)

    def forget_from(self, vertex_count: int, tensor_count: int) -> None:
        del (
            self.vertices[vertex_count:],
            self.tensors[tensor_count:],
            self.tensor_traits[tensor_count:],
        )
        for positions, beside in ((self._owned, self._owners), (self._shards, self._partitions)):
            while positions and positions[-1] >= tensor_count:
                positions.pop()
                beside.pop()
        for table in (self.stand_ins, self._wholes):
            while table and next(reversed(table)) >= tensor_count:
                table.popitem()

    def stand_in(self, position: int) -> StandIn:
        return self.stand_ins.get(position) or StandIn(self.tensors[position])

    def send(self, exclude: Exclusions | None = None, *, cuts: bool = False) -> None:
        """Hands the finished graph to `native`, which raises refusals that are not excluded.

        `cuts` is for a save: what the functions among the exclusions name is taken out.
        """
        has_function = any(map(callable, exclude or ()))
        vertices, native = self.vertices, self.native
        shards = _packed(self._shards), _packed(self._partitions), self._wholes
        call(native.set_tensors, self.tensors, bytes(self.tensor_traits), *shards)
        if self._owners:
            call(native.set_owners, self._owners, _packed(self._owned))
        check_values([it.value for it in vertices], "the state")
        plain = [it.value for it in vertices if it.form == Form.VALUE]
        for place, value in enumerate(plain if cuts else ()):
            if _is_many_floats(value):
                doubles = torch.frombuffer(array("d", value), dtype=torch.float64)
                call(native.set_doubles, place, doubles)
                plain[place] = None
        heads = ((it.form, it.role, it.on_resize, it.traits, len(it.children)) for it in vertices)
        type_names = [it.type_name for it in vertices]
        others = [None if it.form == Form.VALUE else it.value for it in vertices]
        run(
            native.set_rows,
            _packed([*itertools.chain.from_iterable(heads)]),
            b"".join([_packed(it.children) for it in vertices]),
            wire.encode_unchecked([type_names, others, [it.names for it in vertices]]),
            wire.encode_unchecked(plain),
            TypeName.REFUSED in type_names,
            None if has_function else [wire.utf8(key) for key in prefixes_in(exclude)],
        )
        if has_function:
            with choosing(exclude=exclude) as keys:
                run(self.native.exclude, keys, cuts)
