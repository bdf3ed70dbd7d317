"""The finished script of docs/guides/tutorial.md: `torchrun --nproc-per-node 2 train.py`."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import torchcairn as tc

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(640, 16)
targets = inputs[:, :1].sin()
dataset = TensorDataset(inputs[:512], targets[:512])
sampler = tc.BatchSampler(dataset, batch_size=32)
loader = DataLoader(dataset, batch_sampler=sampler)

model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
state = {"model": model, "optimizer": optimizer, "data": sampler, "rng": tc.RNG()}


def train_step(x: torch.Tensor, y: torch.Tensor) -> None:
    model.train()
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    time.sleep(0.03)  # Gives you time to interrupt it.


@torch.no_grad()
def validate(epoch: int) -> float:
    model.eval()
    loss = nn.functional.mse_loss(model(inputs[512:]), targets[512:]).item()
    print(f"epoch {epoch}: loss {loss:.6f}", flush=True)
    return loss


manager = tc.Manager("run", state, keep_last=2, keep_best=1, metric="loss", save_on_sigterm=True)
with manager:
    for epoch in manager.epochs(10):
        sampler.set_epoch(epoch)
        first = manager.recovery[1] + 1 if manager.recovery else 0
        for batch, (x, y) in enumerate(loader, first):
            train_step(x, y)
            manager.save_recovery(epoch, batch, force=False)
            if manager.should_stop:
                raise SystemExit(f"stopped after batch {batch} of epoch {epoch}")
        manager.report({"loss": validate(epoch)})
dist.destroy_process_group()
