"""The walk over live state. It knows about keys, sharing and cycles, but about no kind of state."""

import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from torchcairn._native import classes, errors
from torchcairn._native.constants import Form, Role, Trait, TypeName
from torchcairn._native.errors import CheckpointError, UnsupportedError
from torchcairn._state.description import Description, Ref, Target, Vertex
from torchcairn._state.keys import join, type_name_of
from torchcairn._state.known import Known
from torchcairn._state.parameter_keys import ParameterKeys

# Puts a restored value in a thing's place. None where that cannot be done.
Assign = Callable[[Any], object] | None

ORDINARY_TENSOR_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_PARTITIONED = "ds_shape"  # DeepSpeed's ZeRO-3 gives a parameter this, and takes its elements.
_FORM_OF = operator.attrgetter("layout", "is_quantized", "is_nested")


def is_dense(thing: Any) -> bool:
    """Whether it is a tensor that is nothing but its elements."""
    return (
        type(thing) in ORDINARY_TENSOR_TYPES
        and thing.layout is torch.strided
        and not (thing.is_quantized or thing.is_nested or has_shard_fields(thing))
        and not hasattr(thing, _PARTITIONED)
    )


def _are_dense(tensors: Collection[Any]) -> bool:
    """is_dense() for many tensors of the ordinary types, without a loop in Python."""
    return (
        set(map(_FORM_OF, tensors)) <= {(torch.strided, False, False)}
        and not any(map(hasattr, tensors, itertools.repeat("global_offsets")))
        and not any(map(hasattr, tensors, itertools.repeat(_PARTITIONED)))
    )


def has_shard_fields(tensor: Any) -> bool:
    """Whether its attributes say where it lies in a larger one."""
    return hasattr(tensor, "global_offsets") and all(
        hasattr(tensor, name) for name in ("global_shape", "local_offsets", "local_sizes")
    )


def is_placeholder(tensor: Any) -> bool:
    return hasattr(tensor, _PARTITIONED) and tuple(getattr(tensor, _PARTITIONED)) != tensor.shape


def placeholder_refusal(key: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot checkpoint {key!r}: DeepSpeed's ZeRO-3 has partitioned it, and left an empty "
        "placeholder. Put the engine or the module in the state, and not its state dict"
    )


def lists_its_boxes(cls: type) -> bool:
    return hasattr(cls, "__create_chunk_list__") and hasattr(cls, "__get_tensor_shard__")


def failure_at(key: str, error: Exception) -> Exception:
    """What to raise, from `error`, when the user's code has failed to give its state."""
    if isinstance(error, CheckpointError | RecursionError):
        return error
    failure = CheckpointError(
        f"cannot checkpoint {key or 'the state'!r}: getting its state raised {error!r}"
    )
    failure.__cause__ = error
    return failure


def _is_immutable(vertex: Vertex) -> bool:
    return vertex.role == Role.IMMUTABLE or (
        vertex.role == Role.FIXED and vertex.form in (Form.TUPLE, Form.RECORD)
    )


class Shards(NamedTuple):
    """For each of some tensors, its local shard, and the partition that this belongs to."""

    tensors: list[torch.Tensor]
    partitions: list[int]


class DescribingKind(Protocol):
    """What the walk needs of a Kind."""

    def describe(self, walk: "Walk", thing: Any, key: str, assign: Assign) -> Ref: ...
    def shards_of(self, walk: "Walk", tensors: list[Any]) -> Shards | None: ...


