"""Every scheduler of timm and of transformers."""

import functools
import importlib.util
import sys

import torch
from sweep.jobs import network, optimizing, plain_step
from transformers import optimization

# The rest of timm needs torchvision, so its __init__.py is not run.
sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
timm_schedulers = importlib.import_module("timm.scheduler")


def metric(number):
    """It improves now and then."""
    return 1.0 - number // 6 / 10


def of_timm(name, **options):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    options |= {"decay_epochs": 4, "decay_milestones": (9, 20), "patience_epochs": 3}
    scheduler, _ = timm_schedulers.create_scheduler_v2(
        optimizer, name, num_epochs=40, plateau_mode="min", **options
    )

    def step(model, optimizer, number):
        plain_step(model, optimizer, number)
        scheduler.step_update(number)
        scheduler.step(number + 1, metric(number))

    return optimizing(model, optimizer, step, scheduler=scheduler)


FURTHER = {
    "cosine_with_min_lr": {"min_lr": 1e-5},
    "cosine_warmup_with_min_lr": {"min_lr": 1e-5},
    "warmup_stable_decay": {"num_decay_steps": 20},
    "reduce_lr_on_plateau": {"patience": 3},
    "greedy": {"patience": 3},
}


def of_transformers(name):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = optimization.get_scheduler(name, optimizer, 5, 40, FURTHER.get(name))

    def step(model, optimizer, number):
        plain_step(model, optimizer, number)
        scheduler.step(*[metric(number)] if "patience" in FURTHER.get(name, ()) else ())

    return optimizing(model, optimizer, step, scheduler=scheduler)


def adafactor():
    model = network()
    optimizer = optimization.Adafactor(model.parameters(), warmup_init=True)
    scheduler = optimization.get_adafactor_schedule(optimizer)

    def step(model, optimizer, number):
        plain_step(model, optimizer, number)
        scheduler.step()

    return optimizing(model, optimizer, step, scheduler=scheduler)


JOBS = {"transformers-adafactor": adafactor}
for _kind in optimization.SchedulerType:
    JOBS[f"transformers-{_kind.value}"] = functools.partial(of_transformers, _kind.value)
for _name in ("cosine", "tanh", "step", "multistep", "plateau", "poly"):
    JOBS[f"timm-{_name}"] = functools.partial(of_timm, _name)
    JOBS[f"timm-{_name}-noise"] = functools.partial(of_timm, _name, noise=0.1, warmup_epochs=5)
