"""torchtitan's own checkpoint manager under FSDP2, with PyTorch's DCP and with the drop-in."""

from dataclasses import replace

import pytest
import torch
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer import dcp as titan

import jobs
import torchcairn as tc
from jobs import Job, launch, names
from torchcairn.integrations import dcp


class Slots:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters())

    def state_dict(self):
        return get_optimizer_state_dict(self.model, self.optimizer)

    def load_state_dict(self, state):
        set_optimizer_state_dict(self.model, self.optimizer, state)


def train(job, mode):
    if not job.stock:
        titan.dcp = dcp
    model, progress = fully_shard(jobs.language_model(job).eval()), jobs.Progress()
    slots = Slots(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(slots.optimizer, 0.9)
    config = titan.CheckpointManager.Config(
        interval=2, keep_latest_k=2, async_mode=mode, last_save_model_only=False
    )
    manager = titan.CheckpointManager(
        config,
        model_parts=[model],
        optimizers=slots,
        lr_schedulers=scheduler,
        ema=None,
        extra_states={"train_state": progress},
        sd_adapter=None,
        base_folder=str(job.directory),
    )
    assert manager.load() == job.resume
    while progress.step < (job.stop_at or job.steps):
        jobs.loss_of(model, progress.step).backward()
        slots.optimizer.step()
        slots.optimizer.zero_grad()
        scheduler.step()
        progress.step += 1
        manager.save(progress.step, last_step=progress.step == (job.stop_at or job.steps))
    manager.close()
    return jobs.digest(model)


@pytest.mark.parametrize("mode", ["disabled", "async"])
def test_it_is_as_with_the_library_alone(tmp_path, mode):
    alone = Job(tmp_path / "alone", steps=8, stock=True)
    unbroken = launch(2, train, alone, mode)
    job = replace(alone, directory=tmp_path / "ours")
    launch(2, train, replace(job, stop_at=2), mode)
    launch(2, train, replace(job, stop_at=4, resume=True, stock=False), mode)
    assert launch(2, train, replace(job, resume=True, stock=False), mode) == unbroken
    assert names(job.directory / "checkpoint") == names(alone.directory / "checkpoint")


def test_what_it_has_saved_itself_opens_as_a_model(tmp_path):
    job = Job(tmp_path, steps=2, stock=True)
    trained = launch(2, train, job, "disabled")
    model = jobs.language_model(job)
    model.load_state_dict(tc.load_inference(tmp_path / "checkpoint/step-2"))
    assert jobs.digest(model) == trained
