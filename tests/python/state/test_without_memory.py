"""Tensors that have no elements of their own: on the meta device, or partitioned."""

import sys
import threading
import types

import pytest
import torch
from torch import nn

import torchcairn as tc
from helpers import assert_same


class Rotary(nn.Module):
    def __init__(self, how="buffer"):
        super().__init__()
        self.linear, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.head.weight = self.linear.weight
        self.first = self.second = nn.Parameter(torch.randn(4))
        if how == "attribute":
            self.positions = torch.arange(4.0)
        else:
            self.register_buffer("positions", torch.arange(4.0), persistent=False)
        if how == "hook":
            self.register_load_state_dict_post_hook(lambda *_: None)

    def forward(self, x):
        return self.head(self.linear(x).add_(self.positions)) * self.second


each_way = pytest.mark.parametrize("how", ["buffer", "attribute", "hook"])


@each_way
def test_what_would_stay_on_the_meta_device_is_a_mismatch(path, how):
    tc.save(path, {"model": nn.Sequential(Rotary(how))})
    with torch.device("meta"):
        live = nn.Sequential(Rotary(how))
    with pytest.raises(tc.MismatchError, match=r"model.0.positions: it is on the meta.*empty_par"):
        tc.restore(path, {"model": live})
    assert live[0].linear.weight.is_meta
    tc.restore(path, {"model": live}, exclude="model.0.positions")
    assert not live[0].linear.weight.is_meta
    if how != "attribute":
        with pytest.raises(tc.MismatchError, match=r"model.0.positions"):
            tc.restore(path, {"model": live})


@each_way
def test_a_model_with_empty_parameters_computes_as_the_saved_one(path, how):
    tc.save(path, saved := Rotary(how))
    with tc.empty_parameters():
        live = Rotary(how)
    assert [it.is_meta for it in live.parameters()] == [True] * 4
    tc.restore(path, live)
    assert_same(live(torch.ones(4)), saved(torch.ones(4)))


def test_empty_parameters_are_only_those_of_the_block_and_its_thread():
    made = []
    with tc.empty_parameters():
        thread = threading.Thread(target=lambda: made.append(nn.Linear(2, 2)))
        thread.start()
        thread.join()
        assert nn.LazyLinear(2).has_uninitialized_params()
    assert not made[0].weight.is_meta
    assert not nn.Linear(2, 2).weight.is_meta


@pytest.mark.parametrize("has_hook", [False, True])
def test_the_placeholders_of_a_partitioned_model_are_refused(path, monkeypatch, has_hook):
    monkeypatch.setitem(sys.modules, "deepspeed", types.ModuleType("deepspeed"))
    model = nn.Sequential(nn.Linear(2, 2))
    if has_hook:
        model.register_load_state_dict_post_hook(lambda *_: None)
    weight = model[0].weight
    weight.ds_shape = weight.shape
    tc.save(path, model)  # As inside GatheredParameters.
    weight.data = torch.empty(0)
    for state in (model, model.state_dict(), {"weight": weight}, torch.optim.SGD([weight])):
        for call in (tc.save, tc.restore):
            with pytest.raises(tc.UnsupportedError, match="ZeRO-3 has partitioned it"):
                call(path, state)


class Sharing(nn.Module):
    def __init__(self, is_tied=True):
        super().__init__()
        both = torch.randn(3, 2)
        self.first = (first := nn.Parameter(both[:2]))
        self.second = nn.Parameter(both[1:].t() if is_tied else torch.randn(2, 2))
        first.no_decay = True


@pytest.mark.parametrize("without_memory", [tc.empty_parameters, lambda: torch.device("meta")])
def test_views_of_one_storage_share_their_memory_again(path, without_memory):
    tc.save(path, saved := Sharing())
    with without_memory():
        live, other = Sharing(), Sharing()
    tc.restore(path, live)
    for each in (saved, live):
        each.first.data += 1
    assert_same(live.state_dict(), saved.state_dict())
    assert live.first.no_decay

    tc.save(path, Sharing(is_tied=False))
    with pytest.raises(tc.MismatchError, match="shares memory with another live tensor"):
        tc.restore(path, other)


def test_an_rnn_makes_its_list_of_weights_anew(path):
    def model():
        gru = nn.utils.parametrizations.weight_norm(nn.GRU(4, 5), "weight_hh_l0")
        return nn.ModuleDict({"gru": gru})

    tc.save(path, saved := model())
    with tc.empty_parameters():
        live = model()
    tc.restore(path, live)
    inputs = torch.randn(3, 4)
    assert torch.equal(live.gru(inputs)[0], saved.gru(inputs)[0])


@pytest.mark.parametrize("hold", [lambda it: [it], lambda it: types.SimpleNamespace(table=it)])
def test_a_meta_tensor_inside_an_attribute_is_a_mismatch(path, hold):
    def model():
        made = nn.LSTM(2, 2)  # It lists its own parameters in an attribute too.
        made.masks = hold(torch.ones(2))
        return made

    tc.save(path, model())
    with torch.device("meta"):
        live = model()
    with pytest.raises(tc.MismatchError, match=r"mismatched +1\n +masks: it is on the meta"):
        tc.restore(path, live)
