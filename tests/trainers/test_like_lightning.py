"""Set-ups of Lightning's Trainer, with and without torchcairn."""

import argparse
import contextlib
import enum
import inspect
from dataclasses import dataclass, field
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import jobs
import torchcairn as tc
from comparison import Augmented, Stream, assert_same_contents, compare
from torchcairn.integrations.lightning import CheckpointIO

TRUSTING = (
    {"weights_only": False}
    if "weights_only" in inspect.signature(lightning.Trainer.fit).parameters
    else {}
)


class Colour(enum.Enum):
    RED = 1


class Net(lightning.LightningModule):
    def __init__(self, dropout=0.0, extra=None, fused=False):
        super().__init__()
        self.save_hyperparameters(logger=False)
        torch.manual_seed(0)
        self.conv = torch.nn.Conv2d(4, 3, 2).to(memory_format=torch.channels_last)
        self.norm, self.dropout = torch.nn.BatchNorm1d(3), torch.nn.Dropout(dropout)
        self.stop_at = None

    def loss(self, batch):
        images = sum(it["input_ids"] for it in (batch if isinstance(batch, list) else [batch]))
        features = self.conv(self.dropout(images.view(-1, 4, 2, 2) / 64)).flatten(1)
        return (self.norm(features) - features.sin()).square().mean()

    def training_step(self, batch):
        if self.global_step == self.stop_at:
            raise jobs.Interrupted
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("score", self.loss(batch), batch_size=2)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, fused=self.hparams.fused)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Uploader(lightning.pytorch.loggers.Logger):
    name, version = "uploader", 0

    def __init__(self):
        super().__init__()
        self.heard = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        pass

    def after_save_checkpoint(self, callback):
        best = Path(callback.best_model_path)
        self.heard.append((best.name, torch.load(best, weights_only=False)["global_step"]))


def shuffled(**options):
    return lambda: DataLoader(Augmented(), 2, shuffle=True, **options)


def with_state():
    return StatefulDataLoader(Augmented(), 2, shuffle=True)


@dataclass
class Scenario:
    keeping: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    trainer: dict = field(default_factory=dict)
    data: object = lambda: DataLoader(jobs.samples(10), 2)
    validates: bool = False
    uploads: bool = False
    stop_at: int = 5
    closes_gap: bool = False


BY_STEPS = {"every_n_train_steps": 2}
DROPPING = {"dropout": 0.3}
SCENARIOS = {
    "by epochs": Scenario(),
    "last as a link": Scenario({"save_last": "link"}),
    "the best two": Scenario({"monitor": "score", "save_top_k": 2}, validates=True),
    "one name with versions": Scenario(
        {"filename": "same", "monitor": "score", "save_top_k": 2}, validates=True
    ),
    "in folders": Scenario({"filename": "{epoch}/model", "save_top_k": -1}),
    "a logger that uploads": Scenario(uploads=True),
    "fused": Scenario(model={"fused": True}),
    "any hyperparameters": Scenario(model={"extra": [Colour.RED, argparse.Namespace(a=slice(1))]}),
    "dropout": Scenario(model=DROPPING, validates=True, closes_gap=True),
    "shuffling": Scenario(data=shuffled(), closes_gap=True),
    "inside an epoch": Scenario(BY_STEPS, DROPPING, data=shuffled(), stop_at=8, closes_gap=True),
    "at the last batch": Scenario(
        {"every_n_train_steps": 5}, DROPPING, data=shuffled(), validates=True, closes_gap=True
    ),
    "validating inside an epoch": Scenario(
        {"monitor": "score"},
        DROPPING,
        {"val_check_interval": 2},
        shuffled(),
        validates=True,
        stop_at=2,
        closes_gap=True,
    ),
    "accumulating": Scenario(
        BY_STEPS, DROPPING, {"accumulate_grad_batches": 2}, shuffled(), stop_at=4, closes_gap=True
    ),
    "fewer batches": Scenario(
        trainer={"limit_train_batches": 3}, data=shuffled(), stop_at=3, closes_gap=True
    ),
    "a generator of its own": Scenario(
        BY_STEPS,
        data=lambda: shuffled(generator=torch.Generator().manual_seed(1))(),  # noqa: PLW0108
        stop_at=8,
        closes_gap=True,
    ),
    "workers": Scenario(BY_STEPS, data=shuffled(num_workers=3), stop_at=4, closes_gap=True),
    "lasting workers": Scenario(
        data=shuffled(num_workers=2, persistent_workers=True), closes_gap=True
    ),
    "lasting workers inside an epoch": Scenario(
        BY_STEPS, data=shuffled(num_workers=2, persistent_workers=True), stop_at=8, closes_gap=True
    ),
    "two loaders": Scenario(
        BY_STEPS, data=lambda: [shuffled()(), shuffled()()], stop_at=8, closes_gap=True
    ),
    "two loaders by epochs": Scenario(data=lambda: [shuffled()(), shuffled()()], closes_gap=True),
    "loaders that are made again": Scenario(
        trainer={"reload_dataloaders_every_n_epochs": 1}, data=shuffled(), closes_gap=True
    ),
    "a shuffling loader with a state": Scenario(
        BY_STEPS, data=with_state, stop_at=8, closes_gap=True
    ),
    "the same by epochs": Scenario(data=with_state, closes_gap=True),
    "the same at the last batch": Scenario(
        {"every_n_train_steps": 5}, data=with_state, closes_gap=True
    ),
    "a stream": Scenario(
        BY_STEPS, DROPPING, data=lambda: DataLoader(Stream(10), 2), stop_at=2, closes_gap=True
    ),
    "a loader with a state": Scenario(
        BY_STEPS, data=lambda: StatefulDataLoader(jobs.samples(10), 2), stop_at=2
    ),
}


