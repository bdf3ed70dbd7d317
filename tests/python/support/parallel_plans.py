"""Each way that PyTorch has to spread a model over ranks, and PyTorch's own way to gather it."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp._common_utils import clean_tensor_name
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from language_models import Block, Experts, FeedForward, loss_of, tokens

CPU = torch.device("cpu")


def mesh_of(**sizes):
    sizes = sizes or {"all": dist.get_world_size()}
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def fsdp1(model, **options):
    policy = ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=CPU, **options)


def fsdp2(model, mesh=None):
    mesh = mesh or mesh_of()
    for block in model.layers.values():
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp2_with_tp(model):
    mesh = mesh_of(dp=dist.get_world_size() // 2, tp=2)
    styles = {f"layers.*.attention.{it}": ColwiseParallel() for it in "qkv"}
    styles["layers.*.attention.o"] = RowwiseParallel()
    styles["output"] = ColwiseParallel(output_layouts=Replicate())
    if isinstance(model.layers["0"].feed_forward, FeedForward):
        for name in ("gate", "up"):
            styles[f"layers.*.feed_forward.{name}"] = ColwiseParallel(use_local_output=False)
        styles["layers.*.feed_forward.down"] = RowwiseParallel()
    return fsdp2(parallelize_module(model, mesh["tp"], styles), mesh["dp"])


def expert_parallel(model):
    mesh = mesh_of()
    for experts in (it for it in model.modules() if isinstance(it, Experts)):
        for name in ("up", "down"):
            sharded = distribute_tensor(getattr(experts, name).detach(), mesh, [Shard(0)])
            setattr(experts, name, nn.Parameter(sharded))
    return model


def pipeline_stage(model):
    del model.layers[str(1 - dist.get_rank())]
    for name in ("embedding",) if dist.get_rank() else ("norm", "output"):
        setattr(model, name, None)
    return model


PLANS = {
    "plain": lambda model: model,
    "ddp": nn.parallel.DistributedDataParallel,
    "zero": nn.parallel.DistributedDataParallel,
    "fsdp1": fsdp1,
    "fsdp1 with original parameters": functools.partial(fsdp1, use_orig_params=True),
    "fsdp1 without shards": functools.partial(
        fsdp1, use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD
    ),
    "fsdp2": fsdp2,
    "hsdp": lambda model: fsdp2(model, mesh_of(copy=2, dp=dist.get_world_size() // 2)),
    "fsdp2 with tp": fsdp2_with_tp,
    "experts": expert_parallel,
    "pipeline": pipeline_stage,
}


def parallel_state(plan, model):
    model, options = PLANS[plan](model), {"lr": 0.01, "foreach": False}
    if plan == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **options)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"model": model, "opt": optimizer, "scheduler": scheduler}


def train(plan, state, steps):
    model, optimizer, scheduler = (state[it] for it in ("model", "opt", "scheduler"))
    if plan == "pipeline":
        schedule = ScheduleGPipe(PipelineStage(model, dist.get_rank(), 2, CPU), 2, loss_of)
    for batch in map(tokens, steps):
        optimizer.zero_grad()
        if plan != "pipeline":
            loss_of(model(batch), batch).backward()
        elif dist.get_rank() == 0:
            schedule.step(batch)
        else:
            schedule.step(target=batch)
        optimizer.step()
        scheduler.step()


def whole(thing):
    if isinstance(thing, dict):
        return {name: whole(item) for name, item in thing.items()}
    if not isinstance(thing, DTensor):
        return thing
    if not any(hasattr(it, "split_factor") for it in thing.placements):
        return thing.full_tensor()
    # As FSDP joins them for computing. On torch 2.9, full_tensor() permutes uneven ones.
    local = thing.to_local()
    for axis, placement in enumerate(thing.placements):
        if not placement.is_replicate():
            group = thing.device_mesh.get_group(axis)
            dist.all_gather_object(shards := [None] * group.size(), local, group)
            local = torch.cat(shards, placement.dim)
    return local


def joined(own_slots, parameters, name):
    """On a CPU, FSDP's own way to gather these gives wrong first moments."""
    dist.all_gather_object(ranks := [None] * dist.get_world_size(), own_slots)
    ranks, shape = list(filter(None, ranks)), parameters[clean_tensor_name(name)].shape
    return {
        slot: torch.cat([rank[slot].flatten() for rank in ranks])[: shape.numel()].view(shape)
        for slot in ("exp_avg", "exp_avg_sq")
    } | {"step": ranks[0]["step"]}


def gathered(state):
    """The parameters, and the slots by the same names."""
    model, optimizer = state["model"], state["opt"]
    if isinstance(model, FullyShardedDataParallel) and model._use_orig_params:
        parameters = dict(model.state_dict())
        return parameters, {
            clean_tensor_name(name): joined(optimizer.state.get(it), parameters, name)
            for name, it in model.named_parameters()
        }
    if isinstance(model, FullyShardedDataParallel):
        slots = FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]
        return dict(model.state_dict()), slots
    model, slots = getattr(model, "module", model), getattr(optimizer, "optim", optimizer).state
    own = {name: slots[it] for name, it in model.named_parameters() if it in slots}
    ranks = [(whole(model.state_dict()), whole(own))]
    if dist.is_initialized():
        mine, ranks = ranks[0], [None] * dist.get_world_size()
        dist.all_gather_object(ranks, mine)
        ranks.append(mine)  # So that it counts wherever this rank has something.
    return tuple({name: it for rank in ranks for name, it in rank[at].items()} for at in (0, 1))
