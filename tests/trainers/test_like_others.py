"""Libraries that build on the trainers, with and without torchcairn."""

import contextlib
import json
import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import transformers
from lightning.pytorch.cli import LightningCLI

import jobs
import test_like_accelerate
import test_like_transformers
from comparison import compare
from torchcairn.integrations.accelerate import Accelerator
from torchcairn.integrations.transformers import TrainerMixin

PROMPTS = ["a b", "c d", "e f", "b a", "d c", "f e", "a c", "b d"]
ANSWERS = {"chosen": [" a"] * 8, "rejected": [" b c"] * 8}
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_target": 100.0, "entropy_coef_delta": 0.1}
# The name of the trainer, its data and its arguments.
TRL = {
    "SFT": ({"text": PROMPTS}, {}),
    "DPO": ({"prompt": PROMPTS, **ANSWERS}, {}),
    "GRPO": ({"prompt": PROMPTS}, {"num_generations": 2, "max_completion_length": 3}),
}


def tokenizer():
    import tokenizers  # noqa: PLC0415 - These are slow to import, and ranks do without them.

    vocabulary = {word: i for i, word in enumerate(["pad", "end", *"abcdef", *map(str, range(56))])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="pad", eos_token="end"
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRL)
def test_trl(tmp_path, name):
    import datasets  # noqa: PLC0415
    import trl  # noqa: PLC0415

    stock, config = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
    ours, (columns, changes) = type("Ours", (TrainerMixin, stock), {}), TRL[name]
    changes = changes | {key: it for key, it in ADAPTIVE.items() if hasattr(config, key)}

    def live(life):
        usual = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2, "bf16": False}
        quiet = {
            "report_to": [],
            "disable_tqdm": True,
            "use_cpu": True,
            "gradient_checkpointing": False,
        }
        more = {"ref_model": jobs.language_model()} if name == "DPO" else {}
        if name == "GRPO":
            more["reward_funcs"] = lambda completions, **_: [float(len(it)) for it in completions]
        trainer = (stock if life.is_stock else ours)(
            model=jobs.language_model(jobs.Job(tmp_path, resume=life.resume)),
            args=config(str(life.directory / "out"), **usual | quiet | changes, learning_rate=1e-3),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tokenizer(),
            callbacks=[jobs.StopAfter(life.stop_at)],
            **more,
        )
        with contextlib.redirect_stdout(None):
            trainer.train(life.resume)
        return (jobs.digest(trainer.model), getattr(trainer, "entropy_coef", None)), None

    def same_files(ours, stock):
        if stock.name != "trainer_state.json":  # It has times.
            test_like_transformers.same_files(ours, stock)

    compare(tmp_path, live, stop_at=2, same_files=same_files)


def test_the_hooks_of_diffusers_scripts(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"block_out_channels": (4,), "norm_num_groups": 2, "layers_per_block": 1}
    sizes |= {"sample_size": 4, "in_channels": 1, "out_channels": 1}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}

    def live(life):
        life.seed()
        accelerator = (accelerate.Accelerator if life.is_stock else Accelerator)(cpu=True)
        unet = diffusers.UNet2DModel(**sizes, **blocks, add_attention=False)
        average = diffusers.EMAModel(
            unet.parameters(), model_cls=type(unet), model_config=unet.config
        )

        def save(models, weights, folder):
            average.save_pretrained(Path(folder, "unet_ema"))
            models[0].save_pretrained(Path(folder, "unet"))
            weights.pop()

        def load(models, folder):
            average.load_state_dict(
                average.from_pretrained(Path(folder, "unet_ema"), type(unet)).state_dict()
            )
            models.pop().load_state_dict(
                unet.from_pretrained(folder, subfolder="unet").state_dict()
            )

        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)
        unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters()))
        if life.resume:
            accelerator.load_state(life.directory / "checkpoint-2")
        for step in range(3 if life.resume else 1, 5):
            accelerator.backward(unet(torch.randn(2, 1, 4, 4), step).sample.square().mean())
            optimizer.step()
            optimizer.zero_grad()
            average.step(unet.parameters())
            accelerator.save_state(life.directory / f"checkpoint-{step}")
            getattr(accelerator, "wait_for_checkpoint", int)()
            if step == life.stop_at:
                raise jobs.Interrupted
        return (jobs.digest(unet), [it.sum().item() for it in average.shadow_params]), None

    def same_files(ours, stock):
        if stock.suffix == ".json":
            assert json.loads(ours.read_text()) == json.loads(stock.read_text())
        else:
            test_like_accelerate.same_files(ours, stock)

    compare(tmp_path, live, stop_at=2, same_files=same_files)


class Sized(lightning.LightningModule):
    def __init__(self, width: int = 1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, width)

    def training_step(self, _):
        return self.layer(torch.ones(1)).sum()

    def train_dataloader(self):
        return range(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@pytest.mark.filterwarnings("ignore")
def test_lightning_s_command_line_takes_the_hyperparameters_from_a_checkpoint(
    tmp_path, monkeypatch
):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr(sys, "argv", ["train"])

    def fit(*arguments):
        plugin = "--trainer.plugins=torchcairn.integrations.lightning.CheckpointIO"
        usual = [
            "fit",
            plugin,
            f"--trainer.default_root_dir={tmp_path}",
            "--trainer.accelerator=cpu",
        ]
        return LightningCLI(Sized, args=[*usual, *arguments])

    best = fit(
        "--model.width=3", "--trainer.max_epochs=1"
    ).trainer.checkpoint_callback.best_model_path
    resumed = fit(f"--ckpt_path={best}", "--trainer.max_epochs=2")
    assert (resumed.model.layer.out_features, resumed.trainer.global_step) == (3, 2)
