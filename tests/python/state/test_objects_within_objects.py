"""Objects that load their own state, where they are nested, shared or depend on each other."""

import random

import pytest
import torch
from torch import nn

import torchcairn as tc
from helpers import assert_same


class Holder:
    def __init__(self, state):
        self.state, self.loads = state, 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state, self.loads = state, self.loads + 1


class OwnAdam(torch.optim.Adam):
    def load_state_dict(self, state):
        super().load_state_dict(dict(state))


def hooked(place, order):
    model = nn.Sequential(nn.Linear(2, 2))
    model.get_submodule(place).register_load_state_dict_post_hook(lambda *_: None)
    return dict([("model", model), ("optimizer", OwnAdam(model.parameters()))][::order])


def train(state):
    state["optimizer"].zero_grad()
    state["model"](torch.ones(2)).sum().backward()
    state["optimizer"].step()
    return dict(state["model"].state_dict())


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("place", ["", "0"])
def test_a_module_has_its_memory_before_its_optimizer_loads(path, place, order):
    train(saved := hooked(place, order))
    tc.save(path, saved)
    with tc.empty_parameters():
        live = hooked(place, order)
    tc.restore(path, live)
    assert_same(train(live), train(saved))


def test_an_inner_object_whose_state_is_none_stays_an_object(path):
    tc.save(path, {"outer": Holder({"inner": Holder(None), "absent": None})})
    outer = Holder({"inner": (inner := Holder(5)), "absent": Holder(5)})
    tc.restore(path, {"outer": outer})
    assert outer.state == {"inner": inner, "absent": None}
    assert inner.state is None


def test_an_object_under_two_keys_loads_once_or_is_a_mismatch(path):
    tc.save(path, dict.fromkeys("ab", Holder((1, {"x": 2}))))
    tc.restore(path, dict.fromkeys("ab", live := Holder((0, {"x": 0}))))
    assert (live.state, live.loads) == ((1, {"x": 2}), 1)
    tc.save(path, {"a": random.Random(1), "b": random.Random(2)})
    with pytest.raises(tc.MismatchError, match="same live object"):
        tc.restore(path, dict.fromkeys("ab", random.Random(3)))


@pytest.mark.parametrize("rename", [{"b.x": "a"}, {"a": "b.x"}])
def test_a_rename_does_not_put_one_tensor_over_a_sparse_one(path, rename):
    tc.save(path, {"a": torch.eye(2).to_sparse(), "b": {"x": torch.ones(1)}})
    with pytest.raises(tc.InvalidArgumentError, match="would both restore"):
        tc.restore(path, tc.Value(None), rename=rename)
