"""Shows the modules inside a FullyShardedDataParallel as they were before it flattened them."""

import collections
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from torchcairn._native.constants import Role, TensorTrait
from torchcairn._state.description import Ref
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.modules.own_loading import loads_itself
from torchcairn._state.kinds.modules.wrappers import unwrap
from torchcairn._state.kinds.shards.flat_parameters import is_fsdp, members_of
from torchcairn._state.walk import Assign, Walk
from torchcairn._upstream import fsdp
from torchcairn._upstream.modules import children_of, own_buffers


class Unflattened:
    """What is known of the wrappers that one walk has met."""

    def __init__(self) -> None:
        self._is_open: dict[int, bool] = {}  # By a wrapper's id. A closed one gathers its state.
        self._entries: dict[int, dict[str, Any]] = collections.defaultdict(dict)  # By a module's.

    @property
    def is_in_use(self) -> bool:
        return bool(self._is_open)

    def unwrap(self, walk: Walk, module: Module) -> Module:
        while is_fsdp(module := unwrap(module)):
            if id(module) not in self._is_open:
                self._open(walk, module)
            if not self._is_open[id(module)]:
                break
            module = children_of(module)[fsdp.WRAPPED_MODULE] or module
        return module

    def amend(self, module: Module, state: dict[str, Any]) -> dict[str, Any]:
        """`state` has the module's own entries."""
        if not self._is_open:
            return state
        entries = self._entries.get(id(module), {})
        return entries | {
            name: entries.get(name, it) for name, it in state.items() if name != fsdp.FLAT_PARAMETER
        }

    def _open(self, walk: Walk, outermost: Any) -> None:
        wrappers = [it for it in outermost.modules() if is_fsdp(it)]
        handles = [it for it in map(fsdp.handle_of, wrappers) if it is not None]
        entries: dict[int, dict[str, Any]] = collections.defaultdict(dict)
        for flat in (it.flat_param for it in handles):
            for place, member in zip(fsdp.member_places(flat), members_of(walk, flat), strict=True):
                entries[id(place.module)][place.param_name] = member.parameter
            for tie in fsdp.member_ties(flat):
                tied = entries[id(tie.prim_module)][tie.prim_param_name]
                entries[id(tie.module)][tie.param_name] = tied
        is_open = not any(
            any(id(it) in entries for it in module.modules())
            for module in outermost.modules()
            if not is_fsdp(module) and unwrap(module) is module and loads_itself(module)
        )
        self._is_open.update(dict.fromkeys(map(id, wrappers), is_open))
        self._entries.update(entries)
        for module, name, dtype in fsdp.narrowed_buffers(outermost):
            self._entries[id(module)][name] = _Narrowed(own_buffers(module)[name], dtype)
        for handle in handles if walk.restoring and is_open else ():
            # After an evaluation FSDP keeps whole parameters, and would go on using them.
            fsdp.free_whole_parameters(handle)


@dataclass
class _Narrowed:
    """Mixed precision converts a buffer at the first step. It is stored in its own dtype."""

    buffer: torch.Tensor
    dtype: torch.dtype


@register
class _NarrowedBuffers(Kind):
    types = (_Narrowed,)

    def describe(self, walk: Walk, thing: _Narrowed, key: str, assign: Assign) -> Ref:
        first, wide = len(walk.tensors), thing.buffer.to(thing.dtype)
        vertex = walk.add_receiver(None, wide, key, thing.buffer.copy_, Role.LOADER)
        walk.mark_tensors(first, TensorTrait.BUFFER)
        return vertex
