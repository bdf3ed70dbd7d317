"""People save when memory has run out, so no save or restore in place needs any on the device."""

import pytest
import torch
from test_ordering import any_save, layouts, numbered, zeros
from torch import nn

import torchcairn as tc
from accelerator import FIRST, counting, full_device, only_simulated, set_number
from helpers import assert_same


@pytest.fixture(autouse=True)
def _quick_device(_slow_device):
    set_number("delay", 100)


def as_parameters(tensors):
    return nn.ParameterDict({key: nn.Parameter(it, False) for key, it in tensors.items()})


@any_save
def test_a_tensor_in_column_tiles(path, save):
    expected = numbered(4100, 4100)
    saved, live = (as_parameters({"x": it.to(FIRST)}) for it in (expected, zeros(4100, 4100)))
    with full_device():
        save(path, saved)
        tc.restore(path, live)
    assert live["x"].cpu().equal(expected)


@any_save
def test_every_layout(path, save):
    def state(device, fill):
        return as_parameters(layouts(device, lambda *shape: fill(*(it // 4 for it in shape))))

    saved, live = state(FIRST, numbered), state(FIRST, zeros)
    with full_device():
        save(path, saved)
        tc.restore(path, live)
    assert_same(live.state_dict(), state("cpu", numbered).state_dict())


def test_a_restore_leaves_the_gaps_of_a_view_alone(path):
    tc.save(path, {"x": numbered(30, 20)})
    whole = torch.full([30, 50], -1, dtype=torch.int32).to(FIRST)
    with full_device():
        tc.restore(path, {"x": whole[:, 10:30]})
    assert_same(whole.cpu(), nn.functional.pad(numbered(30, 20), (10, 20), value=-1))


@any_save
def test_casts(path, save):
    expected = torch.randn(700, 500)
    saved, live = {"x": expected.to(FIRST)}, {"x": torch.zeros(700, 500).double().to(FIRST)}
    with full_device():
        save(path, saved, store_as={"x": torch.bfloat16})
        tc.restore(path, live, cast=True)
    assert live["x"].cpu().equal(expected.bfloat16().double())


def test_new_tensors_that_do_not_fit_are_an_error(path):
    tc.save(path, {"x": torch.ones(2**24)})
    with full_device(), pytest.raises(tc.CheckpointError, match="out of memory"):
        tc.load(path, device=FIRST)


def test_a_copy_that_does_not_fit_is_refused_by_its_key(path):
    model = nn.Linear(4096, 4096, bias=False, device=FIRST)
    tc.save(path, model)
    model.register_load_state_dict_pre_hook(lambda *_: None)
    with full_device(), pytest.raises(tc.CheckpointError, match=r"'weight'.*Nothing has changed"):
        tc.restore(path, model)


@only_simulated
def test_a_save_does_not_ask_again_and_again(path):
    state = [torch.empty(9, 9, device=FIRST).fill_(1).T for _ in range(50)]
    with full_device(), counting() as cost:
        tc.save(path, state, threads=1)
    assert cost["refused blocks"] == 1
    with counting() as cost:
        tc.save(path, state)
    assert cost["unpinned bytes"] == 0
