"""What release 0.3.0 stored of a run. Every later version must pass this as it stands.

`python test_stored_record.py DIRECTORY`, with support/ on its path, made the files.
"""

import math
import shutil
import sys
from pathlib import Path

import pytest
import torch

import format_1
import torchcairn as tc
from abilities import needs_torchscript
from helpers import ROOT

STORED = ROOT / "tests" / "data" / "run_record"


def test_a_run_keeps_its_rollback_its_late_metric_and_its_divergence(path):
    shutil.copytree(STORED / "run", path)
    manager = tc.Manager(path, {"model": torch.nn.Linear(1, 1)})
    assert (manager.steps(), manager.best_step()) == ([10, 11, 12], 11)
    with pytest.raises(tc.DivergenceError, match="last finite step is 11"):
        manager.restore()


@needs_torchscript
def test_a_serialized_model_asks_for_the_last_finite_step():
    assert torch.jit.load(STORED / "model.pt")(str(STORED / "run")) == 11


class LastFinite(torch.nn.Module):
    def forward(self, run: str):
        return torch.classes.torchcairn.Manager(run, read_only=True).last_finite_step()


def save_run(directory):
    model = torch.nn.Linear(1, 1)
    with tc.Manager(directory, {"model": model}, metric="loss") as manager:
        manager.save(10, {"loss": 3})
        manager.save(20, {"loss": 1})
        manager.restore(10)
        manager.save(11)
        manager.save(11, {"loss": 2})
        torch.nn.init.constant_(model.bias, math.nan)
        manager.save(12, {"loss": 0})


if __name__ == "__main__":
    save_run(Path(sys.argv[1], "run"))
    format_1.save_model(Path(sys.argv[1], "model.pt"), LastFinite)
