"""transformers, Accelerate and Lightning under ZeRO."""

import os
import signal
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import accelerate
import deepspeed
import lightning
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

import torchcairn as tc
from engines import Job, batch_at, config_of, join_ranks, new_llama
from ranks import record_warnings, run_ranks
from torchcairn.integrations.accelerate import Accelerator
from torchcairn.integrations.lightning import CheckpointIO
from torchcairn.integrations.transformers import Trainer


@dataclass
class Run:
    folder: Path
    stage: int
    stock: bool = False
    resume: bool = False
    stop_at: int = 6
    dies_in: str = ""
    has_adapter: bool = False
    gathers: bool = False

    def model(self):
        torch.manual_seed(0)
        model = new_llama(attention_dropout=0.1, tie_word_embeddings=True)
        return peft.get_peft_model(model, peft.LoraConfig(r=3)) if self.has_adapter else model


def seen(engine):
    job = Job(engine.zero_optimization_stage())
    job.module, job.optimizer = engine.module, engine.optimizer
    return job.seen()


def seen_of(trainer):
    if trainer.is_deepspeed_enabled:
        return seen(trainer.model_wrapped)
    job = Job("plain")
    job.module, job.optimizer = trainer.model, trainer.optimizer
    return job.seen(), trainer.lr_scheduler.last_epoch


def die_during(step):
    processes = [None] * dist.get_world_size()
    dist.all_gather_object(processes, os.getpid())

    def watch():
        while not any(step.glob("*-0-0.*")):
            time.sleep(0.0005)
        for process in reversed(processes):
            os.kill(process, signal.SIGKILL)

    if dist.get_rank() == 0:
        threading.Thread(target=watch, daemon=True).start()


def with_transformers(_, run):
    class Watcher(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            states.append(run.resume and seen_of(trainer))

        def on_step_end(self, _, state, control, **__):
            control.should_training_stop = state.global_step >= run.stop_at

    join_ranks()
    warnings, states = record_warnings(), []
    if run.dies_in:
        die_during(run.folder / run.dies_in)
    config = config_of(run.stage, "bf16", stage3_gather_16bit_weights_on_model_save=run.gathers)
    arguments = transformers.TrainingArguments(
        run.folder,
        max_steps=6,
        save_steps=2,
        save_total_limit=2,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        bf16=True,
        use_cpu=True,
        deepspeed=config | {"gradient_clipping": 1.0} if run.stage else None,
        report_to=[],
        disable_tqdm=True,
    )
    samples = [dict.fromkeys(("input_ids", "labels"), batch_at(it)[0]) for it in range(36)]
    cls = transformers.Trainer if run.stock else Trainer
    trainer = cls(run.model(), arguments, train_dataset=samples, callbacks=[Watcher()])
    trainer.train(run.resume)
    assert trainer.is_deepspeed_enabled == bool(run.stage)
    assert not [it for it in warnings() if "without torchcairn" in it]
    return states[0], seen_of(trainer)


def with_accelerate(rank, run):
    join_ranks()
    accelerate.PartialState(cpu=True)  # An Accelerator that is told so leaves DeepSpeed out.
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config_of(run.stage, "bf16"))
    accelerator = (accelerate.Accelerator if run.stock else Accelerator)(deepspeed_plugin=plugin)
    model = run.model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if run.resume:
        accelerator.load_state(run.folder / "saved")
    arrived = run.resume and seen(model)
    for step in range(model.global_steps, run.stop_at):
        tokens = batch_at(10 * step + rank)
        accelerator.backward(model(tokens, labels=tokens).loss)
    accelerator.save_state(run.folder / "saved")
    if not run.stock:
        accelerator.wait_for_checkpoint()
    return arrived, seen(model)


class OnCpu(DeepSpeedStrategy):
    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        deepspeed.init_distributed("gloo")

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        """Lightning gives DeepSpeed the index of the device, and a CPU has none."""
        return deepspeed.initialize(
            config=self.config, model=model, optimizer=optimizer, lr_scheduler=lr_scheduler
        )[:2]


