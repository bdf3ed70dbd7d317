"""The optimizers of schedulefree, saved while they train and while they evaluate."""

import functools

import schedulefree
import torch
from sweep.jobs import closure_for, network, optimizing, plain_step


def closure_step(model, optimizer, number):
    optimizer.step(closure_for(model, number))


def step_then_evaluate(model, optimizer, number):
    optimizer.train()
    plain_step(model, optimizer, number)
    optimizer.eval()


def job(cls, *, evaluates=False):
    model = network()
    if "Wrapper" in cls.__name__:
        optimizer = cls(torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5))
    else:
        optimizer = cls(model.parameters(), lr=0.01)
    if "Closure" in cls.__name__:
        return optimizing(model, optimizer, closure_step)
    optimizer.train()
    return optimizing(model, optimizer, step_then_evaluate if evaluates else plain_step)


JOBS = {}
for _name, _cls in vars(schedulefree).items():
    if isinstance(_cls, type):
        JOBS[_name] = functools.partial(job, _cls)
        if "Closure" not in _name:
            JOBS[f"{_name}-evaluating"] = functools.partial(job, _cls, evaluates=True)
