"""What the sweep's training jobs have in common."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Job:
    state: dict
    step: Callable  # Takes the step's number, and returns tensors or numbers that must not differ.


def network(width=8):
    """It has parameters of one, two and three dimensions."""
    layers = nn.Conv1d(2, 4, 3), nn.Flatten(), nn.Linear(16, width), nn.LayerNorm(width)
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 2))


def batch(number, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(number))


def loss_of(model, number):
    inputs = batch(number, 6, 2, 6).to(next(model.parameters()).dtype)
    return (model(inputs) - 1).square().mean()


def closure_for(model, number, **options):
    def closure(*_):
        model.zero_grad()
        with torch.enable_grad():
            loss = loss_of(model, number)
            loss.backward(**options)
        return loss

    return closure


def plain_step(model, optimizer, number):
    closure_for(model, number)()
    optimizer.step()


def optimizing(model, optimizer, step=plain_step, **further):
    def run(number):
        step(model, optimizer, number)
        return list(model.parameters())

    return Job({"model": model, "optimizer": optimizer, **further}, run)
