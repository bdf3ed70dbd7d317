"""The options of a pipeline's optimizers follow their layers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchcairn as tc
from ranks import run_ranks

SAVED = [[0, 1], [2, 3]]


def stage(layers, rate_of, *, one_group=False):
    model = nn.ModuleDict({str(it): nn.Linear(1, 1) for it in layers})
    parts = [layers] if one_group else [[it] for it in layers]
    groups = [
        {
            "params": [
                (f"{layer}.{name}", it)
                for layer in part
                for name, it in model[str(layer)].named_parameters()
            ],
            "lr": rate_of(part[0]),
        }
        for part in parts
    ]
    optimizer = torch.optim.SGD(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    return {"model": model, "opt": optimizer, "scheduler": scheduler}


def by_layer(layer):
    return 1.0 + layer


def by_position(layer):
    return 1.0 + layer % 2


def save_stages(rank, path, rate_of, one_group=False):
    state = stage(SAVED[rank], lambda _: 0.0, one_group=one_group)
    tc.save(path, state)  # The next one follows its plan, though the rates differ by then.
    for group, layer in zip(state["opt"].param_groups, SAVED[rank], strict=False):
        group["lr"] = rate_of(layer)
    state["scheduler"].base_lrs = [it["lr"] for it in state["opt"].param_groups]
    tc.save(path, state)


def rates_after(rank, path, division, options, one_group=False):
    live = stage(division[rank], lambda _: 9.0, one_group=one_group)
    group = dist.group.WORLD if dist.is_initialized() else None
    try:
        tc.restore(path, live, group=group, **options)
    except tc.MismatchError as error:
        return str(error)
    if not options:
        live["opt"].step()
        live["scheduler"].step()
    return [it["lr"] for it in live["opt"].param_groups]


@pytest.mark.parametrize("rate_of", [by_layer, by_position])
def test_each_layer_keeps_its_rate(path, rate_of):
    run_ranks(2, save_stages, path, rate_of)
    assert run_ranks(2, rates_after, path, SAVED, {}) == [[*map(rate_of, it)] for it in SAVED]
    alone = {"exclude": "scheduler"}
    for division in ([[0, 1, 2], [3]], [[2, 3], [0, 1]], [[3], [0], [2, 1]]):
        found = run_ranks(len(division), rates_after, path, division, alone)
        assert found == [[*map(rate_of, it)] for it in division]
    assert rates_after(0, path, [[0, 1, 2, 3]], alone) == [*map(rate_of, range(4))]


def test_groups_that_agree_are_stored_as_one(path):
    run_ranks(2, save_stages, path, by_position)
    first, second = tc.load(path)["opt"]["param_groups"]
    assert (first["lr"], second["lr"]) == (1, 2)
    assert first["param_names"] == ["0.weight", "0.bias", "2.weight", "2.bias"]


def test_what_cannot_follow_a_layer_is_a_mismatch(path):
    run_ranks(2, save_stages, path, by_layer, True)
    for message in run_ranks(2, rates_after, path, SAVED[::-1], {}, True):
        assert "goes by the position of each parameter group" in message
    for message in run_ranks(
        2, rates_after, path, [[0, 1, 2], [3]], {"exclude": "scheduler"}, True
    ):
        assert "its parameters were saved in the groups 0 and 1" in message
