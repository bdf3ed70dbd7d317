"""Optimizers that hold other optimizers, make their own state dict, or keep state beside it."""

import pytest
import torch
from torch import nn
from torch.optim import Adam

import torchcairn as tc
from helpers import assert_same, small_model, train
from wrappers import Counting, Delegating, Lookahead, SelfLoadingSharpness, Sharpness

WRAPPERS = [Delegating, Lookahead, Sharpness, SelfLoadingSharpness, Counting]


def job(cls, seed, order=1):
    model = small_model(seed)
    return {"model": model, "opt": cls(list(model.parameters())[::order])}


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("cls", WRAPPERS)
def test_it_resumes_in_any_order_of_parameters(path, cls, order, steps_before):
    first, second = job(cls, 0), job(cls, 1, order)
    train(*first.values(), range(3))
    train(*second.values(), range(steps_before))
    tc.save(path, first)
    tc.restore(path, second)
    for state in (first, second):
        train(*state.values(), range(3, 7))
    assert_same(second["model"].state_dict(), first["model"].state_dict())


@pytest.mark.parametrize("cls", WRAPPERS)
def test_shapes_are_checked(path, cls):
    train(*(first := job(cls, 0)).values(), range(1))
    tc.save(path, first)
    model = small_model()
    model[3] = nn.Linear(8, 5)
    status = tc.restore(path, {"model": model, "opt": cls(model.parameters())}, strict=False)
    assert any(key.endswith("state.model.3.weight.exp_avg") for key in status.mismatched)


def test_what_the_constructor_sets_is_restored_unless_it_is_excluded(path):
    train(*(first := job(Counting, 0)).values(), range(3))
    tc.save(path, first)
    optimizer = Counting(first["model"].parameters(), scale=2.0)
    tc.restore(path, first | {"opt": optimizer}, exclude="opt._attributes.scale")
    assert (optimizer.count, optimizer.scale) == (3, 2.0)
    tc.restore(path, first | {"opt": optimizer})
    assert optimizer.scale == 1.0


def test_slots_keep_their_dtype_through_load_state_dict(path):
    def state():
        model = nn.Linear(2, 2).bfloat16()
        return {"model": model, "opt": Delegating(model.parameters())}

    saved, live = state(), state()
    slots = {"step": torch.tensor(1.0), "exp_avg": torch.rand(2, 2), "codes": torch.arange(300)}
    saved["opt"].inner.state[saved["model"].weight] = slots
    tc.save(path, saved)
    tc.restore(path, live)
    assert_same(live["opt"].inner.state[live["model"].weight], slots)


def test_a_group_that_was_added_later_is_explained(path):
    def state():
        model = small_model()
        return {"model": model, "opt": Adam(model[0].parameters())}

    saved = state()
    saved["opt"].add_param_group({"params": saved["model"][3].parameters()})
    train(*saved.values(), range(1))
    tc.save(path, saved)
    with pytest.raises(tc.MismatchError, match="add_param_group"):
        tc.restore(path, state())


@pytest.mark.parametrize("cls", [Adam, Delegating])
def test_a_new_slot_keeps_its_memory_order(path, cls):
    saved, live = job(cls, 0), job(cls, 1)
    slots = {"step": 1, "basis": torch.rand(8, 8).T, "alike": torch.rand(4, 8).T}
    getattr(saved["opt"], "inner", saved["opt"]).state[saved["model"][0].weight] = slots
    tc.save(path, saved)
    tc.restore(path, live)
    restored = getattr(live["opt"], "inner", live["opt"]).state[live["model"][0].weight]
    for name in ("basis", "alike"):
        assert_same(restored[name], slots[name])
        assert restored[name].stride() == slots[name].stride()
    assert tc.load(path)["opt"]["state"]["model.0.weight"]["basis"].is_contiguous()


class Late(torch.optim.SGD):
    """It makes all its counters in its first step."""

    def step(self, closure):
        self.steps = getattr(self, "steps", 0) + 1
        group = self.param_groups[0]
        group["seen"] = group.get("seen", 0) + 1
        self.state["shared"]["n"] = self.state["shared"].get("n", 0) + 1
        group["lr"] = 0.1 / (self.steps + group["seen"] + self.state["shared"]["n"])
        super().step(closure)


class SelfLoadingLate(Late):
    def load_state_dict(self, state):
        super().load_state_dict(state)


@pytest.mark.parametrize("cls", [Late, SelfLoadingLate, *WRAPPERS])
def test_a_used_one_goes_back_to_before_its_first_step(path, cls):
    first, second = job(cls, 0), job(cls, 1)
    tc.save(path, first)
    train(*second.values(), range(3))
    second["opt"].param_groups[0]["label"] = "mine"
    tc.restore(path, second)
    for state in (first, second):
        train(*state.values(), range(4))
    assert_same(second["model"].state_dict(), first["model"].state_dict())
    assert second["opt"].param_groups[0]["label"] == "mine"


def test_no_group_is_blamed_if_the_whole_optimizer_is_missing(path):
    model = small_model()
    tc.save(path, {"model": model})
    with pytest.raises(tc.MismatchError, match="strict=False") as refusal:
        tc.restore(path, {"model": model, "opt": Adam(model.parameters())})
    assert "add_param_group" not in str(refusal.value)


class Nesting(Delegating):
    def state_dict(self):
        return {"state": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["state"])


def test_an_inner_state_dict_may_be_called_state(path):
    first, second = (
        {"model": (model := small_model(seed)), "opt": Nesting(model.parameters())}
        for seed in range(2)
    )
    train(*first.values(), range(2))
    tc.save(path, first)
    tc.restore(path, second)
    assert_same(second["opt"].state_dict(), first["opt"].state_dict())
