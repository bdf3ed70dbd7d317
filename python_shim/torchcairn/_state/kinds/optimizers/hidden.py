"""What an optimizer from outside PyTorch keeps beside its state dict."""

import collections
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from torchcairn._native import values
from torchcairn._state import annexes
from torchcairn._state.description import Ref
from torchcairn._state.walk import Walk
from torchcairn._state.writes import writes_of

_NOT_STATE = re.compile(r"(defaults|param_groups|state|_optimizer_.*_hooks)$")
_OF_THE_PROCESS = re.compile(r"rank|world|device|group|mesh")
_CONTAINERS = (list, tuple, set, collections.deque)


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


def restore_group(optimizer: Any, group: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """The user's entries stay, but not those that steps have made since the save."""
    classes: list[type] = [type(it) for it in with_inner(optimizer, set())]
    for name in group.keys() - saved.keys() - {"params"} if saved else ():
        is_setting = name in getattr(optimizer, "defaults", ())
        if not is_setting and any(name in writes_of(cls).new_items for cls in classes):
            del group[name]
    group.update(saved)


def add_hidden(walk: Walk, node: Ref, optimizer: Any, key: str, covered: Collection[int]) -> None:
    """`covered` are the ids of the inner optimizers whose state is in its state dict."""
    if type(optimizer).__module__.startswith("torch."):
        return
    own_slots = getattr(optimizer, "state", None)
    inner = {
        name: it
        for name, it in inner_optimizers(optimizer).items()
        if id(it) not in covered and not (id(optimizer) in covered and it.state is own_slots)
    }
    annexes.add_inner(walk, node, inner, key)
    attributes = dict(_changing_attributes(optimizer))
    load = functools.partial(_set_attributes, optimizer)
    annexes.add_attributes(walk, node, optimizer, attributes, key, load=load)


def _changing_attributes(optimizer: Any) -> Iterator[tuple[str, Any]]:
    """What only the constructor sets is configuration, for which the live value counts."""
    cls: Any = type(optimizer)
    # Whoever writes a state_dict() has chosen which of their tensors matter.
    has_chosen = cls.state_dict is not Optimizer.state_dict
    for name, attribute in getattr(optimizer, "__dict__", {}).items():
        if _NOT_STATE.match(name) or any(map(_belongs_elsewhere, _contents(attribute))):
            continue
        is_assigned = name in writes_of(cls).attributes
        if has_chosen:
            changes = is_assigned and values.is_plain(attribute)
        else:
            is_mutable = isinstance(attribute, dict | list | set) or not values.is_plain(attribute)
            changes = is_assigned or (is_mutable and not _OF_THE_PROCESS.search(name))
        if changes:
            yield name, attribute


def _contents(thing: Any, depth: int = 0) -> Iterator[Any]:
    items = thing.values() if isinstance(thing, Mapping) else thing
    if depth < 4 and isinstance(thing, (Mapping, *_CONTAINERS)):
        for item in items:
            yield from _contents(item, depth + 1)
    else:
        yield thing


def _belongs_elsewhere(thing: Any) -> bool:
    return isinstance(thing, torch.nn.Parameter) or callable(thing) or is_optimizer(thing)


def _set_attributes(optimizer: Any, saved: dict[str, Any]) -> None:
    filled = set()  # Two attributes may start as one tensor, and part later.
    for name, value in saved.items():
        live: Any = vars(optimizer).get(name)
        if _is_alike(live, value) and id(live) not in filled:  # Other tensors may be views of it.
            filled.add(id(live))
            with torch.no_grad():
                live.copy_(value)
        else:
            vars(optimizer)[name] = value


def _is_alike(live: Any, saved: Any) -> bool:
    are_tensors = type(live) is torch.Tensor and type(saved) is torch.Tensor
    return are_tensors and all(
        getattr(live, name) == getattr(saved, name) for name in ("shape", "dtype", "layout")
    )
