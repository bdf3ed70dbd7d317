"""`overhead`, and the cost of a checkpoint in each library's own logs."""

import time
from dataclasses import replace

import accelerate
import lightning
import pytest
import torch
import transformers

import jobs
from jobs import Job, launch
from torchcairn._api import preparing
from torchcairn.integrations.accelerate import Accelerator
from torchcairn.integrations.lightning import CheckpointIO

KEYS = {
    f"checkpoint/{it}"
    for it in ("step", "stall_seconds", "durable_seconds", "bytes_written", "bytes_shared")
}
NEVER = 10**6


class Tracker(accelerate.tracking.GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        super().__init__()
        self.entries = []

    def log(self, values, step=None, **_):
        self.entries.append(values)


class Logger(lightning.pytorch.loggers.logger.DummyLogger):
    def __init__(self, entries):
        super().__init__()
        self.log_metrics = lambda metrics, step=None: entries.append(metrics)


def by_transformers(job, heard):
    class Until(transformers.TrainerCallback):
        def on_step_end(self, _, state, control, **__):
            control.should_training_stop = len(heard) >= 3

        def on_log(self, *_, logs, **__):
            entries.append(dict(logs))

    entries = []
    trainer = jobs.trainer_for(replace(job, steps=NEVER), save_strategy="no", logging_steps=1)
    trainer.add_callback(Until())
    trainer.train()
    assert not any(it.keys() & KEYS for it in trainer.state.log_history)
    return entries


def by_accelerate(job, heard):
    project = accelerate.utils.ProjectConfiguration(
        str(job.directory), automatic_checkpoint_naming=True, total_limit=2
    )
    accelerator = Accelerator(cpu=True, project_config=project, log_with=(tracker := Tracker()))
    accelerator.checkpoint_options = job.options
    accelerator.init_trackers("run")
    accelerator.prepare(torch.nn.Linear(2, 2))
    while len(heard) < 3:
        time.sleep(0.002)
        accelerator.save_state_if_due()
        accelerator.log({"loss": 1.0})
    accelerator.end_training()
    return tracker.entries


def by_lightning(job, heard):
    class Until(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = len(heard) >= 3

    keeper = lightning.pytorch.callbacks.ModelCheckpoint(job.directory, every_n_train_steps=NEVER)
    trainer = lightning.Trainer(
        max_epochs=1,
        callbacks=[keeper, Until()],
        plugins=CheckpointIO(**job.options),
        logger=Logger(entries := []),
        **jobs.QUIET,
    )
    trainer.fit(jobs.Tuner(replace(job, every=NEVER)))
    assert (job.directory / "last.ckpt").is_file()
    return entries


def train(job, by_library):
    heard = []
    options = {"overhead": 0.5, "on_commit": heard.append}
    return heard, by_library(replace(job, options=options), heard)


@pytest.mark.parametrize("by_library", [by_transformers, by_accelerate, by_lightning])
def test_it_saves_with_no_interval_and_logs_the_cost(tmp_path, by_library):
    heard, entries = launch(1, train, Job(tmp_path), by_library)
    logged = [it for it in entries if it.keys() >= KEYS]
    steps = [it["checkpoint/step"] for it in logged]
    assert len(steps) >= 2
    assert steps == [it.step for it in heard][: len(steps)]
    assert all(it["checkpoint/bytes_written"] > 0 for it in logged)


def preparations(job, by_library):
    """For each time that the run is told to get memory, the number of things that need some."""
    counts, with_state = [], preparing.with_state

    def note(use, bulk, **options):
        counts.append(sum(it is not None for it in bulk.values()))
        return with_state(use, bulk, **options)

    preparing.with_state = note
    train(job, by_library)
    return counts


@pytest.mark.parametrize("by_library", [by_transformers, by_accelerate, by_lightning])
def test_the_first_snapshot_is_prepared_once(tmp_path, by_library):
    assert sum(map(bool, launch(1, preparations, Job(tmp_path), by_library))) == 1


def by_overhead(job):
    return jobs.with_transformers(replace(job, options={"overhead": 0.5}))


def test_ranks_resume_exactly_from_such_a_step(tmp_path):
    unbroken = launch(2, jobs.with_transformers, Job(tmp_path / "unbroken", stock=True))
    job = Job(tmp_path / "run", every=NEVER)
    launch(2, by_overhead, replace(job, stop_at=4))
    assert jobs.names(job.directory)
    assert launch(2, by_overhead, replace(job, resume=True)) == unbroken
