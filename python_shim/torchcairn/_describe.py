"""Turns live objects into a Description. What to do with it is decided in C++."""

import argparse
import collections
import dataclasses
import functools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch

from torchcairn import _distributed, _modules, _optimizers, _values
from torchcairn._errors import InvalidArgumentError, UnsupportedError
from torchcairn._graph import (
    CHILDREN,
    KIND,
    NAMES,
    TRAITS,
    TYPE_NAME,
    Description,
    Kind,
    Phase,
    Target,
    TensorTrait,
    Trait,
    join,
    type_name_of,
)
from torchcairn._wrappers import GlobalGenerators, PerRank, Sharded, Value

# Puts a restored value in a thing's place. None where that cannot be done.
Assign = Callable[[Any], object] | None

_PLAIN_TENSOR_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
_REFILLABLE = (list, dict, set, bytearray, collections.deque)
_RESIZE_TRAITS = {"error": 0, "keep": Trait.KEEP, "wrap": Trait.WRAP}


class Transparent:
    """The base of objects that stand for other state and add nothing to its keys."""

    def _describe(self, describer: "Describer", key: str) -> int:
        raise NotImplementedError


def describe(state: object, *, restoring: bool) -> Description:
    describer = Describer(restoring=restoring)
    try:
        root = describer.visit(state, "", None)
    except RecursionError:
        raise UnsupportedError("the state nests too deeply. Flatten it") from None
    if root < 0:  # Anything but a tensor has become the first node.
        describer.become(describer.out.add_node(Kind.DICT), root)
    return describer.out


