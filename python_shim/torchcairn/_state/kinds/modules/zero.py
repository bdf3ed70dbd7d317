"""Shows a DeepSpeed engine's modules with their master weights, of which each rank has some."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from torchcairn._native.constants import Form, Role, TensorTrait
from torchcairn._native.errors import UnsupportedError
from torchcairn._state.description import Ref
from torchcairn._state.keys import join
from torchcairn._state.kind import Kind, register
from torchcairn._state.kinds.modules.wrappers import Names
from torchcairn._state.kinds.shards.zero_buffers import (
    Known,
    buffers_of,
    has_masters,
    is_engine,
    obstacle_in,
    partition_of,
    refusal_of,
)
from torchcairn._state.walk import Assign, Walk, is_placeholder
from torchcairn._upstream.deepspeed import is_under_zero, master_fragment, optimizer_of
from torchcairn._upstream.modules import EXTRA_STATE


class Partitioned:
    """What one walk has met of such modules."""

    def __init__(self) -> None:
        self._opened: set[int] = set()
        self._members: Mapping[int, Any] = {}
        self._optimizers: dict[int, Any] = {}  # By id, if their masters are described.
        self._at_stage_3: dict[int, Any] = {}  # Parameters, by id.
        self._working: dict[int, Any] = {}  # By id, the parameters described without their masters.

    @property
    def is_in_use(self) -> bool:
        return bool(self._optimizers or self._at_stage_3)

    def open(self, walk: Walk, module: Module, key: str) -> None:
        """Must be called for each outermost module."""
        if "deepspeed" not in sys.modules or id(module) in self._opened:
            return
        self._opened.update(map(id, module.modules()))
        for engine in filter(is_engine, module.modules()):
            _note_engine(walk, engine, key)
        marked = list(filter(is_under_zero, module.parameters()))
        if not marked:
            return
        known = Known.to(walk)
        self._members = known.members
        mappings = filter(None, map(master_fragment, marked))
        known.masters.update(it.hp_fragment.untyped_storage().data_ptr() for it in mappings)
        partitioned = [it for it in marked if hasattr(it, "ds_id")]
        has_engine = any(id(it) in known.members for it in marked)
        if has_engine or walk.restoring or any(map(is_placeholder, partitioned)):
            self._open_stage_3(known, partitioned, key)
        walk.wants_second_pass |= not has_engine  # Its engine or its optimizer may come later.
        own = set(map(id, marked))
        for optimizer, buffers in known.buffers.values():
            if any(id(it) in own for buffer in buffers for it in buffer.parameters):
                self._optimizers[id(optimizer)] = optimizer
                if not (walk.restoring or walk.is_check):
                    _check_not_edited(buffers, module, key)
        self._working |= {id(it): it for it in marked if id(it) not in known.members}

    def _open_stage_3(self, known: Known, parameters: list[Any], key: str) -> None:
        for it in parameters:
            if (optimizer := optimizer_of(it, at_stage_3=True)) is not None:
                known.open(optimizer, key)
        for it in parameters:
            if hasattr(it.ds_tensor, "ds_quant_scale") or it.ds_tensor.final_location == "nvme":
                raise refusal_of(key, "a parameter that DeepSpeed has quantized or put on NVMe")
            if id(it) not in known.members:
                known.members[id(it)] = partition_of(it, it.ds_tensor.detach())
            self._at_stage_3[id(it)] = it

    def shown(self, entry: Any) -> Any:
        """What to describe in the place of an entry of a state dict."""
        member = self._members.get(id(entry))
        return entry if member is None else member.parameter

    def overrules(self, module: Module, key: str) -> bool:
        """Whether a module's own ways to save and load give way, since they know no masters."""
        if not (self.is_in_use and any(id(it) in self._members for it in module.parameters())):
            return False
        names = Names(module)
        plain = {names.to_key(it) for it, _ in module.named_parameters(remove_duplicate=False)}
        plain |= {names.to_key(it) for it, _ in module.named_buffers(remove_duplicate=False)}
        for name in map(names.to_key, module.state_dict()):
            if name not in plain and not name.endswith(EXTRA_STATE):
                raise refusal_of(join(key, name), "under ZeRO, an entry that a hook makes")
        return True

    @torch.no_grad()
    def after_restore(self) -> None:
        """Collective."""
        gathered = [it for it in self._at_stage_3.values() if it.ds_status.name != "NOT_AVAILABLE"]
        for optimizer in self._optimizers.values():
            if hasattr(optimizer, "fp16_groups"):
                optimizer.checkpoint_event_prologue()
                for buffer in buffers_of(optimizer):
                    buffer.working.copy_(buffer.masters)
            else:
                optimizer.update_lp_params()
        for it in self._at_stage_3.values():
            it.ds_secondary_tensor = None  # A copy for gathering within a node.
        for it in gathered:
            it.partition()
        if gathered:
            gathered[0].all_gather(gathered)
        _bring_masters_along([it for it in self._working.values() if not hasattr(it, "ds_id")])


