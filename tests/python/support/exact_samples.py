"""What is stored in tests/data/two_ranks, once for each release that stores it in its own way.

Neither those files nor these values may change. `python exact_samples.py PATH` made each.
"""

import dataclasses
import sys

import torch
import torch.distributed as dist
from torch import nn

import torchcairn as tc
from ranks import run_ranks


class Tuned(torch.optim.SGD):
    def __init__(self, parameters, patience):
        super().__init__(parameters, lr=0.5)
        self.patience = patience


class Table(dict):
    def __init__(self, items=(), unit=0):
        super().__init__(items)
        self.unit = unit


class Tagged(nn.Parameter):
    pass


@dataclasses.dataclass
class Progress:
    step: int


def alike(number):
    """It takes 1 for what was stored, and 0 for something to restore it into."""
    weight = Tagged(torch.full((2,), float(number)))
    weight.scale = 4 * number
    progress = Progress(7 * number)
    progress.best = torch.tensor(0.5 * number)
    return {
        "weight": weight,
        "opt": Tuned([weight], patience=3 * number),
        "table": Table({"a": number}, unit=2 * number),
        "progress": progress,
    }


def differing(number, rank):
    own = number * (1 + rank)
    norm = nn.BatchNorm1d(2)
    norm.running_mean.fill_(own)
    return {
        "norm": norm,
        "seen": torch.full((2,), 10.0 * own),
        "generator": torch.Generator().manual_seed(own),
        "stages": {f"layer{rank}": torch.full((2,), 100.0 * own)},
    }


def save(_rank, path):
    tc.save(path, {"alike": alike(1), "differing": differing(1, dist.get_rank())})


if __name__ == "__main__":
    run_ranks(2, save, sys.argv[1])
