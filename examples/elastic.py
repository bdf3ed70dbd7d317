"""Trains for one epoch, with a checkpoint on the nodes at every step, and outlives a lost node.

On each of four nodes:

torchrun --nnodes 3:4 --max-restarts 5 --rdzv-backend c10d --rdzv-endpoint HOST:29400 \
  examples/elastic.py RUN /dev/shm/elastic
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchcairn as tc


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a directory or URL that all nodes share")
    parser.add_argument("node_directory", help="a directory of this node's own")
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--pause", type=float, default=0.1, help="seconds that a step takes")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = torch.randn(arguments.samples, 16)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    sampler = tc.BatchSampler(data, batch_size=4)
    seen = torch.zeros(len(data), dtype=torch.int32)  # How often each sample has been trained on.
    state = {"model": model, "optimizer": optimizer, "sampler": sampler, "seen": seen}

    def say(text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)

    with tc.Manager(
        arguments.run,
        state,
        node_directory=arguments.node_directory,
        copies=2,
        persist_every=100,
        timeout=30,  # The others wait this long for a node that is lost just before a save.
    ) as manager:
        step = manager.restore() or 0
        say(f"{dist.get_world_size()} ranks start after step {step}")
        for indices in sampler:
            loss = (model(data[indices]) - data[indices].flip(1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            counts = torch.tensor(indices).bincount(minlength=len(data))
            dist.all_reduce(counts)
            seen += counts
            time.sleep(arguments.pause)
            step += 1
            manager.save(step)

    say(f"{step} steps: each of {len(data)} samples came {seen.min()} to {seen.max()} times")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
