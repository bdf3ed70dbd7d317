"""Stored samples of what a loop holds beside its model. As a script, this makes one."""

import sys

import numpy as np
import pytest
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import torchcairn as tc
from helpers import ROOT

STORED = ROOT / "tests" / "data" / "training"


def new_state(seed, release="0.3.0"):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    if release != "0.2.0":  # It refused parameters on one memory.
        model[1].weight.data = model[0].weight.data
    optimizer = torch.optim.SGD(list(model.parameters())[::-1], momentum=0.5)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2),
        "numpy": np.random.default_rng(seed),
        "loader": StatefulDataLoader(range(4), generator=torch.Generator().manual_seed(seed)),
        "learnt": None,
    }


def make(release):
    state = new_state(0, release)
    state["learnt"] = [nn.Parameter(torch.ones(1)), torch.ones(1).requires_grad_()]
    for number, layer in enumerate(state["model"]):
        layer.weight.grad = torch.full((1, 1), float(number))
    state["optimizer"].step()
    state["scheduler"].step()
    state["numpy"].spawn(1)
    next(iter(state["loader"]))
    tc.save(STORED / release, state)


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_it_resumes(release):
    tc.verify(STORED / release)
    tc.restore(STORED / release, live := new_state(1, release))
    moments = [live["optimizer"].state[it.weight]["momentum_buffer"].item() for it in live["model"]]
    assert moments == [0, 1]
    assert live["scheduler"].last_epoch == 1
    assert live["numpy"].random() == np.random.default_rng(0).random()
    assert [it.item() for it in live["loader"]] == [1, 2, 3]
    assert [it.item() for it in live["learnt"]] == [1, 1]


def test_what_only_the_later_release_stores():
    tc.restore(STORED / "0.3.0", live := new_state(1))
    assert [(type(it), it.requires_grad) for it in live["learnt"]] == [
        (nn.Parameter, True),
        (torch.Tensor, True),
    ]
    assert live["numpy"].spawn(1)[0].random() == np.random.default_rng(0).spawn(2)[1].random()
    live["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(live["optimizer"], 0.5)
    with pytest.raises(tc.MismatchError, match="saved with class='StepLR'"):
        tc.restore(STORED / "0.3.0", live)


if __name__ == "__main__":
    make(sys.argv[1])
