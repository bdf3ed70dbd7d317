"""What an optimizer keeps beside its state dict."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from torchcairn._native.errors import MismatchError
from torchcairn._state import annexes
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.kinds.optimizers.holders import (
    attributes_of,
    holders_in,
    is_optimizer,
    is_pytorchs,
    vars_of,
    with_inner,
)
from torchcairn._state.kinds.optimizers.vertices import is_empty
from torchcairn._state.walk import Walk, is_dense

# These attributes say where the process runs, so their saved values would be wrong in another job.
_OF_THE_JOB = re.compile(r"_?(\w*world_size|(local|global)_rank|device)")
_BY_ID = "._by_id"  # Ends the key of a dict by the ids of parameters.
# A group keeps these whether or not they were saved.
_OF_THE_PROGRAM = frozenset(
    {
        *("params", "param_names", "foreach", "fused", "capturable", "differentiable"),
        *("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"),
    }
)


def restore_group(optimizer: Any, group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Other people's optimizers count in their groups, so what was not saved there has to go."""
    if saved and not is_pytorchs(optimizer):
        options = (getattr(it, "defaults", ()) for it in with_inner(optimizer, set()))
        for name in group.keys() - saved.keys() - _OF_THE_PROGRAM.union(*options):
            if not isinstance(group[name], str) and not annexes.is_of_the_process(group[name]):
                del group[name]
    group.update(saved)


def add_hidden(walk: Walk, vertex: Ref, optimizer: Any, key: str, covered: Collection[int]) -> None:
    """`covered` are the ids of the inner optimizers whose state is in its state dict."""
    holders = holders_in(walk, optimizer, covered)
    own = {
        join(path, name): it
        for path, holder in holders.items()
        for name, it in attributes_of(holder).items()
    }
    if is_pytorchs(optimizer) and not own and not walk.restoring:
        return
    held = set(map(id, holders.values()))
    inner = {name: it for name, it in own.items() if is_optimizer(it) and id(it) not in held}
    annexes.add_inner(walk, vertex, inner, key)

    elsewhere = _Elsewhere(walk, optimizer)
    of_the_job = _names_of_the_job(own)
    by_id = {name: it for name in own if (it := elsewhere.keyed_by_parameters(own[name]))}
    others = {name for name, it in own.items() if id(it) in held or elsewhere.has(it)}
    others |= of_the_job | by_id.keys()
    own |= {name + _BY_ID: it for name, it in by_id.items()}
    attributes = annexes.attributes_among(own, others)
    # Before its first step an optimizer has only its constructor's attributes, and needs them all.
    has_stepped = walk.restoring and any(map(_has_slots, with_inner(optimizer, set())))
    droppable = list(attributes) if has_stepped else []
    load = functools.partial(_set_attributes, holders, droppable, of_the_job)
    first = len(walk.vertices)
    annexes.add_attributes(walk, vertex, attributes, key, load=load, drops_newer=has_stepped)
    if walk.restoring:
        walk.fill_in_place(first, unless=elsewhere.is_parameter)


def _has_slots(optimizer: Any) -> bool:
    slots = getattr(optimizer, "state", None)
    return isinstance(slots, Mapping) and not all(map(is_empty, slots.values()))


def _names_of_the_job(attributes: Mapping[str, Any]) -> set[str]:
    """Without a world size beside it, a rank is more likely a matrix's."""
    names = {name for name in attributes if _OF_THE_JOB.fullmatch(name.rpartition(".")[2])}
    names |= {name for name, it in attributes.items() if isinstance(it, torch.device)}
    paths = {name.rpartition(".")[0] for name in names if "world_size" in name}
    return names | {join(path, name) for path in paths for name in ("rank", "_rank")}


class _Elsewhere:
    """What an optimizer's attributes may refer to that is stored under other keys."""

    def __init__(self, walk: Walk, optimizer: Any) -> None:
        self._walk = walk
        self._optimizers = list(with_inner(optimizer, set()))
        self._has_chosen = type(optimizer).state_dict is not Optimizer.state_dict

    @functools.cached_property
    def _parameters(self) -> dict[int, Any]:
        groups = (group for it in self._optimizers for group in getattr(it, "param_groups", ()))
        return {id(it): it for group in groups for it in group["params"]}

    @functools.cached_property
    def _addresses(self) -> set[int]:
        return set(map(_address_of, self._parameters.values())) - {0}

    def is_parameter(self, thing: Any) -> bool:
        return id(thing) in self._parameters or _address_of(thing) in self._addresses

    def keyed_by_parameters(self, attribute: Any) -> dict[Any, Any] | None:
        """For a dict keyed by the ids of parameters, which mean nothing in another process."""
        is_by_id = isinstance(attribute, dict) and all(
            type(it) is int and it in self._parameters for it in attribute
        )
        return {self._parameters[it]: attribute[it] for it in attribute} if is_by_id else None

    def has(self, attribute: Any) -> bool:
        parts = ("state", "param_groups", "defaults")
        if is_optimizer(attribute) or any(
            attribute is getattr(it, part, self) for it in self._optimizers for part in parts
        ):
            return True
        if isinstance(attribute, list | dict) and self._walk.find(attribute) is not None:
            return True
        if isinstance(attribute, torch.Tensor):
            return self.is_parameter(attribute)
        objects = [
            it
            for it in annexes.contents_of(attribute)
            if isinstance(it, torch.Tensor | Module) or is_optimizer(it)
        ]
        # A list of the model's parameters may have frozen ones too.
        if any(map(self.is_parameter, objects)):
            objects = [it for it in objects if not isinstance(it, Parameter)]
        elif not objects:
            return False
        return all(map(self._is_stored_elsewhere, objects))

    def _is_stored_elsewhere(self, thing: Any) -> bool:
        if isinstance(thing, Module):
            return any(map(self.is_parameter, thing.parameters()))
        if isinstance(thing, torch.Tensor):
            return self.is_parameter(thing)
        return self._has_chosen


def _address_of(thing: Any) -> int:
    return thing.untyped_storage().data_ptr() if is_dense(thing) else 0


def _set_attributes(
    holders: Mapping[str, Any],
    droppable: list[str],
    of_the_job: set[str],
    saved: annexes.Attributes,
) -> None:
    def place_of(key: str) -> tuple[dict[str, Any], str]:
        path, _, name = key.removesuffix(_BY_ID).rpartition(".")
        if path not in holders and path.rpartition(".")[2] != "defaults":
            raise MismatchError(f"it had an object {path!r}, and has none now. Make that first")
        return vars_of(holders.get(path, {})), name

    for own, name in map(place_of, filter(saved.lacks, droppable)):
        own.pop(name, None)
    for key, value in saved.items():
        own, name = place_of(key)
        if key.endswith(_BY_ID):
            own.setdefault(name, {}).clear()
            own[name].update((id(parameter), it) for parameter, it in value.items())
        elif key not in of_the_job and not annexes.is_of_the_process(own.get(name)):
            own[name] = value
