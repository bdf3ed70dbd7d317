"""What an optimizer keeps beside its state dict."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from torchcairn._state import annexes
from torchcairn._state.description import Ref
from torchcairn._state.kinds.optimizers.nodes import is_empty
from torchcairn._state.walk import Walk, is_dense

# What PyTorch and the trainers put on any optimizer.
_OF_THE_FRAMEWORK = re.compile(
    r"defaults|param_groups|state|_optimizer_.*_hooks|_opt_called|_zero_grad_profile_name"
    r"|_warned_capturable_if_run_uncaptured|_step_supports_amp_scaling|_need_device_dtype_check.*"
    r"|_numel_cache|_accelerate_step_called|_is_accelerate_prepared|grad_scale|found_inf|__.*"
)
# These say where the process runs, so the saved ones would be wrong in another job.
_OF_THE_JOB = re.compile(r"_?(\w*world_size|(local|global)_rank|device)")
# A group keeps these whether or not they were saved.
_OF_THE_PROGRAM = frozenset(
    {
        *("params", "param_names", "foreach", "fused", "capturable", "differentiable"),
        *("initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"),
    }
)


def is_optimizer(thing: Any) -> bool:
    """Wrappers often are no Optimizer, and only look like one."""
    return isinstance(thing, Optimizer) or all(
        hasattr(type(thing), name) for name in ("state_dict", "step", "zero_grad", "param_groups")
    )


def inner_optimizers(outer: Any) -> dict[str, Any]:
    return {name: it for name, it in getattr(outer, "__dict__", {}).items() if is_optimizer(it)}


def with_inner(optimizer: Any, seen: set[int]) -> Iterator[Any]:
    if id(optimizer) not in seen:
        seen.add(id(optimizer))
        yield optimizer
        for inner in inner_optimizers(optimizer).values():
            yield from with_inner(inner, seen)


def _is_pytorchs(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.")


def restore_group(optimizer: Any, group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Other people's optimizers count in their groups, so what was not saved there has to go."""
    if saved and not _is_pytorchs(optimizer):
        options = (getattr(it, "defaults", ()) for it in with_inner(optimizer, set()))
        for name in group.keys() - saved.keys() - _OF_THE_PROGRAM.union(*options):
            if not isinstance(group[name], str) and not annexes.is_of_the_process(group[name]):
                del group[name]
    group.update(saved)


def add_hidden(walk: Walk, node: Ref, optimizer: Any, key: str, covered: Collection[int]) -> None:
    """`covered` are the ids of the inner optimizers whose state is in its state dict."""
    own = {
        name: it
        for name, it in getattr(optimizer, "__dict__", {}).items()
        if not _OF_THE_FRAMEWORK.fullmatch(name)
    }
    if _is_pytorchs(optimizer):  # Only the user's additions are not in its state dict.
        has_own_ways = type(optimizer).state_dict is not Optimizer.state_dict
        own = {} if has_own_ways else {name: it for name, it in own.items() if name[0] != "_"}
        if not own and not walk.restoring:
            return
    slots = getattr(optimizer, "state", None)
    inner = {
        name: it
        for name, it in own.items()
        if is_optimizer(it)
        and id(it) not in covered
        and not (id(optimizer) in covered and it.state is slots)
    }
    annexes.add_inner(walk, node, inner, key)

    elsewhere = _Elsewhere(walk, optimizer)
    of_the_job = _names_of_the_job(own)
    attributes = annexes.attributes_among(
        own, of_the_job | {name for name, it in own.items() if elsewhere.has(it)}
    )
    # Before its first step it has only what its constructor gives it, and needs all that.
    has_stepped = walk.restoring and any(map(_has_slots, with_inner(optimizer, set())))
    droppable = list(attributes) if has_stepped else []
    load = functools.partial(_set_attributes, optimizer, droppable, of_the_job)
    first = len(walk.nodes)
    annexes.add_attributes(walk, node, attributes, key, load=load, drops_newer=has_stepped)
    if walk.restoring:
        walk.fill_in_place(first, unless=elsewhere.is_parameter)


def _has_slots(optimizer: Any) -> bool:
    slots = getattr(optimizer, "state", None)
    return isinstance(slots, Mapping) and not all(map(is_empty, slots.values()))


def _names_of_the_job(attributes: Mapping[str, Any]) -> set[str]:
    """Without a world size beside it, a rank is more likely a matrix's."""
    names = {name for name in attributes if _OF_THE_JOB.fullmatch(name)}
    names |= {name for name, it in attributes.items() if isinstance(it, torch.device)}
    return names | {"rank", "_rank"} if any("world_size" in it for it in names) else names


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
        return bool(objects) and all(map(self._is_stored_elsewhere, objects))

    def _is_stored_elsewhere(self, thing: Any) -> bool:
        if isinstance(thing, Module):
            return any(map(self.is_parameter, thing.parameters()))
        if isinstance(thing, torch.Tensor):
            return isinstance(thing, Parameter) or self.is_parameter(thing)
        return self._has_chosen


def _address_of(thing: Any) -> int:
    return thing.untyped_storage().data_ptr() if is_dense(thing) else 0


def _set_attributes(
    optimizer: Any, droppable: list[str], of_the_job: set[str], saved: annexes.Attributes
) -> None:
    own = vars(optimizer)
    for name in filter(saved.lacks, droppable):
        own.pop(name, None)
    for name, value in saved.items():
        if name not in of_the_job and not annexes.is_of_the_process(own.get(name)):
            own[name] = value
