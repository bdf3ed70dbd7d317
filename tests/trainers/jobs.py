"""One fine-tuning, written for each library as its users would, with or without torchcairn."""

import contextlib
import hashlib
import os
import signal
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock_dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import torchcairn as tc
from ranks import CONTEXT, run_ranks
from torchcairn.integrations import dcp
from torchcairn.integrations.accelerate import Accelerator
from torchcairn.integrations.lightning import CheckpointIO, ModelParallelStrategy
from torchcairn.integrations.transformers import Trainer

CONTEXT.set_forkserver_preload(["jobs", "peft", "pytest"])
# Those releases have faults of their own, which the tests name where they matter.
IS_OLDEST = transformers.__version__.startswith("4.")
DEVICE = "cuda" if os.environ.get("TORCHCAIRN_TEST_DEVICE") == "cuda" else "cpu"
GENERATOR = torch.cuda if DEVICE == "cuda" else torch


@dataclass(frozen=True)
class Job:
    directory: Path
    steps: int = 6
    every: int = 2
    stop_at: int | None = None  # It ends early, just after this step's checkpoint.
    kill_in: str | None = None  # A pattern for the checkpoint in whose writing all ranks die.
    resume: bool = False
    stock: bool = False
    sharded: bool = False
    relies_on_generators: bool = False
    answers_signals: bool = False  # For Accelerate, whose loop is the user's.
    begins_at: int = 0  # The number of its next checkpoint, which Accelerate alone forgets.
    save_last: bool | str = "link"  # For Lightning.
    width: int = 8
    pretrained: str | None = None
    options: dict = field(default_factory=dict)  # For torchcairn.


class Interrupted(Exception):  # noqa: N818
    pass


def language_model(job=None):
    """A resumed run starts from other weights and generators, so that nothing agrees by luck."""
    is_resumed = job is not None and job.resume
    torch.manual_seed(is_resumed)
    if job is not None and job.pretrained:
        model = transformers.AutoModelForCausalLM.from_pretrained(job.pretrained)
    else:
        sizes = {
            "n_embd": job.width if job else 8,
            "n_layer": 1,
            "n_head": 2,
            "n_positions": 16,
            "vocab_size": 64,
        }
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        )
    torch.manual_seed(100 * is_resumed + rank())
    return model.train()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


def tokens(*seeds):
    return torch.randint(64, (16,), generator=torch.Generator().manual_seed(hash(seeds) % 2**31))


def samples(count):
    return [{"input_ids": tokens(i), "labels": tokens(i)} for i in range(count)]


def loss_of(model, step):
    batch = tokens(step, rank())[None].to(DEVICE)
    return model(input_ids=batch, labels=batch).loss


def digest(model):
    """Of the weights, however they are sharded."""
    hasher = hashlib.sha256()
    for weight in model.state_dict().values():
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        hasher.update(whole.cpu().contiguous().numpy())
    return hasher.hexdigest()


def shard_with(accelerator):
    """Accelerate turns FSDP on only for accelerators, though its code works on the CPU."""
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type="SHARDED_STATE_DICT",
    )
    accelerator.state.fsdp_plugin = plugin
    for state in (accelerator.state, accelerate.PartialState()):
        state.distributed_type = accelerate.DistributedType.FSDP


def training_arguments(job, **changes):
    usual = {"max_steps": job.steps, "save_steps": job.every, "save_total_limit": 2}
    usual |= {"per_device_train_batch_size": 1, "learning_rate": 1e-3, "warmup_steps": 2}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": DEVICE == "cpu"}
    return transformers.TrainingArguments(str(job.directory), **usual | quiet | changes)


