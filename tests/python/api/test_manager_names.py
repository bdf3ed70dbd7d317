"""Earlier work under other names is resumed or refused, and never started over."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import torchcairn as tc
from command import report
from helpers import flip_data_bit, resumed, run_with


def run_named(path, pattern):
    run_with(path, [90, 100])
    for step in (90, 100):
        (path / str(step)).rename(path / pattern.format(step))


@pytest.mark.parametrize("pattern", ["{:06}", "step_{}", "checkpoint-{}"])
def test_plain_names_are_resumed_and_never_pruned(path, pattern):
    run_named(path, pattern)
    assert resumed(path, read_only=True)[1] == 100
    assert resumed(path, 90, read_only=True)[0].path(90) == str(path / pattern.format(90))
    manager, step = resumed(path, keep_last=1)
    assert (step, manager.save(101), manager.save(102), manager.steps()) == (100, True, True, [102])
    assert {it.name for it in path.iterdir()} == {pattern.format(90), pattern.format(100), "102"}


def test_they_still_count_beside_the_managers_own(path):
    run_named(path, "checkpoint-{}")
    manager, _ = resumed(path, background=False)
    manager.save(101)
    assert len(report("verify", path)["checkpoints"]) == 3
    assert manager.path(90) == str(path / "checkpoint-90")
    tc.save(path / "checkpoint-300", {"x": torch.full((3,), 300.0)})
    with pytest.raises(tc.AlreadyExistsError, match=r"restore\(300\) or restore\(101\)"):
        resumed(path)
    assert resumed(path, 300)[1] == 300
    shutil.rmtree(path / "checkpoint-300")
    flip_data_bit(path / "101")
    with pytest.raises(tc.AlreadyExistsError, match=r"checkpoint-100' is left.*restore\(100\)"):
        resumed(path)
    assert resumed(path, 100)[1] == 100


def test_every_reader_of_a_run_takes_a_trainers_directory(path, tmp_path):
    model = torch.nn.Linear(1, 1, bias=False)
    for step, loss in ((9, 2.0), (10, 1), (11, 3.0)):
        torch.nn.init.constant_(model.weight, step)
        metadata = {"step": step, "metrics": {"loss": loss}, "metric": "loss", "mode": "min"}
        tc.save(path / f"checkpoint-{step}", {"model": model}, metadata=metadata)
    found = [tc.load_inference(path, step=it)["weight"].item() for it in ("latest", "best", 9)]
    assert found == [11, 10, 9]
    with tc.Follower(path, model, poll_seconds=None) as follower:
        assert follower.step == 11
    assert len(report("verify", path)["checkpoints"]) == 3
    tc.export(path, tmp_path / "best", step="best")
    assert tc.load(tmp_path / "best")["weight"].item() == 10


def another_programs_step(path):
    (path / "checkpoint-500").mkdir()
    save_file({"x": torch.ones(3)}, path / "checkpoint-500" / "model.safetensors")


def torch_file(path):
    torch.save({"x": torch.ones(3)}, path / "epoch_3.pt")


def torch_file_of_any_name(path):
    torch.save({"x": torch.ones(3)}, path / "snapshot")


def checkpoint_without_a_number(path):
    tc.save(path / "last.ckpt", {"x": torch.ones(3)})


def torch_file_in_a_step(path):
    (path / "100").mkdir()
    torch.save({"x": torch.ones(3)}, path / "100" / "model.pt")


def run_one_level_down(path):
    run_with(path / "checkpoints", [1])


@pytest.mark.parametrize(
    "fill",
    [
        another_programs_step,
        torch_file,
        torch_file_of_any_name,
        checkpoint_without_a_number,
        torch_file_in_a_step,
        run_one_level_down,
    ],
)
def test_other_work_is_refused_with_advice_that_works(path, fill):
    (path / "logs").mkdir(parents=True)
    (path / "logs" / "events.txt").touch()
    manager, step = resumed(path)
    assert step is None
    fill(path)
    with pytest.raises(tc.AlreadyExistsError) as refusal:
        manager.restore()
    advised = str(refusal.value).partition("torchcairn.restore('")[2].partition("'")[0]
    assert tc.restore(advised, manager.state).restored == ["x"]
    assert resumed(path, overwrite=True)[1] is None


def test_a_dead_link_or_a_missing_manifest_is_no_fresh_start(path):
    run_with(path, [7])
    (path / "7" / "manifest.pb").unlink()
    with pytest.raises(tc.AlreadyExistsError, match=r"7' has data but no manifest.*resume=False"):
        resumed(path)
    assert resumed(path, resume=False)[1] is None
    (path / "7").rename(path.parent / "aside")
    (path / "8").symlink_to("unmounted")
    with pytest.raises(tc.AlreadyExistsError, match="8' is a link that leads to no directory"):
        resumed(path)


def test_a_numbered_save_replaces_no_earlier_one(path):
    paths = [tc.Checkpoint(life=life).save(path) for life in range(3)]
    assert paths == [f"{path}-{number}" for number in (1, 2, 3)]
    assert [tc.load(it)["life"] for it in paths] == [0, 1, 2]
