"""Optimizers and wrappers that make or load their own state dict.

Where such a state dict holds PyTorch's usual one, the slots are matched by their parameters' keys.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchcairn._native.constants import Form, Role, Trait
from torchcairn._state.description import Ref, Target
from torchcairn._state.kind import Kind, add_object, register
from torchcairn._state.kinds.keyed import ByPlace
from torchcairn._state.kinds.optimizers.hidden import add_hidden, restore_group
from torchcairn._state.kinds.optimizers.holders import with_inner
from torchcairn._state.kinds.optimizers.vertices import (
    add_groups_and_slots,
    is_empty,
    parameters_of,
    template_of,
)
from torchcairn._state.saved import Matched
from torchcairn._state.walk import Assign, Walk
from torchcairn._upstream.optimizers import takes_state_hooks

_USUAL = ("state", "param_groups")


@dataclass(eq=False)
class _StandardDict:
    """A state dict as Optimizer.state_dict() makes it, perhaps with further entries."""

    outermost: Any  # The wrapper around the owner, if any, which may write in its groups too.
    owner: Any
    state: Any
    then: Callable[["_StandardDict"], object] = lambda _: None  # Once it holds what was saved.

    def take(self, saved: Any) -> None:
        if isinstance(saved, Matched):
            slots = self.state["state"] | saved["state"]
            groups = [dict(it) for it in self.state["param_groups"]]
            for group, options in zip(groups, saved["param_groups"], strict=True):
                restore_group(self.outermost, group, options)
            saved = dict(saved) | {
                "state": {name: it for name, it in slots.items() if not is_empty(it)},
                "param_groups": groups,
            }
        self.state = saved
        self.then(self)

    def undo_casts(self) -> None:
        """Optimizer.load_state_dict() converts every slot to its parameter's dtype."""
        given = self.state.get("state", {}) if isinstance(self.state, dict) else {}
        for position, parameter in enumerate(parameters_of(self.owner.param_groups)):
            if position in given and parameter in self.owner.state:
                _uncast(self.owner.state[parameter], given[position], parameter.dtype)


def _uncast(installed: Any, given: Any, dtype: torch.dtype) -> Any:
    if isinstance(installed, torch.Tensor) and isinstance(given, torch.Tensor):
        is_cast = installed.dtype == dtype != given.dtype and installed.shape == given.shape
        return given.to(installed.device) if is_cast else installed
    if isinstance(installed, dict) and isinstance(given, dict):
        for name in installed.keys() & given.keys():
            installed[name] = _uncast(installed[name], given[name], dtype)
    elif type(installed) in (list, tuple) and type(given) is type(installed):
        if len(installed) == len(given):
            return type(installed)(map(functools.partial(_uncast, dtype=dtype), installed, given))
    elif isinstance(given, str) and str(installed).startswith("<generator object"):
        return given  # load_state_dict() has taken the text for a list.
    return installed


@register
class _StandardDicts(Kind):
    types = (_StandardDict,)

    def describe(self, walk: Walk, thing: _StandardDict, key: str, assign: Assign) -> Ref:
        declared = list(getattr(thing.owner, "defaults", ()))
        vertex = walk.add_vertex(Form.OPTIMIZER, Trait.IDENTITY, "", declared, role=Role.LOADER)
        pairs = zip(thing.state["param_groups"], thing.owner.param_groups, strict=True)
        groups = [packed | {"params": live["params"]} for packed, live in pairs]
        further = {name: it for name, it in thing.state.items() if name not in _USUAL}
        with walk.inside(state_dict=True, receivers=1):
            add_groups_and_slots(walk, vertex, thing.owner, groups, dict(thing.state["state"]), key)
            walk.visit_children(vertex, further.items(), key, None)
        template = further | template_of(groups, thing.state["state"])
        walk.vertices[vertex].target = Target(template, thing.take, is_value=False)
        return vertex