def same_files(ours, stock):
    if stock.is_file():
        assert ours.is_symlink() == stock.is_symlink()
        ours, stock = (torch.load(it, weights_only=False) for it in (ours, stock))
        del ours["torchcairn"], ours["callbacks"], stock["callbacks"]  # The last two have paths.
        assert_same_contents(ours, stock)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SCENARIOS)
def test_it_is_as_with_the_library_alone(tmp_path, name):
    scenario = SCENARIOS[name]

    def live(life):
        model, uploader = Net(**scenario.model), Uploader()
        model.stop_at = life.stop_at
        keeping = ModelCheckpoint(life.directory, **{"save_last": True} | scenario.keeping)
        trainer = lightning.Trainer(
            max_epochs=3,
            callbacks=[keeping, *[EarlyStopping("score", patience=9)] * scenario.validates],
            plugins=[] if life.is_stock else CheckpointIO(),
            logger=scenario.uploads and uploader,
            **scenario.trainer | jobs.QUIET,
        )
        life.seed()
        validation = DataLoader(jobs.samples(4), 2) if scenario.validates else None
        trainer.fit(
            model,
            scenario.data(),
            validation,
            ckpt_path="last" if life.resume else None,
            **TRUSTING,
        )
        return jobs.digest(model), uploader.heard, Path(keeping.best_model_path).name

    compare(
        tmp_path,
        live,
        stop_at=scenario.stop_at,
        same_files=same_files,
        closes_gap=scenario.closes_gap,
    )


@pytest.mark.filterwarnings("ignore")
def test_a_data_set_that_grows_loses_no_epoch(tmp_path):
    class Growing(Net):
        def train_dataloader(self):
            return DataLoader(jobs.samples(4 + 2 * self.current_epoch), 2, shuffle=True)

    def fit(folder, start=None):
        keeping = ModelCheckpoint(tmp_path / folder, "{step}", save_top_k=-1, **BY_STEPS)
        settings = {"reload_dataloaders_every_n_epochs": 1, "logger": False, **jobs.QUIET}
        trainer = lightning.Trainer(
            max_epochs=3, callbacks=keeping, plugins=CheckpointIO(), **settings
        )
        trainer.fit(model := Growing(), ckpt_path=start)
        return trainer.global_step, jobs.digest(model)

    assert fit("unbroken") == fit("resumed", tmp_path / "unbroken/step=2.ckpt")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_blocked", [False, True])
def test_the_last_is_a_separate_copy_of_its_twin_or_the_fit_fails(tmp_path, is_blocked):
    last = tmp_path / "last.ckpt"

    def block(trainer, _):
        if is_blocked and trainer.current_epoch == 1:
            Path(trainer.checkpoint_callback.last_model_path).unlink()
            (last / "in the way").mkdir(parents=True)

    callbacks = [
        ModelCheckpoint(tmp_path, "{epoch}", save_last=True),
        LambdaCallback(on_train_epoch_start=block),
    ]
    trainer = lightning.Trainer(
        max_epochs=2, callbacks=callbacks, plugins=CheckpointIO(), logger=False, **jobs.QUIET
    )
    with pytest.raises(tc.AlreadyExistsError) if is_blocked else contextlib.nullcontext():
        trainer.fit(Net(), DataLoader(jobs.samples(2), 2))
    assert torch.load(tmp_path / "epoch=1.ckpt")["global_step"] == 2
    if not is_blocked:
        assert last.read_bytes() == (tmp_path / "epoch=1.ckpt").read_bytes()
        assert last.stat().st_nlink == 1


@pytest.mark.filterwarnings("ignore")
def test_a_callback_finds_the_file_that_it_is_told_of(tmp_path):
    steps = []

    def read(trainer, _):
        if path := trainer.checkpoint_callback.best_model_path:
            steps.append(torch.load(path, mmap=True)["global_step"])

    model = Net()
    model.register_buffer("ballast", torch.ones(2**23))
    callbacks = [ModelCheckpoint(tmp_path), LambdaCallback(on_train_epoch_start=read)]
    trainer = lightning.Trainer(
        max_epochs=3, callbacks=callbacks, plugins=CheckpointIO(), logger=False, **jobs.QUIET
    )
    trainer.fit(model, DataLoader(jobs.samples(2), 2))
    assert steps == [1, 2]
