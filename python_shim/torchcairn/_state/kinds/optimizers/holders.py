"""The objects in and around an optimizer whose attributes are its state."""

from collections.abc import Collection, Iterator
from typing import Any

from torch.optim import Optimizer

from torchcairn._state.keys import join
from torchcairn._state.kinds.records.styles import has_only_attributes
from torchcairn._state.walk import Walk
from torchcairn._upstream.optimizers import OF_THE_FRAMEWORK


def is_optimizer(thing: Any) -> bool:
    """Wrappers often are no Optimizer, and only look like one."""
    return isinstance(thing, Optimizer) or all(
        hasattr(type(thing), name) for name in ("state_dict", "step", "zero_grad", "param_groups")
    )


def with_inner(optimizer: Any, seen: set[int]) -> Iterator[Any]:
    if id(optimizer) not in seen:
        seen.add(id(optimizer))
        yield optimizer
        for inner in filter(is_optimizer, vars_of(optimizer).values()):
            yield from with_inner(inner, seen)


def is_pytorchs(optimizer: Any) -> bool:
    return _package_of(optimizer) == "torch"


def holders_in(walk: Walk, optimizer: Any, covered: Collection[int]) -> dict[str, Any]:
    """By path: the optimizer, its helpers, inner optimizers that it saves, and `defaults`.

    `covered` are the ids of the optimizers whose slots are in its state dict.
    """
    holders = {"": optimizer}

    def is_part(holder: Any, it: Any) -> bool:
        if is_optimizer(it):
            is_with_slots = id(holder) in covered or holder is not optimizer
            return id(it) in covered or (is_with_slots and it.state is getattr(holder, "state", 0))
        is_helper = _package_of(it) == _package_of(holder) != "torch" and not callable(it)
        return is_helper and has_only_attributes(type(it)) and not walk.can_store(it, "")

    ahead = [""]
    while ahead:
        holder = holders[path := ahead.pop()]
        if not is_pytorchs(holder) and type(defaults := vars_of(holder).get("defaults")) is dict:
            holders[join(path, "defaults")] = defaults
        for name, it in vars_of(holder).items():
            if all(it is not known for known in holders.values()) and is_part(holder, it):
                holders[join(path, name)] = it
                ahead.append(join(path, name))
    return holders


def vars_of(holder: Any) -> dict[str, Any]:
    return holder if type(holder) is dict else getattr(holder, "__dict__", {})


def attributes_of(holder: Any) -> dict[str, Any]:
    """The holder's attributes that may be state."""
    if type(holder) is dict:  # Some optimizers count in their defaults.
        return {name: it for name, it in holder.items() if type(it) in (int, float)}
    if not is_optimizer(holder):
        return vars_of(holder)
    own = {name: it for name, it in vars_of(holder).items() if not OF_THE_FRAMEWORK.fullmatch(name)}
    if not is_pytorchs(holder):
        return own
    # Only the user's additions are not in its state dict.
    has_own_ways = type(holder).state_dict is not Optimizer.state_dict
    return {} if has_own_ways else {name: it for name, it in own.items() if name[0] != "_"}


def _package_of(thing: Any) -> str:
    return type(thing).__module__.partition(".")[0]
