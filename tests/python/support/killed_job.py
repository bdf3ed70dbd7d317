"""A training job for test_manager_kills.py. As a program it runs under torchrun."""

import os
import random
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

import torchcairn as tc
from helpers import small_model


def job(directory, epochs, kill_after=None):
    """Dies `kill_after` seconds after opening the run."""
    torch.set_num_threads(1)
    model = torch.nn.Sequential(small_model(), torch.nn.Dropout(0.2))
    model.register_buffer("ballast", torch.zeros(200_000))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
    state = {"model": model, "opt": optimizer, "rng": tc.RNG()}
    if kill_after is not None:
        timer = threading.Timer(kill_after, os.kill, (os.getpid(), signal.SIGKILL))
        timer.daemon = True
        timer.start()
    with tc.Manager(
        directory, state, keep_last=2, keep_period=25, keep_best=3, metric="loss"
    ) as manager:
        for _ in manager.epochs(epochs):
            optimizer.zero_grad()
            loss = (model(torch.randn(6, 4)) - 1).square().mean()
            loss.backward()
            for parameter in model.parameters() if dist.is_initialized() else ():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            manager.report({"loss": loss})


def main(folder, kills):
    life = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    rank = int(os.environ["RANK"])
    # The store outlives a restart, and gloo would find its old addresses there.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(str(life), store), rank=rank, world_size=2
    )
    dies = life < kills and rank == life % 2
    job(
        folder / "killed",
        10**6 if life < kills else 150,
        random.Random(life).uniform(0.05, 0.3) if dies else None,
    )
    job(folder / "whole", 150)
    (folder / "lives").write_text(str(life + 1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
