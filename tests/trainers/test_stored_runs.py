"""The runs in tests/data/trainers/ go on as if they had never stopped.

Run this file with a release's package and a directory, to make that release's samples.
"""

import shutil
import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import transformers

from torchcairn.integrations.accelerate import Accelerator
from torchcairn.integrations.lightning import CheckpointIO, load_from_checkpoint
from torchcairn.integrations.transformers import Trainer

STORED = Path(__file__).parents[1] / "data" / "trainers"
RELEASES = ["0.2.0", "0.3.0"]
INPUTS = torch.arange(6.0).reshape(1, 2, 3)


class Net(lightning.LightningModule):
    def __init__(self, start: float, noise: float):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.full((3, 2), start).t())

    def forward(self, inputs):
        noisy = inputs + self.hparams.noise * torch.randn(())
        return {"loss": (self.weight - noisy).square().sum()}

    def training_step(self, batch):
        return self(batch)["loss"]

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def with_transformers(directory, net, steps, resume):
    usual = {"save_steps": 2, "lr_scheduler_type": "constant", "learning_rate": 0.5}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(directory, max_steps=steps, **usual, **quiet)
    Trainer(net, arguments, train_dataset=[{"inputs": INPUTS[0]}]).train(resume)


def with_accelerate(directory, net, steps, resume):
    project = accelerate.utils.ProjectConfiguration(directory, automatic_checkpoint_naming=True)
    accelerator = Accelerator(cpu=True, project_config=project)
    (optimizer,), (scheduler,) = net.configure_optimizers()
    net, optimizer, scheduler = accelerator.prepare(net, optimizer, scheduler)
    if resume:
        accelerator.load_state()
    while scheduler.scheduler.last_epoch < steps:
        accelerator.backward(net(INPUTS)["loss"])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    accelerator.save_state()
    accelerator.end_training()


def with_lightning(directory, net, steps, resume):
    net.hparams.noise = 0.0  # Release 0.2.0 kept no generators for it.
    keeper = lightning.pytorch.callbacks.ModelCheckpoint(directory, save_last=True, save_top_k=0)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(
        plugins=CheckpointIO(), callbacks=keeper, max_epochs=steps, accelerator="cpu", **quiet
    )
    trainer.fit(net, INPUTS, ckpt_path="last" if resume else None)


LIBRARIES = {
    "transformers": with_transformers,
    "accelerate": with_accelerate,
    "lightning": with_lightning,
}


def weights_after(library, directory, steps, resume=False):
    torch.manual_seed(resume)
    net = Net(start=7.0 if resume else 1.0, noise=1.0)
    LIBRARIES[library](str(directory), net, steps, resume)
    return net.weight


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("release", RELEASES)
def test_a_stored_run_goes_on(tmp_path, release, library):
    stored = shutil.copytree(STORED / release / library, tmp_path / "stored")
    # Its first steps were computed on another processor.
    torch.testing.assert_close(
        weights_after(library, stored, 4, resume=True),
        weights_after(library, tmp_path / "unbroken", 4),
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("release", RELEASES)
def test_lightning_s_stored_checkpoint_gives_its_module(tmp_path, release):
    net = load_from_checkpoint(Net, STORED / release / "lightning/last.ckpt")
    assert dict(net.hparams) == {"start": 1.0, "noise": 0.0}
    torch.testing.assert_close(net.weight, weights_after("lightning", tmp_path, 2))


if __name__ == "__main__":
    for name in LIBRARIES:
        weights_after(name, Path(sys.argv[1], name), 2)