def _note_engine(walk: Walk, engine: Any, key: str) -> None:
    if obstacle := obstacle_in(engine.config, engine.module):
        raise refusal_of(key, obstacle)
    if engine.mp_world_size > 1:
        raise refusal_of(key, "DeepSpeed's tensor parallelism")
    if isinstance(engine.optimizer, torch.optim.Optimizer):
        raise UnsupportedError(
            f"cannot checkpoint {key or 'the state'!r}: it is an engine without ZeRO. Pass its "
            "module, its optimizer and its lr_scheduler instead"
        )
    if hasattr(engine.optimizer, "step"):  # One for inference has none.
        known = Known.to(walk)
        known.open(engine.optimizer, key)
        known.engines[id(engine.optimizer)] = engine


def _check_not_edited(buffers: Any, module: Module, key: str) -> None:
    for buffer in buffers:
        edited = buffer.first_edited()
        for name in (name for name, it in module.named_parameters() if it is edited):
            raise UnsupportedError(
                f"cannot checkpoint {join(key, Names(module).to_key(name))!r}: it has been changed "
                "in the model but not in DeepSpeed's masters, so the next step would undo that. "
                "Use deepspeed.utils.safe_set_full_fp32_param(), or call refresh_fp32_params() of "
                "the engine's optimizer"
            )


def _bring_masters_along(parameters: list[Any]) -> None:
    """Otherwise the next step would undo the restore. Masters that fit keep their precision."""
    optimizers = {
        id(own): own for it in parameters if has_masters(own := optimizer_of(it, at_stage_3=False))
    }
    pairs = [(it.masters, it.working) for own in optimizers.values() for it in buffers_of(own)]
    mappings = [] if optimizers else filter(None, map(master_fragment, parameters))
    for masters, working in pairs + [(it.hp_fragment, it.lp_fragment) for it in mappings]:
        restored = working.to(masters.device)
        masters.copy_(torch.where(masters.to(working.dtype) == restored, masters, restored))


@dataclass
class SomeWeights:
    """Those of an engine's parameters and buffers that are to be saved, under any names."""

    engine: Module
    weights: Mapping[str, Any]


@register
class _SomeWeights(Kind):
    types = (SomeWeights,)

    def describe(self, walk: Walk, thing: SomeWeights, key: str, assign: Assign) -> Ref:
        partitioned = Partitioned()
        partitioned.open(walk, thing.engine, key)
        vertex = walk.add_container(thing, Form.DICT, role=Role.FIXED)
        for name, it in thing.weights.items():
            traits = TensorTrait.PARAMETER if it.requires_grad else TensorTrait.BUFFER
            walk.link(
                vertex, name, walk.visit_tensor(partitioned.shown(it), join(key, name), traits)
            )
        return vertex
