"""What jobs stored with the first release. Every later version must pass these as they stand."""

import pytest
import torch

import torchcairn as tc
from helpers import ROOT, assert_same
from rank_samples import SAMPLES, generators, loaders, plain, zero
from ranks import run_ranks

STORED = ROOT / "tests" / "data" / "first_release" / "ranks"


def contents(state):
    optimizer = getattr(state["opt"], "value", state["opt"])
    optimizer = getattr(optimizer, "optim", optimizer)
    return {"model": state["model"].state_dict(), "opt": optimizer.state_dict()["state"]}


def test_all_of_them_verify():
    assert {it.name for it in STORED.iterdir()} == {*SAMPLES, "zero_consolidated"}
    for checkpoint in STORED.iterdir():
        tc.verify(checkpoint)


def restore_strictly(_rank, name, path):
    tc.save(path, SAMPLES[name](1))
    for checkpoint in (STORED / name, path):
        tc.restore(checkpoint, live := SAMPLES[name](0))
        assert_same(contents(live), contents(SAMPLES[name](1)))


@pytest.mark.parametrize("name", [it for it in SAMPLES if it.endswith(("unsharded", "per_rank"))])
def test_a_model_and_its_optimizer_restore_strictly_and_still_save(path, name):
    run_ranks(2, restore_strictly, name, path)


def restore_models(_rank, names):
    for name in names:
        tc.restore(STORED / name, live := SAMPLES[name](0), select="model")
        assert_same(live["model"].state_dict(), plain(1)["model"].state_dict(), name)


@pytest.mark.parametrize("size", [2, 3])
def test_the_weights_of_fsdp1_restore_on_any_number_of_ranks(size):
    run_ranks(size, restore_models, ["flat", "flat_per_rank", "original_per_rank"])


def restore_lost_slots(_rank):
    with pytest.raises(tc.MismatchError, match="exp_avg"):
        tc.restore(STORED / "flat", SAMPLES["flat"](0))


def test_untagged_flat_slots_are_refused():
    """The first release stored one rank's shard of them, and gave that to all."""
    run_ranks(2, restore_lost_slots)


def restore_consolidated(_rank):
    tc.restore(STORED / "zero_consolidated", live := zero(0))
    assert_same(contents(live), contents(zero(1)))


def test_consolidated_slots_of_zero():
    tc.restore(STORED / "zero_consolidated", live := plain(0))
    assert_same(contents(live), contents(plain(1)))
    run_ranks(2, restore_consolidated)


def next_batches(_rank):
    tc.restore(STORED / "loaders", live := loaders(0))
    return [next(iter(it)).tolist() for it in (live["untagged"], live["tagged"].value)]


def test_loaders_go_on():
    assert run_ranks(2, next_batches) == [[[4, 6]] * 2, [[5, 7]] * 2]


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator).item()
    return generator.random()


def draws(_rank):
    tc.restore(STORED / "generators", live := generators(0))
    return [{name: draw(it) for name, it in each.items()} for each in (live, generators(1))]


def test_untagged_generators():
    (first, saved_first), (second, saved_second) = run_ranks(2, draws)
    assert first == second
    for name, number in first.items():  # Of those that differed, only one rank's was stored.
        assert number in (saved_first[name], saved_second[name]), name
