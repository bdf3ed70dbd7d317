"""A model whose answer tells its step, in the three forms that are served."""

import os
import shutil

import torch
from torch import nn

import torchcairn as tc
from helpers import flip_data_bit

INPUT = torch.ones(1, 16)


def model_at(step):
    """Small whole numbers, so that every runtime computes exactly the same."""
    model = nn.Sequential(
        nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2)
    )
    generator = torch.Generator().manual_seed(step)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randint(0, 8, parameter.shape, generator=generator))
    return model.eval()


def answer_at(step):
    return model_at(step)(INPUT).sum().item()


def compile_package(path, *, folds_at_run_time=True):
    program = torch.export.export(model_at(1000), (INPUT,))
    options = {
        "aot_inductor.use_runtime_constant_folding": folds_at_run_time,
        "aot_inductor.compile_wrapper_opt_level": "O0",
    }
    return torch._inductor.aoti_compile_and_package(
        program, package_path=os.fspath(path), inductor_configs=options
    )


def is_damaged(step):
    return step % 10 == 7


def write_steps(run, steps, after_each=lambda step: None):
    """A damaged step is prepared elsewhere, so that it is never seen whole."""
    live = model_at(0)
    with tc.Manager(run, {"model": live}, keep_last=3, background=False) as manager:
        manager.restore()
        for step in steps:
            live.load_state_dict(model_at(step).state_dict())
            if is_damaged(step):
                tc.save(draft := run.parent / "draft", {"model": live})
                flip_data_bit(draft)
                draft.rename(run / str(step))
                after_each(step)
                shutil.rmtree(run / str(step))
            else:
                manager.save(step)
                after_each(step)
