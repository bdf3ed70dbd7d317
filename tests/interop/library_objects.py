"""Objects of other libraries. Those of released_objects() are also stored in tests/data.

Running this file with a folder stores them there. That was done with the first release.
"""

import sys

import accelerate
import lightning
import pytorch_optimizer
import schedulefree
import torch
import torchmetrics
import transformers
from omegaconf import OmegaConf

import torchcairn as tc
from helpers import small_model


def accelerated(parameters):
    return accelerate.Accelerator(cpu=True).prepare(torch.optim.Adam(parameters))


def of_lightning(parameters):
    return lightning.pytorch.core.optimizer.LightningOptimizer(torch.optim.Adam(parameters))


def schedule_free(parameters):
    optimizer = schedulefree.ScheduleFreeWrapper(torch.optim.SGD(parameters))
    optimizer.train()
    return optimizer


WRAPPERS = {
    "accelerate": accelerated,
    "lightning": of_lightning,
    "schedulefree": schedule_free,
    "lookahead": lambda it: pytorch_optimizer.Lookahead(torch.optim.Adam(it), k=2),
    "sam": lambda it: pytorch_optimizer.SAM(it, torch.optim.Adam),
}


def step(model, optimizer):
    """Its gradients are the same on any machine."""

    def closure():
        for number, parameter in enumerate(model.parameters()):
            parameter.grad = torch.full_like(parameter, number + 1)

    closure()
    if isinstance(optimizer, pytorch_optimizer.SAM):
        optimizer.step(closure)
    else:
        getattr(optimizer, "_optimizer", optimizer).step()


def released_objects(number):
    state = {}
    for name in ("accelerate", "lightning", "schedulefree", "sam"):
        optimizer = WRAPPERS[name](list((model := small_model(number)).parameters()))
        state[name] = {"model": model, "opt": optimizer}
        for _ in range(number):
            step(model, optimizer)
    metric = torchmetrics.SumMetric()
    metric.persistent(True)
    metric.update(number)
    settings = {"rate": number, "model": {"twice": "${rate}", "empty": {}}}
    return state | {
        "metric": metric,
        "omegaconf": OmegaConf.create(settings),
        "config": transformers.GPT2Config(n_layer=number + 1),
        "progress": transformers.TrainerState(global_step=number),
    }


if __name__ == "__main__":
    tc.save(sys.argv[1], released_objects(3))
