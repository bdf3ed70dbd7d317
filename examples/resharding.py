"""Trains with FSDP2 and tensor parallelism, and goes on with any other number of ranks.

torchrun --nproc-per-node 4 examples/resharding.py RUN --tp 2
torchrun --nproc-per-node 3 examples/resharding.py RUN
python examples/resharding.py RUN
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torchcairn as tc


def shard(model: nn.Module, tp: int) -> None:
    mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    if tp > 1:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a directory that all ranks share")
    parser.add_argument("--tp", type=int, default=1, help="ranks that split each layer")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        shard(model, arguments.tp)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    with tc.Manager(
        arguments.run, {"model": model, "optimizer": optimizer}, keep_last=1
    ) as manager:
        done = manager.restore() or 0
        for step in range(done + 1, done + 6):
            batch = torch.randn(32, 16, generator=torch.Generator().manual_seed(step))
            loss = (model(batch) - batch.flip(1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            manager.save(step)

    if os.environ.get("RANK", "0") == "0":
        layout = tc.inspect(manager.path(step)).tensors["model.0.weight"].layout
        print(f"steps {done + 1} to {step}: loss {loss.item():.4f}, layout {layout}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
