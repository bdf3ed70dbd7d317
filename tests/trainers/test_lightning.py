"""torchcairn.integrations.lightning."""

import argparse
import collections
import enum
import os
import zipfile
from pathlib import Path

import lightning
import omegaconf
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.fsdp import fully_shard

import jobs
import torchcairn as tc
from command import report
from helpers import flip_data_bit, small_model
from jobs import QUIET, Job, digest, launch, names, tear, with_lightning
from torchcairn.integrations.lightning import (
    CheckpointIO,
    FabricModelParallelStrategy,
    load_from_checkpoint,
)


class Scoring:
    SCORES = (3.0, 1.0, 4.0, 2.0, 5.0)

    def training_step(self, _):
        self.log(
            "score", self.SCORES[self.current_epoch], on_step=False, on_epoch=True, batch_size=1
        )
        return self.layer(torch.ones(2)).square().sum()

    def train_dataloader(self):
        return range(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Module(Scoring, lightning.LightningModule):
    def __init__(self, width=2, extra=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(2, width)


class Configured(Scoring, lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config, logger=False)
        self.layer = torch.nn.Linear(2, config.model.width)


class OfTheOtherPackage(Scoring, pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)


def fit(
    directory,
    module=None,
    *,
    epochs=5,
    resume=None,
    stock=False,
    logger=False,
    options=(),
    **keeping,
):
    keeping.setdefault("filename", "{epoch}")
    trainer = lightning.Trainer(
        max_epochs=epochs,
        callbacks=ModelCheckpoint(directory, **keeping),
        plugins=[] if stock else CheckpointIO(**dict(options)),
        logger=logger,
        **QUIET,
    )
    trainer.fit(module or Module(), ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("save_last", [True, "link"])
def test_model_checkpoint_keeps_what_it_does_without_torchcairn(tmp_path, save_last):
    keeping = {"monitor": "score", "save_top_k": 2, "save_last": save_last}
    fit(tmp_path / "stock", stock=True, **keeping)
    trainer = fit(tmp_path / "ours", **keeping)
    assert names(tmp_path / "ours") == names(tmp_path / "stock")
    for name in names(tmp_path / "ours"):
        tc.verify(tmp_path / "ours" / name)
        ours = load_from_checkpoint(Module, tmp_path / "ours" / name)
        assert digest(ours) == digest(load_from_checkpoint(Module, tmp_path / "stock" / name))
    assert report("ls", tmp_path / "ours")["best"] == trainer.checkpoint_callback.best_model_path


def cut_short(file):
    os.truncate(file, file.stat().st_size // 2)


def flip_in_the_pickle(file):
    file.write_bytes(file.read_bytes().replace(b"global_step", b"global_stop", 1))


@pytest.mark.parametrize("harm", [cut_short, flip_data_bit, flip_in_the_pickle])
@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_bad_last_checkpoint_is_passed_over(tmp_path, save_last, harm):
    keeping = {"save_top_k": -1, "save_last": save_last}
    unbroken = digest(fit(tmp_path / "a", **keeping).model)
    fit(tmp_path / "b", epochs=3, **keeping)
    harm(tmp_path / "b/last.ckpt")
    resumed = fit(tmp_path / "b", resume="last", **keeping)
    assert digest(resumed.model) == unbroken
    tc.verify(tmp_path / "b/last.ckpt")
    assert (tmp_path / "b/epoch=0.ckpt").exists()


def test_a_sharded_run_that_died_in_its_first_save_starts_afresh_only_if_that_is_known(
    tmp_path, caplog
):
    unbroken = digest(fit(tmp_path / "a").model)
    tc.save(last := tmp_path / "b/last.ckpt", {"w": torch.ones(2)})
    tear(last)
    with pytest.raises(tc.NotFoundError, match="interrupted"):
        fit(tmp_path / "b", resume=last)
    assert digest(fit(tmp_path / "b", resume="last", save_top_k=0).model) == unbroken
    assert "no last checkpoint" in caplog.text
    next(last.glob("*.pending")).unlink()  # As in a copy that is still arriving.
    with pytest.raises(tc.NotFoundError):
        fit(tmp_path / "b", resume="last")


def test_a_stock_last_ckpt_lasts_until_its_successor_has_committed(tmp_path):
    path = tmp_path / "last.ckpt"
    torch.save({"step": 1}, path)
    plugin = CheckpointIO(store_as={"absent": torch.float16})
    with pytest.raises(tc.InvalidArgumentError):
        plugin.save_checkpoint({"step": 2}, path)
    assert plugin.load_checkpoint(path) == {"step": 1}
    plugin = CheckpointIO()
    plugin.save_checkpoint({"step": 2}, path)
    assert plugin.load_checkpoint(path) == {"step": 2}
    assert names(tmp_path) == ["last.ckpt"]


def test_a_tensor_that_was_zeroed_does_not_pass_for_another(tmp_path):
    path, plugin = tmp_path / "a.ckpt", CheckpointIO()
    plugin.save_checkpoint({"zeros": torch.zeros(64), "ones": torch.ones(64)}, path)
    plugin.wait()
    path.write_bytes(path.read_bytes().replace(torch.ones(64).numpy().tobytes(), bytes(256)))
    with pytest.raises(tc.CorruptionError, match="fails its checksum"):
        plugin.load_checkpoint(path)


def test_nothing_is_saved_or_removed_through_a_link(tmp_path):
    plugin, link = CheckpointIO(), tmp_path / "last.ckpt"
    plugin.save_checkpoint({"step": 1}, tmp_path / "a.ckpt")
    link.symlink_to("a.ckpt")
    plugin.remove_checkpoint(link)
    plugin.wait()
    link.symlink_to("a.ckpt")
    plugin.save_checkpoint({"step": 2}, link)
    plugin.wait()
    assert [plugin.load_checkpoint(tmp_path / it)["step"] for it in names(tmp_path)] == [1, 2]


def test_the_old_checkpoint_outlives_a_failed_save(tmp_path):
    plugin = CheckpointIO(background=True)
    plugin.save_checkpoint({"step": 1}, tmp_path / "old.ckpt")
    (tmp_path / "new.ckpt/a/in the way").mkdir(parents=True)
    plugin.save_checkpoint({"step": 2}, tmp_path / "new.ckpt")
    plugin.remove_checkpoint(tmp_path / "old.ckpt")
    with pytest.raises(tc.AlreadyExistsError):
        plugin.teardown()
    tc.verify(tmp_path / "old.ckpt")


def test_a_save_that_the_program_asks_for_is_durable_when_it_returns(tmp_path):
    class Requeueing(Module):
        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")
            assert tc.standing(tmp_path / "hpc_ckpt_1.ckpt") == "committed"

    fit(tmp_path, Requeueing(width=1_000_000), epochs=1)


def test_a_save_after_fit_is_durable_when_it_returns(tmp_path):
    fit(tmp_path, Module(width=1_000_000), epochs=1).save_checkpoint(tmp_path / "final.ckpt")
    assert tc.standing(tmp_path / "final.ckpt") == "committed"


def test_a_logger_hears_of_a_checkpoint_once_it_is_whole(tmp_path):
    class Uploader(lightning.pytorch.loggers.CSVLogger):
        def after_save_checkpoint(self, checkpoint_callback):
            heard.append(tc.standing(checkpoint_callback.best_model_path))

    heard = []
    fit(tmp_path / "run", Module(width=1_000_000), epochs=2, logger=Uploader(tmp_path))
    assert heard == ["committed"] * 2


def test_hyperparameters_come_back_as_they_were(tmp_path):
    written = {"size": 3, "model": {"width": "${size}", "layers": [1, 2]}}
    config = omegaconf.OmegaConf.create(written)
    trained = fit(tmp_path / "a", Configured(config), epochs=1).model
    assert tc.standing(tmp_path / "a/epoch=0.ckpt") == "committed"
    loaded = load_from_checkpoint(Configured, tmp_path / "a/epoch=0.ckpt")
    assert (loaded.hparams.model.width, digest(loaded)) == (3, digest(trained))
    saved = CheckpointIO().load_checkpoint(tmp_path / "a/epoch=0.ckpt")
    assert omegaconf.OmegaConf.to_container(saved["hyper_parameters"]) == written

    extra = [config.model, config.model.layers, argparse.Namespace(a=(1, Path("b")))]
    fit(tmp_path / "b", Module(extra=extra), epochs=1)
    assert tc.standing(tmp_path / "b/epoch=0.ckpt") == "committed"
    loaded = load_from_checkpoint(Module, tmp_path / "b/epoch=0.ckpt").hparams.extra
    assert (loaded, list(map(type, loaded))) == (extra, list(map(type, extra)))


def test_load_from_checkpoint_takes_lightning_s_arguments(tmp_path):
    fit(tmp_path, epochs=1)
    (tmp_path / "hparams.yaml").write_text("width: 2\nextra: from the file")
    path = tmp_path / "epoch=0.ckpt"
    assert load_from_checkpoint(Module, path, "cpu", extra=7).hparams.extra == 7
    loaded = load_from_checkpoint(Module, path, hparams_file=tmp_path / "hparams.yaml")
    assert loaded.hparams.extra == "from the file"
    with pytest.raises(RuntimeError, match="size mismatch"):
        load_from_checkpoint(Module, path, width=3)


class Colour(enum.Enum):
    RED = 1


def test_what_only_a_pickle_brings_back_is_saved_like_all_else(tmp_path):
    fit(tmp_path, epochs=1, save_last=True)
    fit(tmp_path, Module(extra=Colour.RED), epochs=3, resume="last", save_last=True)
    assert tc.standing(tmp_path / "last.ckpt") == "committed"
    assert names(tmp_path) == ["epoch=2.ckpt", "last.ckpt"]
    saved = torch.load(tmp_path / "last.ckpt", weights_only=False)
    assert saved["hyper_parameters"]["extra"] is Colour.RED


def fit_with_a_strategy_that_loads_by_itself(job):
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1, False)
    callback = ModelCheckpoint(job.directory, "only")
    trainer = lightning.Trainer(
        strategy=strategy,
        plugins=CheckpointIO(),
        callbacks=callback,
        devices=2,
        max_epochs=1,
        logger=False,
        **QUIET,
    )
    trainer.fit(jobs.Tuner(job))


def test_a_strategy_that_loads_by_itself_gets_stock_checkpoints(tmp_path):
    launch(2, fit_with_a_strategy_that_loads_by_itself, Job(tmp_path, sharded=True))
    assert (tmp_path / "only.ckpt").is_file()


def test_the_other_package(tmp_path):
    module, plugin = OfTheOtherPackage(), CheckpointIO()
    trainer = pytorch_lightning.Trainer(
        default_root_dir=tmp_path, max_epochs=2, plugins=plugin, logger=False, **QUIET
    )
    trainer.fit(module)
    path = trainer.checkpoint_callback.best_model_path
    tc.verify(path)
    assert digest(load_from_checkpoint(OfTheOtherPackage, path)) == digest(module)


def test_a_sharded_checkpoint_opens_in_one_process(tmp_path):
    job = Job(tmp_path, steps=2, sharded=True)
    trained = launch(2, with_lightning, job)
    loaded = load_from_checkpoint(jobs.Tuner, tmp_path / "last.ckpt", job=Job(tmp_path))
    assert digest(loaded.model) == trained


def save_and_load_with_fabric(job):
    def shard(model, mesh):
        return fully_shard(model, mesh=mesh["data_parallel"])

    set_up = {
        "plugins": CheckpointIO(**job.options),
        "strategy": "ddp" if jobs.size() > 1 else "auto",
    }
    if job.sharded:
        set_up = {
            "strategy": FabricModelParallelStrategy(shard, 2, 1, checkpoint_options=job.options)
        }
    fabric = lightning.Fabric(accelerator="cpu", devices=jobs.size(), **set_up)
    fabric.launch()

    def start(seed):
        model = fabric.setup_module(small_model(seed)[:1])
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
        return {"model": model, "optimizer": optimizer, "progress": jobs.Progress(), "step": seed}

    def step(state):
        fabric.backward(state["model"](torch.ones(3, 4)).square().sum())
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return digest(state["model"])

    state, path = start(5), job.directory / "fabric.ckpt"
    for number in range(2):  # The other rank must not read the first while the second is written.
        step(state)
        state["progress"].step = number + 7
        fabric.save(path, state | {"bulk": torch.zeros(20_000_000)})
        assert job.options or tc.standing(path) == "committed"
    resumed = start(6)
    assert list(fabric.load(path, resumed)) == ["bulk"]
    assert (resumed["step"], resumed["progress"].step, step(resumed)) == (5, 8, step(state))
    assert tc.standing(path) == "committed"


@pytest.mark.parametrize(("ranks", "sharded"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("options", [{}, {"background": True}])
def test_fabric(tmp_path, ranks, sharded, options):
    launch(ranks, save_and_load_with_fabric, Job(tmp_path, sharded=sharded, options=options))


def test_a_file_that_fabric_has_saved_again_is_the_new_one(tmp_path):
    fabric = lightning.Fabric(accelerator="cpu", plugins=CheckpointIO())
    for step in (1, 2):
        fabric.save(tmp_path / "latest.ckpt", {"step": step, "bulk": torch.zeros(4_000_000)})
        assert torch.load(tmp_path / "latest.ckpt")["step"] == step


def fit_in_spawned_ranks(job):
    module = Module()
    before = digest(module)
    lightning.Trainer(
        default_root_dir=job.directory,
        strategy="ddp_fork",
        devices=2,
        max_epochs=1,
        plugins=CheckpointIO(),
        logger=False,
        **QUIET,
    ).fit(module)
    assert digest(module) != before
    (path,) = job.directory.glob("checkpoints/*")
    assert digest(load_from_checkpoint(Module, path)) == digest(module)


def test_the_weights_of_forked_ranks_reach_their_parent(tmp_path):
    launch(1, fit_in_spawned_ranks, Job(tmp_path))


def test_a_torn_last_falls_back_only_to_this_runs_own_names(tmp_path, caplog):
    keeping = {"filename": "e{epoch}/m", "save_top_k": -1, "save_last": "link"}
    unbroken = digest(fit(tmp_path, epochs=3, **keeping).model)
    fit(tmp_path, epochs=1, filename="other")
    cut_short(tmp_path / "eepoch=2/m.ckpt")
    assert digest(fit(tmp_path, epochs=3, resume="last", **keeping).model) == unbroken
    assert f"Loading '{tmp_path}/eepoch=1/m.ckpt'" in caplog.text
    tc.verify(tmp_path / "other.ckpt")


def test_a_defaultdict_keeps_its_factory(tmp_path):
    plugin = CheckpointIO()
    plugin.save_checkpoint({"seen": collections.defaultdict(list, a=[1])}, tmp_path / "a.ckpt")
    seen = plugin.load_checkpoint(tmp_path / "a.ckpt")["seen"]
    assert (seen["a"], seen["b"], tc.standing(tmp_path / "a.ckpt")) == ([1], [], "committed")


def test_containers_of_namespaces_keep_their_class(tmp_path):
    item = argparse.Namespace(a=1)
    saved = {"last": collections.deque([item], 3), "named": collections.OrderedDict(a=item)}
    CheckpointIO().save_checkpoint(saved, tmp_path / "a.ckpt")
    loaded = CheckpointIO().load_checkpoint(tmp_path / "a.ckpt")
    assert loaded == saved
    assert (loaded["last"].maxlen, type(loaded["named"])) == (3, collections.OrderedDict)


def test_a_private_checkpoint_stays_so_when_the_other_format_replaces_it(tmp_path):
    path = tmp_path / "last.ckpt"
    torch.save({"epoch": 0}, path)
    path.chmod(0o600)
    for options in ({}, {"assets": {"a": b""}}, {}):
        (plugin := CheckpointIO(**options)).save_checkpoint({"epoch": 1}, path)
        plugin.wait()
        assert (path.is_dir(), path.stat().st_mode & 0o077) == (bool(options), 0)
        assert (plugin.load_checkpoint(path), names(tmp_path)) == ({"epoch": 1}, ["last.ckpt"])


@pytest.mark.parametrize("key", ["optimizer_states", "optimizer_states.0"])
def test_a_trimmed_step_gives_its_weights_and_is_not_resumed(tmp_path, key):
    fit(tmp_path, epochs=2, save_top_k=-1, options={"store_as": {"state_dict": torch.float16}})
    step = tmp_path / "epoch=0.ckpt"
    assert list(tc.trim(tmp_path, exclude=key)) == [str(step)]
    load_from_checkpoint(Module, step)
    with pytest.raises(tc.MismatchError, match=f"'{key}' has been trimmed"):
        fit(tmp_path, resume=step, save_top_k=-1)


def test_a_copy_follows_the_last_checkpoint_and_keeps_the_order_of_times(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    for epochs, resume in [(2, None), (4, "last")]:
        fit(run, epochs=epochs, resume=resume, save_last=True, save_top_k=-1)
        tc.copy(run, copy)
        assert not tc.diff(run / "last.ckpt", copy / "last.ckpt")
    with pytest.raises(tc.UnsupportedError, match="cannot be trimmed"):
        tc.trim(copy, exclude="optimizer_states")
    by_time = [
        [it.name for it in sorted(top.iterdir(), key=lambda it: it.stat().st_mtime)]
        for top in (run, copy)
    ]
    assert by_time[0] == by_time[1]


def test_a_compiled_child_s_weights_reach_one_that_is_not_compiled(tmp_path):
    module = Module()
    module.layer = torch.compile(module.layer, backend="eager")
    path = fit(tmp_path, module, epochs=1).checkpoint_callback.best_model_path
    assert "layer._orig_mod.weight" in torch.load(path)["state_dict"]
    assert digest(load_from_checkpoint(Module, path)) == digest(module)


def test_a_file_is_a_zip_archive_that_lightning_and_all_calls_read(tmp_path):
    trained = digest(fit(tmp_path, epochs=2).model)
    path = tmp_path / "epoch=1.ckpt"
    assert zipfile.ZipFile(path).testzip() is None
    assert digest(Module.load_from_checkpoint(path)) == trained
    assert torch.load(path, mmap=True)["global_step"] == tc.load(tmp_path)["global_step"] == 2
    for followed in (tmp_path, path):
        with tc.Follower(followed, Module, poll_seconds=None).lease() as (served, step):
            assert (digest(served), step) == (trained, 2)
    tc.remove(path)
    assert names(tmp_path) == []
