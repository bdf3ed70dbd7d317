"""The examples of docs/reference/command.md run."""

import re

import torch
from torch import nn

import torchcairn as tc
from command import DIFFERENT
from pages import run_shell, text_of


def test_the_examples_run(tmp_path):
    blocks = [nn.ModuleDict({"mix": nn.Linear(4, 4)}) for _ in range(3)]
    state = {"model": nn.ModuleDict({"blocks": nn.ModuleList(blocks)}), "epoch": 0}
    state["optimizer"] = torch.optim.SGD(state["model"].parameters())
    with tc.Manager(tmp_path / "runs/gpt", state, metric="loss") as manager:
        for step, loss in [(100, 3.91), (200, 2.87), (300, 2.94)]:
            state["epoch"] += 1
            manager.save(step, {"loss": loss})
    torch.save(state["model"].state_dict(), tmp_path / "last.pth.tar")

    page = text_of("docs/reference/command.md")
    examples = re.findall(r"(?m)^(?:\$ )?(torchcairn \w+ [a-z][^|\n]*)", page)
    assert len(examples) >= 10
    assert [line for line in examples if "://" in line] == []  # They would reach for a real store.
    for line in sorted(examples, key=lambda line: "diff" in line):  # One compares with an export.
        run_shell(line, tmp_path, DIFFERENT if "runs/gpt/200 runs/gpt/300" in line else 0)
