"""What is stored in tests/data/first_release/ranks, each by a job of two ranks.

Neither those files nor these values may change. `python rank_samples.py DIRECTORY` made them with
the first release.
"""

import random
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import torchcairn as tc
from ranks import run_ranks


def layers(number):
    """On two ranks, FSDP cuts through the second weight, and needs padding."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))
    nn.utils.vector_to_parameters(torch.arange(1.0, 16.0) * number, model.parameters())
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def with_slots(optimizer, number):
    """Exact ones, where a step would have made them."""
    for parameter in optimizer.param_groups[0]["params"] if number else ():
        if parameter.numel() > 0:
            moments = {"exp_avg": parameter.detach() * 2, "exp_avg_sq": parameter.detach() * 3}
            optimizer.state[parameter] = {"step": torch.tensor(1.0)} | moments
    return optimizer


def plain(number):
    model = layers(number)
    return {"model": model, "opt": with_slots(torch.optim.Adam(model.parameters()), number)}


def fsdp1(number, *, per_rank=False, **options):
    model = FullyShardedDataParallel(layers(number), device_id=torch.device("cpu"), **options)
    optimizer = with_slots(torch.optim.Adam(model.parameters()), number)
    return {"model": model, "opt": tc.PerRank(optimizer) if per_rank else optimizer}


def zero(number):
    optimizer = ZeroRedundancyOptimizer((model := layers(number)).parameters(), torch.optim.Adam)
    with_slots(optimizer.optim, number)
    return {"model": model, "opt": optimizer}


def zero_per_rank(number):
    state = zero(number)
    return state | {"opt": tc.PerRank(state["opt"].optim)}


def loaders(number):
    def loader():
        sampler = StatefulDistributedSampler(range(24), shuffle=False)
        made = StatefulDataLoader(range(24), 2, sampler=sampler)
        if number:
            next(iter(made))
        return made

    return {"untagged": loader(), "tagged": tc.PerRank(loader())}


def generators(number):
    """The first release refused Python's and NumPy's newer generators if they differed."""
    own = number * (1 + dist.get_rank())
    return {
        "torch": torch.Generator().manual_seed(number),
        "python": random.Random(number),
        "numpy": np.random.default_rng(number),
        "legacy": np.random.RandomState(number),
        "own torch": torch.Generator().manual_seed(own),
        "own legacy": np.random.RandomState(own),
    }


unsharded = partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD)

# Each takes 1 for what was stored, and 0 for something to restore it into.
SAMPLES = {
    "flat": fsdp1,
    "flat_per_rank": partial(fsdp1, per_rank=True),
    "flat_unsharded": unsharded,
    "original_per_rank": partial(fsdp1, use_orig_params=True, per_rank=True),
    "original_unsharded": partial(unsharded, use_orig_params=True),
    "zero_per_rank": zero_per_rank,
    "loaders": loaders,
    "generators": generators,
}


def save_all(rank, directory):
    for name, make in SAMPLES.items():
        tc.save(directory / name, make(1))
    # The first release needed ZeRO's slots consolidated, which only one rank can have.
    (state := zero(1))["opt"].consolidate_state_dict()
    if rank == 0:
        tc.save(directory / "zero_consolidated", state, local=True)


if __name__ == "__main__":
    run_ranks(2, save_all, Path(sys.argv[1]))