class Walk(Description):
    """A description under way. Kinds add their vertices, and call visit() for their children."""

    def __init__(
        self,
        native: classes.Description,
        kind_of: Callable[[Any], DescribingKind],
        *,
        restoring: bool,
        defers_refusals: bool = False,
        is_check: bool = False,
        is_collective: bool = False,
    ) -> None:
        """With `defers_refusals`, only send() raises refusals, unless their keys are excluded.

        A check looks for what a later save would refuse, in a state that may not be ready yet.
        """
        super().__init__(native)
        self.restoring = restoring
        self.is_check = is_check
        self.is_collective = is_collective  # Whether other ranks add their parts of the state.
        self.receiver_depth = 0  # How many receivers the current thing is in.
        self.is_in_state_dict = False  # Whether what is restored here goes to the user's code.
        self.is_per_rank = False  # Whether the current thing is in PerRank, and so no shard.
        self.is_in_own_state_dict = False  # Whether a module's own state_dict() gave the thing.
        self.known = Known()
        self.parameter_keys = ParameterKeys()
        # What kinds tell each other. One that has missed a note may ask for a second walk, which
        # starts with the notes of the first.
        self.notes: dict[str, Any] = {}
        self.wants_second_pass = False
        self.is_first_pass = False
        self._defers_refusals = defers_refusals
        self._kind_of = kind_of
        # By id, with the object, which keeps the id from being reused.
        self._seen: dict[int, tuple[Ref, object]] = {}

    def visit_root(self, state: object) -> None:
        try:
            root = self.visit(state, "", None)
        except RecursionError:
            raise UnsupportedError("the state nests too deeply. Flatten it") from None
        if root < 0:  # Anything but a tensor has become the first vertex.
            self.add_tensor_vertex(root)
        self.parameter_keys.finish()

    def visit(self, thing: Any, key: str, assign: Assign) -> Ref:
        """Adds `thing`, unless it is there already."""
        if id(thing) not in self._seen:
            first = len(self.tensors)
            try:
                found = self._kind_of(thing).describe(self, thing, key, assign)
            except Exception as error:  # noqa: BLE001 - It is raised, now or later.
                return self.refuse(failure_at(key, error), thing)
            # An operator counts its changes on a wrapper, and not on the tensors inside.
            if not self.restoring and isinstance(thing, torch.Tensor) and not is_dense(thing):
                self.own_tensors(first, thing)
            return found
        seen = self._seen[id(thing)][0]
        if seen < 0 or not self.restoring or not _is_immutable(self.vertices[seen]):
            return seen
        # One tuple in two places, as () always is, may have to become two different ones.
        twin = self.add_vertex(Form.TUPLE)
        vertex = self.become(twin, seen)
        vertex.role, vertex.traits = Role.IMMUTABLE, 0
        self.make_assignable(twin, thing, assign)
        return twin

    def refuse(self, error: Exception, thing: object = None) -> Ref:
        """Raises `error`, or adds a vertex that stands for it."""
        if self.is_check and type(error) is CheckpointError:  # The user's code has failed.
            return self.add_unchecked()
        if not self._defers_refusals or isinstance(error, RecursionError):
            raise error
        refused = Vertex(Form.VALUE, 0, TypeName.REFUSED, errors.to_native(error))
        if (seen := self._seen.get(id(thing))) and seen[0] >= 0:
            self.vertices[seen[0]] = refused
            return seen[0]
        self.vertices.append(refused)
        return len(self.vertices) - 1

    def add_unchecked(self) -> Ref:
        """For a check: something that may have any keys."""
        return self.add_vertex(Form.VALUE, 0, TypeName.REFUSED)

    def can_store(self, thing: Any, key: str) -> bool:
        """Tries to add `thing`, and leaves no trace of that."""
        sizes, seen = (len(self.vertices), len(self.tensors)), len(self._seen)
        try:
            with self.refusing(later=False):
                self.visit(thing, key, None)
        except (CheckpointError, RecursionError):
            return False
        else:
            return True
        finally:
            self.forget_from(*sizes)
            while len(self._seen) > seen:
                self._seen.popitem()

    @contextlib.contextmanager
    def refusing(self, *, later: bool) -> Iterator[None]:
        before, self._defers_refusals = self._defers_refusals, later
        try:
            yield
        finally:
            self._defers_refusals = before

    @contextlib.contextmanager
    def inside(self, *, state_dict: bool, receivers: int = 0) -> Iterator[None]:
        before = self.is_in_state_dict, self.receiver_depth
        self.is_in_state_dict, self.receiver_depth = state_dict, before[1] + receivers
        try:
            yield
        finally:
            self.is_in_state_dict, self.receiver_depth = before

    def original(self, ref: Ref) -> Any:
        """The live tensor that `ref` describes."""
        if ref >= 0:
            return next(thing for seen, thing in self._seen.values() if seen == ref)
        return self.stand_in(~ref).original

    def add_tensors(self, tensors: list[Any], traits: int | bytes) -> Sequence[Ref] | None:
        """Adds them in bulk, if each needs no vertex and no key. Otherwise it adds none.

        `traits` are the TensorTraits of all, or a byte for each.
        """
        each = bytes([traits]) * len(tensors) if isinstance(traits, int) else traits
        types = list(map(type, tensors))
        wrappers = set(types) - ORDINARY_TENSOR_TYPES
        if not wrappers:
            return self.add_many(tensors, each) if _are_dense(tensors) else None
        if len(wrappers) > 1 or not issubclass(next(iter(wrappers)), torch.Tensor):
            return None
        is_wrapped = list(map(wrappers.__contains__, types))
        owners = list(itertools.compress(tensors, is_wrapped))
        shards = self._kind_of(owners[0]).shards_of(self, owners)
        plain = list(itertools.compress(tensors, map(operator.not_, is_wrapped)))
        if shards is None or not _are_dense(plain):
            return None
        positions = itertools.compress(itertools.count(len(self.tensors)), is_wrapped)
        sources = iter(plain), iter(shards.tensors)
        found = self.add_many(list(map(next, map(sources.__getitem__, is_wrapped))), each)
        self.mark_as_shards(list(positions), owners, shards.partitions)
        return found

    def visit_tensor(self, tensor: Any, key: str, traits: int) -> Ref:
        """Adds a tensor of any class, with TensorTraits."""
        if is_dense(tensor):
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

    def find(self, thing: object) -> Ref | None:
        return self._seen.get(id(thing), (None,))[0]

    def has_seen_any(self, things: Iterable[object]) -> bool:
        return not self._seen.keys().isdisjoint(map(id, things))

    def remember(self, thing: object, found: Ref) -> Ref:
        """Makes every later visit to `thing` give `found`."""
        self._seen[id(thing)] = found, thing
        return found

    def add_container(
        self,
        thing: object,
        form: int,
        traits: int = 0,
        value: Any = None,
        *,
        role: int = Role.IN_PLACE,
    ) -> Ref:
        """Adds the vertex for `thing`. Do so before its children, which may lead back to it."""
        name = "" if type(thing) in (dict, list, tuple) else type_name_of(thing)
        return self.remember(thing, self.add_vertex(form, traits, name, value, role=role))

    def add_receiver(
        self,
        owner: object,
        state: Any,
        key: str,
        load: Callable[[Any], object],
        role: int = Role.VARIABLE,
        *,
        traits: int = 0,
    ) -> Ref:
        """Adds a receiver: something that has `state` now, and is handed all that was saved under
        its key, as new objects.
        """
        is_variable = role == Role.VARIABLE
        receiver = self.add_vertex(Form.DICT)
        if owner is not None:
            self.remember(owner, receiver)
        with self.inside(state_dict=self.is_in_state_dict or not is_variable, receivers=1):
            inner = self.visit(state, key, None)
        if inner >= 0 and self.vertices[inner].traits & Trait.IDENTITY:  # It needs no receiver.
            if receiver == 0:
                self.vertices[0], self.vertices[inner], inner = (
                    self.vertices[inner],
                    self.vertices[0],
                    0,
                )
            return inner if owner is None else self.remember(owner, inner)
        vertex = self.become(receiver, inner)
        if self.restoring and vertex.form == Form.COMPOSITE:  # Any outline will do.
            vertex.form = Form.DICT
        vertex.role = role
        vertex.traits = vertex.traits & ~(Trait.RESIZABLE | Trait.OPEN) | traits
        vertex.target = Target(state, load, is_value=is_variable)
        return receiver

    def fill_in_place(self, first: Ref, unless: Callable[[Any], bool]) -> None:
        """Has the receivers' ordinary tensors from the vertex `first` on filled where they lie, if
        the saved ones fit. Other tensors may be views of them.
        """
        for vertex in self.vertices[first:]:
            if vertex.form in (Form.TENSOR, Form.COMPOSITE, Form.MODULE, Form.OPTIMIZER):
                continue
            for position, child in enumerate(vertex.children):
                if child < 0 and ~child not in self.stand_ins and not unless(self.tensors[~child]):
                    vertex.children[position] = self.add_tensor_vertex(child, Trait.RESIZABLE)

    def make_assignable(self, vertex: Ref, thing: object, assign: Assign) -> None:
        """Lets a restore replace `thing` as a whole, through `assign`."""
        if self.restoring:
            self.vertices[vertex].target = assign and Target(thing, assign)
            if not assign:
                self.vertices[vertex].role = Role.FIXED

    def become(self, vertex: Ref, other: Ref) -> Vertex:
        """Makes `vertex` a copy of `other`, with the same children."""
        is_tensor = other < 0
        self.vertices[vertex] = (
            Vertex(Form.TENSOR, children=[other]) if is_tensor else copy.copy(self.vertices[other])
        )
        return self.vertices[vertex]