class _Translation:
    """Between an optimizer's state dict and one in which what belongs to parameters shows."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._standard_dicts: list[_StandardDict] = []
        self._makers: dict[int, tuple[Any, Any]] = {}  # By the id of a state dict's groups.
        self.covered: set[int] = set()
        groups = getattr(optimizer, "param_groups", ())
        self._places = {
            parameter: (number, index)
            for number, group in enumerate(groups)
            for index, parameter in enumerate(group["params"])
        }
        self._parameters = {place: parameter for parameter, place in self._places.items()}

    def state(self) -> Any:
        with contextlib.ExitStack() as hooks:
            for each in with_inner(self._optimizer, set()):
                if takes_state_hooks(each):
                    hooks.enter_context(each.register_state_dict_post_hook(self._note))
            state = self._optimizer.state_dict()
        if self._makers or _is_usual(state, self._optimizer):
            self.covered.add(id(self._optimizer))
        return self._shown(state, self._optimizer)

    def load(self, state: Any) -> None:
        self._optimizer.load_state_dict(self._hidden(state))
        for usual in self._standard_dicts:
            usual.undo_casts()

    def _note(self, maker: Any, state: Any) -> None:
        self._makers[id(state.get("param_groups"))] = maker, state
        self.covered.update(
            id(it) for it in with_inner(self._optimizer, set()) if _holds(it, maker)
        )

    def _shown(self, state: Any, default_owner: Any = None) -> Any:
        if type(state) is list:
            return [self._shown(it) for it in state]
        if type(state) is not dict:
            return state
        owner = self._makers.get(id(state.get("param_groups")), [default_owner])[0]
        if _is_usual(state, owner):
            entries = {
                name: it if name in _USUAL else self._shown(it) for name, it in state.items()
            }
            self._standard_dicts.append(_StandardDict(self._optimizer, owner, entries))
            return self._standard_dicts[-1]
        if state and all(type(name) is tuple and name in self._parameters for name in state):
            by_place = ByPlace({self._parameters[name]: it for name, it in state.items()})
            by_place.places = self._places
            return by_place
        return {name: self._shown(it) for name, it in state.items()}

    def _hidden(self, state: Any, as_they_are: tuple[str, ...] = ()) -> Any:
        if isinstance(state, _StandardDict):
            return self._hidden(state.state, as_they_are=_USUAL)
        if isinstance(state, ByPlace):
            return {self._places[parameter]: it for parameter, it in state.items()}
        if type(state) is list:
            return [self._hidden(it) for it in state]
        if type(state) is dict:
            return {
                name: it if name in as_they_are else self._hidden(it) for name, it in state.items()
            }
        return state


def _holds(outer: Any, optimizer: Any) -> bool:
    return any(it is optimizer for it in with_inner(outer, set()))


def _is_usual(state: Any, owner: Any) -> bool:
    """Whether `state` numbers the parameters of `owner` as PyTorch does."""
    try:
        packed, live = state["param_groups"], owner.param_groups
        count = len(parameters_of(live))
        return (
            type(state["state"]) is dict
            and [len(it["params"]) for it in packed] == [len(it["params"]) for it in live]
            and [it if type(it) is int else -1 for it in parameters_of(packed)] == [*range(count)]
            and all(
                type(it) is str or (type(it) is int and 0 <= it < count) for it in state["state"]
            )
        )
    except (TypeError, KeyError, AttributeError, IndexError):
        return False


def add_self_loading(walk: Walk, optimizer: Any, key: str) -> Ref:
    translation = _Translation(optimizer)
    state = translation.state()
    if isinstance(state, _StandardDict):
        state.then = translation.load
        vertex = walk.remember(optimizer, walk.visit(state, key, None))
    else:
        vertex = add_object(walk, optimizer, state, key, translation.load, role=Role.LOADER)
    add_hidden(walk, vertex, optimizer, key, translation.covered)
    return vertex