class Describer:
    def __init__(self, *, restoring: bool) -> None:
        self.out = Description()
        self.restoring = restoring
        self._layouts = _distributed.Layouts(self.out)
        # By id, with the object, which keeps the id from being reused.
        self._seen: dict[int, tuple[int, object]] = {}
        self._receiver_depth = 0

    def visit(self, thing: Any, key: str, assign: Assign) -> int:
        """Returns the number that stands for `thing` as a child."""
        if type(thing) in _values.SCALAR_TYPES:
            return self._value(thing, assign)
        if isinstance(thing, torch.Tensor):
            return self.tensor(thing, key)
        if id(thing) not in self._seen:
            return self._visit_new(thing, key, assign)
        node = self._seen[id(thing)][0]
        if not self.restoring or not self.out.nodes[node][TRAITS] & Trait.IMMUTABLE:
            return node
        # One tuple in two places, as () always is, may have to become two different ones.
        kind, _, *rest = self.out.nodes[node]
        self.out.nodes.append([kind, Trait.IMMUTABLE, *rest])
        self._make_assignable(len(self.out.nodes) - 1, thing, assign)
        return len(self.out.nodes) - 1

    def _visit_new(self, thing: Any, key: str, assign: Assign) -> int:  # noqa: PLR0911
        if isinstance(thing, Transparent):
            return thing._describe(self, key)
        if isinstance(thing, Value):
            return self._box(thing, key)
        if isinstance(thing, PerRank):
            node = self.container(thing, Kind.PER_RANK, _RESIZE_TRAITS[thing.resize])
            self.fill(node, [("value", thing.value)], key, functools.partial(setattr, thing))
            return node
        if isinstance(thing, Sharded):
            return self._layouts.add_sharded(thing, key)
        if isinstance(thing, torch.nn.Module):
            return _modules.describe(self, thing, key)
        if _optimizers.is_standard(thing):
            return _optimizers.describe(self, thing, key)
        if accessors := _accessors(thing):
            get, load, phase = accessors
            return self.receiver(thing, get(), key, load, phase)
        if isinstance(thing, Mapping):
            return self._mapping(thing, key, assign)
        if (fields := fields_of(thing)) is not None:
            return self._record(thing, fields, key, assign)
        if type(thing) in (list, tuple, collections.deque):
            return self._sequence(thing, key, assign)
        if _values.is_numpy(thing) and (node_or_none := self._array(thing, assign)) is not None:
            return node_or_none
        if _values.is_plain(thing):
            return self._value(thing, assign)
        raise _refusal(thing, key)

    def tensor(self, tensor: torch.Tensor, key: str, traits: int = 0) -> int:
        if type(tensor) in _PLAIN_TENSOR_TYPES:
            return self.out.add_tensor(tensor, traits)
        if _distributed.is_dtensor(tensor):
            return self._layouts.add_dtensor(tensor, key, traits)
        if torch.nn.parameter.is_lazy(tensor):
            if id(tensor) not in self._seen:
                stand_in = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                child = self.out.add_tensor(stand_in, traits | TensorTrait.UNSHAPED)
                self.out.originals[~child] = tensor
                self._seen[id(tensor)] = child, tensor
            return self._seen[id(tensor)][0]
        if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
            raise UnsupportedError(
                f"cannot checkpoint {key!r}: a {type_name_of(tensor)} has no data of its own. "
                "Store the plain tensors inside it"
            )
        return self.out.add_tensor(tensor, traits)

    def container(self, thing: object, kind: int, traits: int = 0, value: Any = None) -> int:
        """Adds the node for `thing`, before its children, which may lead back to it."""
        name = "" if type(thing) in (dict, list, tuple) else type_name_of(thing)
        node = self.out.add_node(kind, traits, name, value)
        self._seen[id(thing)] = node, thing
        return node

    def fill(
        self,
        node: int,
        items: Iterable[tuple[Any, Any]],
        key: str,
        assign_item: Callable[[Any, Any], object] | None,
    ) -> None:
        is_per_rank = self.out.nodes[node][KIND] == Kind.PER_RANK
        for name, item in items:
            assign = assign_item and functools.partial(assign_item, name)
            self.out.link(
                node, name, self.visit(item, key if is_per_rank else join(key, name), assign)
            )

    def become(self, node: int, child: int, traits: int = 0) -> None:
        """Makes `node` another name for what `child` stands for."""
        if child < 0:
            self.out.nodes[node] = [Kind.TENSOR, traits, "", ~child, [], []]
            return
        row = self.out.nodes[node] = list(self.out.nodes[child])
        if traits & Trait.RECEIVER:
            row[TRAITS] = row[TRAITS] & ~(Trait.FIXED | Trait.RESIZABLE) | traits
        elif child in self.out.targets:
            self.out.targets[node] = self.out.targets[child]

    def receiver(
        self,
        owner: object,
        state: Any,
        key: str,
        load: Callable[[Any], object],
        phase: Phase = Phase.VALUES,
    ) -> int:
        """Adds something that has `state` now, and is handed what was saved as new objects."""
        node = self.out.add_node(Kind.DICT)
        if owner is not None:
            self._seen[id(owner)] = node, owner
        self._receiver_depth += 1
        self.become(node, self.visit(state, key, None), Trait.RECEIVER)
        self._receiver_depth -= 1
        self.out.add_target(node, Target(phase, state, load))
        return node

    def _box(self, box: Value[Any], key: str) -> int:
        assign = functools.partial(setattr, box, "value")
        if _holds_objects(box.value, set()):  # These are restored in place, box or no box.
            return self.visit(box.value, key, assign)
        return self.receiver(box, box.value, key, assign)

    def _value(self, thing: Any, assign: Assign) -> int:
        node = self.out.add_node(Kind.VALUE, value=thing)
        if isinstance(thing, _REFILLABLE):
            self._seen[id(thing)] = node, thing
        self._make_assignable(node, thing, assign)
        return node

    def _make_assignable(self, node: int, thing: Any, assign: Assign) -> None:
        if not self.restoring:
            return
        if isinstance(thing, _REFILLABLE):
            assign = functools.partial(_refill, thing, assign)
        if assign is None:
            self.out.nodes[node][TRAITS] |= Trait.FIXED
        else:
            self.out.add_target(node, Target(Phase.VALUES, thing, assign))

    def _mapping(self, thing: Mapping[Any, Any], key: str, assign: Assign) -> int:
        name_types = set(map(type, thing))
        if not name_types <= {str} and not all(map(_is_edge_name, thing)):
            if isinstance(thing, dict) and _values.is_plain(thing):
                return self._value(thing, assign)
            raise UnsupportedError(
                f"cannot checkpoint {key or 'the state'!r}: a dict that holds more than plain "
                "values needs str or int keys"
            )
        is_temporary = self.restoring and self._receiver_depth == 0
        if is_temporary and (owner := _copied_from(thing)):
            raise InvalidArgumentError(
                f"{key or 'the state'!r} is a state_dict(), a copy that the {owner} would never "
                f"see. Pass the {owner} itself"
            )
        # A module's state_dict() shares its tensors with the module, but not its extra state.
        metadata = getattr(thing, "_metadata", None)
        if isinstance(metadata, Mapping):
            node = self.container(thing, Kind.MODULE, value=_modules.versions_of(metadata))
        else:
            node = self.container(thing, Kind.DICT)
        self._make_assignable(node, thing, assign)

        if set(map(type, thing.values())) <= _PLAIN_TENSOR_TYPES:
            first = len(self.out.tensors)
            self.out.tensors.extend(thing.values())
            self.out.traits.extend([0 if metadata is None else TensorTrait.BUFFER] * len(thing))
            self.out.nodes[node][NAMES].extend(thing)
            self.out.nodes[node][CHILDREN].extend(range(~first, ~len(self.out.tensors), -1))
        else:
            writable = isinstance(thing, MutableMapping) and metadata is None
            self.fill(
                node,
                thing.items(),
                key,
                functools.partial(operator.setitem, thing) if writable else None,
            )
        return node

    def _sequence(self, thing: Any, key: str, assign: Assign) -> int:
        is_deque = type(thing) is collections.deque
        if thing and not is_deque and set(map(type, thing)) <= _values.SCALAR_TYPES:
            return self._value(thing, assign)
        if type(thing) is tuple:
            node = self.container(thing, Kind.TUPLE, Trait.IMMUTABLE)
        else:
            node = self.container(thing, Kind.LIST, value=thing.maxlen if is_deque else None)
        self._make_assignable(node, thing, assign)
        self.fill(node, enumerate(thing), key, getattr(thing, "__setitem__", None))
        return node

    def _record(self, thing: Any, fields: dict[str, Any], key: str, assign: Assign) -> int:
        frozen = isinstance(thing, tuple) or (
            dataclasses.is_dataclass(thing) and thing.__dataclass_params__.frozen  # type: ignore[union-attr]
        )
        node = self.container(thing, Kind.RECORD, Trait.IMMUTABLE if frozen else 0)
        if isinstance(thing, tuple):
            self.out.nodes[node][TYPE_NAME] = f"namedtuple {type(thing).__name__}"
        self._make_assignable(
            node, thing, assign if frozen else functools.partial(_refill_record, thing, assign)
        )
        self.fill(node, fields.items(), key, None if frozen else functools.partial(setattr, thing))
        return node

    def _array(self, array: Any, assign: Assign) -> int | None:
        """Stores a NumPy array as a tensor if its dtype allows, since it may be large."""
        if isinstance(array, sys.modules["numpy"].generic):
            return None
        shared = array.flags.writeable and min(array.strides, default=0) >= 0
        try:
            tensor = torch.from_numpy(array if shared else array.copy())
        except (TypeError, ValueError):
            return None
        if assign is None:
            traits = 0 if shared else Trait.FIXED | Trait.RECEIVER
        else:
            traits = Trait.RECEIVER | (Trait.RESIZABLE if shared else 0)
        node = self.out.add_node(Kind.TENSOR, traits, "numpy.ndarray", ~self.out.add_tensor(tensor))
        self.out.originals[len(self.out.tensors) - 1] = array if shared else None
        self._seen[id(array)] = node, array
        if assign is not None:
            self.out.add_target(node, Target(Phase.VALUES, array, assign))
        return node


