"""Writes the samples of tests/data/zero into a directory, each with what its writer held."""

import json
import sys
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard

from engines import Job
from ranks import run_ranks
from sliced_files import save_as_verl


def save_engine(_, stage, folder):
    job = Job(stage, "bf16").start(0)
    job.train(range(6))
    job.model.save_checkpoint(folder, "step")
    return job.seen()


def save_slices(_, folder):
    model = fully_shard(torch.nn.Linear(2, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    save_as_verl(model, optimizer, folder)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    for stage in (2, 3):
        seen = run_ranks(2, save_engine, stage, out / str(stage))[0]
        (out / f"{stage}.json").write_text(json.dumps(seen))
        for script in (out / str(stage)).glob("*.py"):
            script.unlink()
    run_ranks(2, save_slices, out / "verl")