class StopAfter(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            raise Interrupted


def trainer_for(job, model=None, cls=Trainer, **changes):
    cls = transformers.Trainer if job.stock else cls
    trainer = cls(
        model or language_model(job),
        training_arguments(job, **changes),
        train_dataset=samples(5 * size()),
        eval_dataset=samples(2),
        callbacks=[StopAfter(job.stop_at)],
    )
    trainer.checkpoint_options = job.options
    if job.sharded:
        shard_with(trainer.accelerator)
        trainer.is_fsdp_enabled = True
    return trainer


def train(trainer, resume=False):
    with contextlib.suppress(Interrupted):
        trainer.train(resume)
    return digest(trainer.model)


def with_transformers(job):
    trainer = trainer_for(job)
    if job.pretrained:
        trainer.processing_class = transformers.AutoTokenizer.from_pretrained(job.pretrained)
    return train(trainer, job.resume)


class Progress:
    def __init__(self):
        self.step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def with_accelerate(job):
    project = accelerate.utils.ProjectConfiguration(
        str(job.directory), automatic_checkpoint_naming=True, total_limit=2, iteration=job.begins_at
    )
    cls = accelerate.Accelerator if job.stock else Accelerator
    accelerator = cls(cpu=DEVICE == "cpu", project_config=project)
    accelerator.checkpoint_options = job.options
    if job.sharded:
        shard_with(accelerator)
    model, progress = language_model(job), Progress()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    accelerator.register_for_checkpointing(progress)
    if job.resume:
        accelerator.load_state()
    while progress.step < (job.stop_at or job.steps):
        accelerator.backward(loss_of(model, progress.step))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        progress.step += 1
        if progress.step % job.every == 0:
            accelerator.save_state()
        if job.answers_signals:
            accelerator.save_state_if_due()
    result = digest(model)
    accelerator.end_training()
    return result


class Tuner(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.model, self.job = language_model(job), job

    def configure_model(self):
        if self.job.sharded:
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def training_step(self, _):
        if not self.job.relies_on_generators:  # Lightning alone saves none.
            torch.manual_seed(10 * self.global_step + rank())
        return loss_of(self.model, self.global_step)

    def train_dataloader(self):
        return range(self.job.every)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": DEVICE}


def with_lightning(job):
    mesh = {"data_parallel_size": size(), "tensor_parallel_size": 1}
    set_up = {"strategy": "ddp" if size() > 1 else "auto"}
    if job.sharded and job.stock:
        set_up["strategy"] = lightning.pytorch.strategies.ModelParallelStrategy(**mesh)
    elif job.sharded:
        set_up["strategy"] = ModelParallelStrategy(**mesh, checkpoint_options=job.options)
    elif not job.stock:
        set_up["plugins"] = CheckpointIO(**job.options)
    trainer = lightning.Trainer(
        max_epochs=(job.stop_at or job.steps) // job.every,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(
            job.directory, save_last=job.save_last
        ),
        devices=size(),
        logger=False,
        **set_up | QUIET,
    )
    module = Tuner(job)
    trainer.fit(module, ckpt_path="last" if job.resume else None)
    return digest(module.model)


class ModelAndOptimizer:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters())

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, f"rng{rank()}": GENERATOR.get_rng_state()}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        GENERATOR.set_rng_state(state[f"rng{rank()}"])


def with_dcp(job, blocks_if_stock=False):
    library, model = stock_dcp if job.stock else dcp, language_model(job).to(DEVICE)
    if job.sharded:
        fully_shard(model)
    elif size() > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    state, saving = {"app": ModelAndOptimizer(model), "step": 0}, None
    if job.resume:
        finished = [it.parent for it in job.directory.glob("step-*/.metadata")]
        library.load(state, checkpoint_id=max(finished, key=lambda it: int(it.name[5:])))
    while state["step"] < (job.stop_at or job.steps):
        loss_of(model, state["step"]).backward()
        state["app"].optimizer.step()
        state["app"].optimizer.zero_grad()
        state["step"] += 1
        if state["step"] % job.every == 0:
            if saving:
                saving.result()
            path = job.directory / f"step-{state['step']}"
            if job.stock and blocks_if_stock:
                library.save(state, checkpoint_id=path)
            else:
                saving = library.async_save(state, checkpoint_id=path)
    if saving:
        saving.result()
    return digest(model)


def kill_all_during(job):
    """Waits until the checkpoint has data."""
    processes = [None] * size()
    dist.all_gather_object(processes, os.getpid())

    def is_drafting():
        """Lightning's file has no name until it is whole, and comes after the first's link."""
        return (job.directory / "last.ckpt").exists() and any(job.directory.glob(".torchcairn-d*"))

    def watch():
        while not any(job.directory.glob(f"{job.kill_in}/*-0-0.*")) and not is_drafting():
            time.sleep(0.005)
        for process in reversed(processes):
            os.kill(process, signal.SIGKILL)

    if rank() == 0:
        threading.Thread(target=watch, daemon=True).start()


def as_launched(own_rank, function, job, *arguments):
    """Sets what torchrun would."""
    numbers = {"RANK": own_rank, "LOCAL_RANK": own_rank, "WORLD_SIZE": size(), "GROUP_RANK": 0}
    numbers |= {"LOCAL_WORLD_SIZE": size(), "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    if job.kill_in:
        kill_all_during(job)
    if size() > 1:
        os.environ.update({name: str(it) for name, it in numbers.items()}, TORCHELASTIC_RUN_ID="0")
    elif not job.sharded:
        dist.destroy_process_group()
    return function(job, *arguments)


def launch(ranks, function, job, *arguments):
    """Runs function(job, *arguments) in new processes, and returns rank 0's result."""
    dying = range(ranks) if job.kill_in else ()
    return run_ranks(ranks, as_launched, function, job, *arguments, dying=dying)[0]


def tear(checkpoint):
    """Makes it what a kill just before its commit would have left."""
    (data, *_) = checkpoint.glob("*-0-0.*")
    save_id = data.name.split("-")[0]
    (checkpoint / "manifest.pb").rename(checkpoint / f"{save_id}.pending")
    for file in checkpoint.iterdir():
        if not file.name.startswith(save_id):
            tc.remove(file, everything=True)


def names(directory):
    return sorted(it.name for it in Path(directory).iterdir())
