"""What an object keeps outside the state that it declares."""

import functools
import inspect
import logging
import sys
import threading
import types
from collections import UserDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from torchcairn._native.constants import Form, Role, Trait, TypeName
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.kind import DataKind, register
from torchcairn._state.saved import Saved
from torchcairn._state.walk import Walk

ATTRIBUTES = "_attributes"
_CONDITIONS = "_conditions"
_INNER = "_inner"

_OF_THE_PROCESS = (
    *(type, functools.partial, types.ModuleType, logging.Logger, logging.LoggerAdapter),
    *(type(threading.Lock()), type(threading.RLock())),
    *(torch.Stream, torch.Event, torch.utils.hooks.RemovableHandle),
)
# Each by the module that has it, which is not imported unless the user has imported it.
_OF_THE_PROCESS_BY_NAME = (
    ("torch.distributed", "ProcessGroup"),
    ("torch.distributed.device_mesh", "DeviceMesh"),
    ("torch.utils.tensorboard", "SummaryWriter"),
)


def contents_of(thing: Any, depth: int = 0) -> Iterator[Any]:
    """The leaves of nested containers, without a dict's keys."""
    # Reading another mapping may run code, such as OmegaConf's resolvers.
    if depth < 4 and isinstance(thing, dict | UserDict | list | tuple | set | deque):
        for item in thing.values() if isinstance(thing, Mapping) else thing:
            yield from contents_of(item, depth + 1)
    else:
        yield thing


def is_of_the_process(attribute: Any) -> bool:
    """Whether the attribute is nothing but functions, loggers, process groups and the like."""
    named = (getattr(sys.modules.get(home), name, ()) for home, name in _OF_THE_PROCESS_BY_NAME)
    classes = (*_OF_THE_PROCESS, *named)
    has_any = False
    for item in contents_of(attribute):
        if item is not None and not (isinstance(item, classes) or inspect.isroutine(item)):
            return False
        has_any |= item is not None
    return has_any


class Attributes(dict[str, Any]):
    """An object's attributes that are state. `left_out` names its other attributes."""

    left_out: Collection[str] | None = ()  # None if a save has not said.

    def lacks(self, name: str) -> bool:
        """Whether the object had no such attribute when these were saved."""
        return self.left_out is not None and name not in self and name not in self.left_out


@register
class _AttributeDicts(DataKind):
    types = (Attributes,)

    def describe(self, walk: Walk, thing: Attributes, key: str, assign: Any) -> Ref:
        vertex = walk.add_vertex(Form.DICT, value=tuple(thing.left_out or ()), role=Role.IMMUTABLE)
        with walk.inside(state_dict=True):
            walk.visit_children(vertex, thing.items(), key, None)
        return vertex

    def children(self, thing: Attributes) -> Mapping[Any, Any]:
        return thing

    def build_like(self, saved: Saved) -> Any:
        attributes = Attributes()
        attributes.left_out = saved.vertex.value if type(saved.vertex.value) is tuple else None
        return saved.fill(attributes)


def attributes_among(own: Mapping[str, Any], others: Collection[str] = ()) -> Attributes:
    """Leaves out `others`, and what belongs to the process."""
    left_out = [name for name, it in own.items() if name in others or is_of_the_process(it)]
    attributes = Attributes((name, it) for name, it in own.items() if name not in left_out)
    attributes.left_out = left_out
    return attributes


def add_attributes(
    walk: Walk,
    parent: Ref,
    attributes: Attributes,
    key: str,
    *,
    load: Callable[[Attributes], object] | None,
    drops_newer: bool = False,
) -> Ref:
    """Once the parent is restored, `load` gets the attributes that were saved, if any.

    Without `load` they come with the parent's own result. A live attribute that the parent did not
    have at the save is missing, unless `drops_newer` says that `load` deletes it.
    """
    key = join(key, ATTRIBUTES)
    if load is None:
        annex = walk.visit(attributes, key, None)
    else:
        traits = Trait.IDENTITY | Trait.OPTIONAL | Trait.OPEN * drops_newer
        annex = walk.add_receiver(None, attributes, key, load, Role.LOADER, traits=traits)
    _attach(walk, parent, ATTRIBUTES, annex)
    return annex


def add_optional(
    walk: Walk, parent: Ref, name: str, state: Any, key: str, *, load: Callable[[Any], object]
) -> None:
    """For a dict that a checkpoint may lack, and that a reader may do without."""
    traits = Trait.IDENTITY | Trait.OPTIONAL
    annex = walk.add_receiver(None, state, join(key, name), load, Role.LOADER, traits=traits)
    _attach(walk, parent, name, annex)


def add_inner(walk: Walk, parent: Ref, objects: Mapping[str, Any], key: str) -> None:
    """For objects whose loss no reader may overlook."""
    if objects:
        annex = walk.add_vertex(Form.OBJECT, Trait.IDENTITY, role=Role.FIXED)
        walk.visit_children(annex, objects.items(), join(key, _INNER), None)
        _attach(walk, parent, _INNER, annex)


def add_conditions(walk: Walk, parent: Ref, conditions: Mapping[str, Any], advice: str) -> None:
    """A receiver is a mismatch, before anything changes, if it was saved with other values."""
    if not conditions:
        return
    annex = walk.add_vertex(Form.DICT)
    for name, value in conditions.items():
        walk.link(annex, name, walk.add_vertex(Form.VALUE, 0, advice * walk.restoring, value))
    _attach(walk, parent, _CONDITIONS, annex)


def _attach(walk: Walk, parent: Ref, name: str, annex: Ref) -> None:
    walk.vertices[annex].type_name = TypeName.ANNEX
    vertex = walk.vertices[parent]
    if vertex.form not in (Form.VALUE, Form.TENSOR) and name not in vertex.names:
        vertex.names, vertex.children = [*vertex.names, name], [*vertex.children, annex]
