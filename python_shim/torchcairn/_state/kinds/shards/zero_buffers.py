"""DeepSpeed's ZeRO joins parameters into flat buffers, of which each rank optimizes a part.

That part, in full precision, is the masters. The model computes with a working copy of them.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from torchcairn._native.errors import UnsupportedError
from torchcairn._state.kinds.shards.parts import Member
from torchcairn._state.walk import Walk

_NOTES = "ZeRO"
_AT_STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"
# By an optimizer's class: its parameters, its masters, and each rank's working copy, by group.
_BEFORE_STAGE_3 = {
    "DeepSpeedZeroOptimizer": (
        "bit16_groups",
        "single_partition_of_fp32_groups",
        "parallel_partitioned_bit16_groups",
    ),
    "BF16_Optimizer": ("bf16_groups", "fp32_groups_flat_partition", "bf16_partitioned_groups"),
}
_SAMPLES = 32  # Of each parameter, by which its working copy is compared with its masters.


def is_engine(thing: object) -> bool:
    return isinstance(thing, getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ()))


def has_masters(optimizer: object) -> bool:
    return type(optimizer).__name__ in (_AT_STAGE_3, *_BEFORE_STAGE_3)


def obstacle_in(config: Mapping[str, Any], model: torch.nn.Module) -> str | None:
    """What in a configuration of DeepSpeed, or in its model, has state that is not covered."""

    def setting(path: str) -> Any:
        found: Any = config
        for name in path.split("."):
            found = found.get(name) if isinstance(found, Mapping) else None
        return found

    homes = {cls.__module__ for it in model.modules() for cls in type(it).__mro__}
    offloads = [setting(f"zero_optimization.offload_{it}.device") for it in ("param", "optimizer")]
    obstacles = {
        "pipeline": any(it.startswith("deepspeed.runtime.pipe") for it in homes),
        "experts": any(it.startswith("deepspeed.moe") for it in homes)
        or setting("expert_parallel.enabled"),
        "tensor parallelism": (setting("tensor_parallel.autotp_size") or 0) > 1,
        "offload to NVMe": "nvme" in offloads,
        "partial offload": setting("zero_optimization.offload_optimizer.ratio") not in (None, 1),
        "SuperOffload": setting("zero_optimization.offload_optimizer.super_offload"),
        "ZenFlow": setting("zero_optimization.zenflow") is not None,
        "quantized weights": setting("zero_optimization.zero_quantized_nontrainable_weights"),
        "Muon": str(setting("optimizer.type")).lower() == "muon",
        "data efficiency": setting("data_efficiency.enabled"),
    }
    return next((f"DeepSpeed's {name}" for name, it in obstacles.items() if it), None)


def refusal_of(key: str, obstacle: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot checkpoint {key or 'the state'!r}: {obstacle} is not supported. Use the engine's "
        "save_checkpoint() and load_checkpoint()"
    )


@dataclass(eq=False)
class Buffer:
    """This rank's part of one. The two tensors lie alike."""

    masters: torch.Tensor
    working: torch.Tensor
    group: int
    parameters: list[torch.Tensor]
    members: list[Member]

    def first_edited(self) -> torch.Tensor | None:
        """A parameter whose working copy is no longer made of its masters, judged by samples."""
        spans = [
            range(it.in_shard.start, it.in_shard.stop, it.size // _SAMPLES + 1)
            for it in self.members
        ]
        places = torch.tensor(
            [place for span in spans for place in span], dtype=torch.long, device="cpu"
        )
        working = self.working.detach()[places].cpu()
        made = self.masters.detach()[places].to("cpu", working.dtype)
        differs = (working != made) & ~made.isnan()
        if not differs.any():
            return None
        parts = zip(self.parameters, torch.split(differs, [*map(len, spans)]), strict=True)
        return next(parameter for parameter, own in parts if own.any())


def buffers_of(optimizer: Any) -> Iterator[Buffer]:
    if type(optimizer).__name__ == _AT_STAGE_3:
        for number, parameters in enumerate(optimizer.fp16_groups):
            masters, offset, members = optimizer.fp32_partitioned_groups_flat[number], 0, []
            for parameter in parameters:
                members.append(partition_of(parameter, masters.detach(), offset))
                offset += parameter.ds_tensor.numel()
            working = optimizer.fp16_partitioned_groups_flat[number]
            yield Buffer(
                masters, working, optimizer.sub_group_to_group_id[number], parameters, members
            )
        return
    groups = (getattr(optimizer, name) for name in _BEFORE_STAGE_3[type(optimizer).__name__])
    for number, (parameters, masters, by_rank) in enumerate(zip(*groups, strict=True)):
        working = by_rank[dist.get_rank(optimizer.real_dp_process_group[number])]
        members = [_overlap_of(it, working, masters.detach()) for it in parameters]
        yield Buffer(masters, working, number, parameters, members)


def partition_of(parameter: Any, buffer: torch.Tensor, offset: int = 0) -> Member:
    """At stage 3, where each parameter is cut by itself."""
    share = parameter.ds_tensor.numel()
    start = dist.get_rank(parameter.ds_process_group) * share
    size = min(max(parameter.ds_numel - start, 0), share)
    return Member.of(parameter.ds_shape, start, slice(offset, offset + size), buffer)


def _overlap_of(parameter: torch.Tensor, working: torch.Tensor, masters: torch.Tensor) -> Member:
    """A parameter is a view of its buffer, which tells its place under any order and padding."""
    if (
        parameter.numel()
        and not parameter.untyped_storage().data_ptr() == working.untyped_storage().data_ptr()
    ):
        raise UnsupportedError(
            f"a parameter of shape {list(parameter.shape)} has been given other memory since "
            "deepspeed.initialize(), so DeepSpeed no longer trains it. Copy into it instead"
        )
    offset = int(parameter.storage_offset() - working.storage_offset())
    first, end = (min(max(it, 0), len(working)) for it in (offset, offset + parameter.numel()))
    return Member.of(parameter.shape, max(first - offset, 0), slice(first, end), masters)


@dataclass
class Known:
    """What a walk has met of ZeRO. Each dict is by an id."""

    buffers: dict[int, tuple[Any, list[Buffer]]] = field(default_factory=dict)  # By an optimizer.
    engines: dict[int, Any] = field(default_factory=dict)  # By its optimizer.
    members: dict[int, Member] = field(default_factory=dict)  # By a parameter.
    masters: set[int] = field(default_factory=set)  # Their addresses, as modules know them.

    @classmethod
    def to(cls, walk: Walk) -> "Known":
        known: Known = walk.notes.setdefault(_NOTES, cls())
        return known

    def open(self, optimizer: Any, key: str) -> list[Buffer]:
        if id(optimizer) not in self.buffers:
            if obstacle := _obstacle_of(optimizer):
                raise refusal_of(key, obstacle)
            self.buffers[id(optimizer)] = optimizer, list(buffers_of(optimizer))
            for buffer in self.buffers[id(optimizer)][1]:
                self.members.update(zip(map(id, buffer.parameters), buffer.members, strict=True))
        return self.buffers[id(optimizer)][1]


def _obstacle_of(optimizer: Any) -> str | None:
    if not has_masters(optimizer):
        return f"DeepSpeed's {type(optimizer).__name__}"
    if getattr(optimizer, "offloaded_states", None):
        raise UnsupportedError("DeepSpeed has offloaded its states. Call reload_states() first")
    obstacles = {
        "offload to NVMe": ("swap_optimizer", "params_in_nvme_and_cpu"),
        "experts": ("has_moe_layers",),
        "Muon": ("use_muon",),
    }
    found = (it for it, marks in obstacles.items() if any(vars(optimizer).get(at) for at in marks))
    if vars(optimizer).get("model_parallel_world_size", 1) > 1:
        return "DeepSpeed's tensor parallelism"
    return next((f"DeepSpeed's {name}" for name in found), None)