def fields_of(thing: Any) -> dict[str, Any] | None:
    """The fields of a Namespace, a named tuple or a dataclass."""
    if isinstance(thing, argparse.Namespace | types.SimpleNamespace):
        return vars(thing)
    if isinstance(thing, tuple) and hasattr(thing, "_fields"):
        return dict(zip(thing._fields, thing, strict=True))
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        return {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
    return None


def _accessors(thing: Any) -> tuple[Callable[[], Any], Callable[[Any], object], Phase] | None:
    """How to get and set the state of an object that keeps its own."""
    if isinstance(thing, torch.Generator):
        return thing.get_state, lambda state: thing.set_state(state.cpu()), Phase.GENERATORS
    if type(thing) is random.Random:
        return thing.getstate, thing.setstate, Phase.GENERATORS
    if generators := sys.modules.get("numpy.random"):
        if isinstance(thing, generators.RandomState):
            return lambda: thing.get_state(legacy=False), thing.set_state, Phase.GENERATORS
        if isinstance(thing, generators.Generator):
            bits = thing.bit_generator
            return lambda: bits.state, functools.partial(setattr, bits, "state"), Phase.GENERATORS
    if isinstance(thing, type) or not all(
        callable(getattr(type(thing), name, None)) for name in ("state_dict", "load_state_dict")
    ):
        return None
    load = thing.load_state_dict
    if isinstance(thing, torch.optim.Optimizer):
        load = functools.partial(_optimizers.load_by_position, thing)
    phase = Phase.GENERATORS if isinstance(thing, GlobalGenerators) else Phase.OBJECTS
    return thing.state_dict, load, phase


def _holds_objects(thing: Any, seen: set[int]) -> bool:
    if isinstance(thing, torch.nn.Parameter | PerRank | Sharded | Transparent) or _accessors(thing):
        return True
    if type(thing) in _values.SCALAR_TYPES or id(thing) in seen:
        return False
    seen.add(id(thing))
    named = thing if isinstance(thing, Mapping) else fields_of(thing) or {}
    items = thing if isinstance(thing, list | tuple | collections.deque) else named.values()
    return any(_holds_objects(item, seen) for item in items)


def _copied_from(mapping: Mapping[Any, Any]) -> str | None:
    """What `mapping` is the state dict of, if restoring into it would not reach that."""
    if _optimizers.is_state_dict(mapping):
        return "optimizer"
    if "last_epoch" in mapping and "_last_lr" in mapping:
        return "scheduler"
    if "_growth_tracker" in mapping:
        return "gradient scaler"
    entries = mapping.values() if hasattr(mapping, "_metadata") else ()
    is_detached_meta = (type(entry) is torch.Tensor and entry.is_meta for entry in entries)
    return "module" if any(is_detached_meta) else None


def _is_edge_name(name: object) -> bool:
    return type(name) is str or (type(name) is int and -(2**63) <= name < 2**63)


def _replace(assign: Assign, saved: object) -> None:
    if assign is None:
        raise TypeError(f"a {type(saved).__name__} was saved here. Wrap the live one in Value")
    assign(saved)


def _refill(live: Any, assign: Assign, saved: Any) -> None:
    """Changes a container in place where it can, for the sake of other references to it."""
    if isinstance(live, dict | set):
        fits, add = isinstance(saved, dict if isinstance(live, dict) else set), live.update
    else:
        fits, add = isinstance(saved, list | tuple | bytearray | collections.deque), live.extend
    if not fits:
        _replace(assign, saved)
        return
    live.clear()
    add(saved)


def _refill_record(live: Any, assign: Assign, saved: Any) -> None:
    fields = saved if isinstance(saved, dict) else fields_of(saved)
    if fields is None:
        _replace(assign, saved)
        return
    for name, value in fields.items():
        setattr(live, name, value)


def _refusal(thing: object, key: str) -> UnsupportedError:
    advice = "Store its plain contents, or give it state_dict() and load_state_dict() methods"
    if isinstance(thing, type):
        advice = f"Pass an instance, such as {thing.__name__}()"
    elif isinstance(thing, torch.utils.data.DataLoader):
        advice = "Use torchdata's StatefulDataLoader, or store its position"
    return UnsupportedError(
        f"cannot checkpoint {key or 'the state'!r}: it is a {type_name_of(thing)}, or holds "
        f"something other than plain values, and nothing is pickled. {advice}"
    )
