"""Steps of a run, progress, and how things print."""

import pytest
import torch
from torch import nn

import torchcairn as tc
from command import NOT_FOUND, report, run
from helpers import run_python


@pytest.fixture
def trained(path):
    model = nn.Linear(1, 1, bias=False)
    with tc.Manager(path, {"model": model}, metric="loss") as manager:
        for step, loss in [(1, 0.5), (2, 0.1), (3, 0.3)]:
            model.weight.data.fill_(step)
            manager.save(step, {"loss": loss}, assets={"step.json": step})
    return path


@pytest.mark.parametrize(("step", "number"), [("latest", 3), ("best", 2), (1, 1)])
def test_every_call_and_command_takes_a_step(trained, tmp_path, step, number):
    restored, started = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    tc.restore(trained, {"model": restored}, step=step)
    tc.warm_start(trained, started, step=step)
    tc.verify(trained, step=step)
    tc.convert(trained, tmp_path / "converted", step=step)
    tc.export(trained, tmp_path / "exported", step=step)
    run("export", trained, tmp_path / "by_command", "--step", step)
    with tc.open(trained, step=step) as checkpoint:
        lazy = checkpoint["model.weight"][0]
    found = [
        restored.weight,
        started.weight,
        lazy,
        tc.load(trained, step=step)["model"]["weight"],
        tc.load_inference(trained, step=step)["weight"],
        tc.load_asset(trained, "step.json", step=step),
        tc.inspect(trained, step=step).step,
        tc.inspect(tmp_path / "converted").step,
        tc.load(tmp_path / "exported")["weight"],
        tc.load(tmp_path / "by_command")["weight"],
        report("show", trained, "--step", step)["step"],
    ]
    assert found == [number] * len(found)
    (verified,) = report("verify", trained, "--step", step)["checkpoints"]
    assert verified["path"] == str(trained / str(number))


def test_a_step_that_is_not_there(trained, tmp_path):
    with pytest.raises(tc.NotFoundError, match=r"no step 7\. It has 3, 2, 1"):
        tc.load(trained, step=7)
    with pytest.raises(tc.NotFoundError, match="not the directory of a run"):
        tc.load(trained / "1", step="best")
    for step in ("last", 1.5, None, True):
        with pytest.raises(tc.InvalidArgumentError, match="'latest', 'best' or a number"):
            tc.load(trained, step=step)
    with tc.Manager(tmp_path / "unranked", {}) as manager:
        manager.save(1)
    assert "no metric" in run("show", tmp_path / "unranked", "--step=best", code=NOT_FOUND).stderr


@pytest.mark.parametrize(("setting", "is_shown"), [("", False), ("1", True)])
def test_a_long_call_shows_progress_and_clears_it(trained, setting, is_shown):
    code = f"""
import os, sys, time, torchcairn as tc
os.environ["TORCHCAIRN_PROGRESS"] = {setting!r}
tc.load(sys.argv[1], select=lambda key: time.sleep(1.1) is None)
"""
    assert ("loading" in run_python(code, trained).stderr) == is_shown


def test_handles_say_what_they_are(trained, tmp_path):
    (handle := tc.save_async(tmp_path / "a", {"x": torch.ones(1)})).wait()
    assert repr(handle) == f"<SaveHandle of '{tmp_path / 'a'}', ended>"
    with tc.Manager(trained, {"model": nn.Linear(1, 1)}) as manager:
        assert repr(manager) == f"<Manager of '{trained}' with ['model']>"
    assert repr(tc.Checkpoint(net=nn.ReLU())) == "<Checkpoint with ['net'], saved 0 times>"
    assert "epoch=3" in repr(tc.warm_start(trained, nn.Linear(1, 1, bias=False)))