class Module(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.model, self.resumes, self.arrived = run.model(), run.resume, False

    def on_train_start(self):
        self.arrived = self.resumes and seen(self.trainer.strategy.model)

    def training_step(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def with_lightning(_, run):
    join_ranks()
    os.environ |= {"TORCHELASTIC_RUN_ID": "0", "GROUP_RANK": "0"}
    keeper = lightning.pytorch.callbacks.ModelCheckpoint(
        run.folder, "{step}", every_n_train_steps=2
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=OnCpu(config=config_of(run.stage) | {"zero_allow_untested_optimizer": True}),
        plugins=[] if run.stock else [CheckpointIO()],
        callbacks=[keeper],
        max_steps=run.stop_at,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module(run)
    loader = torch.utils.data.DataLoader([batch_at(it)[0] for it in range(36)], 2)
    trainer.fit(module, loader, ckpt_path=run.folder / "step=4.ckpt" if run.resume else None)
    return module.arrived, seen(trainer.strategy.model)


LIBRARIES = {
    "transformers": (with_transformers, "checkpoint-4"),
    "accelerate": (with_accelerate, "saved"),
    "lightning": (with_lightning, "step=4.ckpt"),
}


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_run_goes_on_exactly_and_at_any_size(tmp_path, library, stage):
    train, step = LIBRARIES[library]
    unbroken = run_ranks(2, train, Run(tmp_path / "unbroken", stage, stock=True))[0][1]
    run = Run(tmp_path / "ours", stage, stop_at=4)
    stopped = run_ranks(2, train, run)[0][1]
    assert tc.standing(run.folder / step) == "committed"
    assert run_ranks(2, train, replace(run, resume=True, stop_at=6))[0] == (stopped, unbroken)

    run = Run(tmp_path / "theirs", stage, stock=True, stop_at=4)
    assert run_ranks(2, train, run)[0][1] == stopped
    taken_over = replace(run, stock=False, resume=True, stop_at=5, stage=5 - stage)
    assert run_ranks(3, train, taken_over)[0][0] == stopped


@pytest.mark.parametrize(("stage", "has_adapter"), [(3, False), (3, True), (2, True)])
def test_a_trainer_that_is_killed_in_a_save_ends_like_an_unbroken_one(tmp_path, stage, has_adapter):
    run = Run(tmp_path / "unbroken", stage, stock=True, has_adapter=has_adapter)
    unbroken = run_ranks(2, with_transformers, run)[0][1]
    run = replace(run, folder=tmp_path / "killed", stock=False)
    run_ranks(2, with_transformers, replace(run, dies_in="checkpoint-4"), dying=range(2))
    assert tc.standing(run.folder / "checkpoint-4") == "unfinished"
    assert run_ranks(2, with_transformers, replace(run, resume=True))[0][1] == unbroken

    tc.export(run.folder / "checkpoint-6", tmp_path / "export")
    if has_adapter:
        model = peft.PeftModel.from_pretrained(
            replace(run, has_adapter=False).model(), tmp_path / "export"
        )
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "export", dtype=torch.float32
        )
    trained = {name: it[0] for name, it in unbroken.items() if len(it) == 3}
    assert {
        name: it.tolist() for name, it in model.named_parameters() if name in trained
    } == trained


@pytest.mark.parametrize(("stage", "has_adapter"), [(2, False), (3, False), (3, True)])
def test_a_step_has_the_weights_that_the_library_would_write(tmp_path, stage, has_adapter):
    run = Run(tmp_path, stage, stop_at=2, has_adapter=has_adapter, gathers=not has_adapter)
    trained = run_ranks(2, with_transformers, run)[0][1]
    if has_adapter:
        base = replace(run, has_adapter=False).model()
        model = peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-2")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    for name, it in model.named_parameters():
        assert torch.equal(it.bfloat16(), torch.tensor(trained[name][0]).bfloat16())
    assert run_ranks(2, with_transformers, replace(run, resume=True, stop_at=3))[0][0] == trained


def test_a_run_of_deepspeed_goes_on_without_it(tmp_path):
    stopped = run_ranks(2, with_transformers, Run(tmp_path, 3, stock=True, stop_at=2))[0][1]
    arrived = run_ranks(2, with_transformers, Run(tmp_path, 0, resume=True, stop_at=3))[0][0]
    assert arrived == (stopped, 2)
