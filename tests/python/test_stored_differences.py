"""Stored samples of attributes, and of what differed between ranks."""

import pytest
import torch

import torchcairn as tc
from exact_samples import alike, differing
from helpers import ROOT, assert_same
from ranks import run_ranks

STORED = ROOT / "tests" / "data" / "two_ranks"


def attributes(state):
    return state["weight"].scale, state["opt"].patience, state["table"].unit


@pytest.mark.parametrize(("release", "number"), [("0.2.0", 0), ("0.3.0", 1)])
def test_what_a_release_never_stored_is_not_missing(release, number):
    tc.verify(STORED / release)
    tc.restore(STORED / release, {"alike": (live := alike(0))}, select="alike")
    assert attributes(live) == attributes(alike(number))
    assert (live["weight"].tolist(), live["table"], live["progress"].step) == ([1, 1], {"a": 1}, 7)
    assert live["progress"].best == 0.5


def restore_differing(rank, release):
    tc.restore(
        STORED / release,
        {"differing": (live := differing(0, rank))},
        select="differing",
        group=torch.distributed.group.WORLD,
    )
    assert_same(live["stages"], differing(1, rank)["stages"])
    seed = live["generator"].initial_seed()
    return live["norm"].running_mean[0].item(), live["seen"][0].item(), seed


def test_each_rank_gets_its_own():
    assert run_ranks(2, restore_differing, "0.3.0") == [(1, 10, 1), (2, 20, 2)]
    loaded = tc.load(STORED / "0.3.0")["differing"]
    assert loaded["norm"]["running_mean"].tolist() == [1, 1]
    assert {rank: it.tolist() for rank, it in loaded["seen"].items()} == {0: [10, 10], 1: [20, 20]}
    assert set(loaded["stages"]) == {"layer0", "layer1"}


def test_all_ranks_get_the_one_value_that_an_earlier_release_kept():
    assert run_ranks(2, restore_differing, "0.2.0") == [(1, 10, 1), (1, 10, 2)]
