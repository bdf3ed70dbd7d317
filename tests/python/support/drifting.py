"""Weights of which a few change in each step, as in reinforcement learning."""

import copy
from pathlib import Path

import torch

import torchcairn as tc


def new_model(seed=0, width=256):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)
    return torch.nn.Sequential(*layers).bfloat16()


def drift(tensors, seed, share=0.01):
    """Changes the last bits of some elements."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in tensors:
        elements = tensor.data.view(-1).view(torch.uint8).view(tensor.numel(), -1)
        places = torch.randint(len(elements), [int(len(elements) * share) + 1], generator=generator)
        elements[places, 0] ^= 1


class DriftingRun:
    """A manager with deltas, and what it has saved."""

    def __init__(self, directory, model=None, **options):
        self.model = new_model() if model is None else model
        self.manager = tc.Manager(directory, {"model": self.model}, **{"deltas": True} | options)
        self.saved = {}

    def save(self, *steps, share=0.01):
        for step in steps:
            self.manager.wait_for_snapshot()
            drift(self.model.parameters(), step, share)
            self.manager.save(step)
            self.saved[step] = copy.deepcopy(self.model.state_dict())
        self.manager.wait()
        return self


def size_of(step):
    return sum(file.stat().st_size for file in Path(step).iterdir())


def bytes_read(work):
    """By this whole process, from any file."""

    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    work()
    return so_far() - before
