"""Live tensors that overlap in memory get their saved values, or are a mismatch."""

import pytest
import torch
from torch import nn

import torchcairn as tc
from helpers import assert_same, flip_data_bit

VIEWS = {
    "a row": lambda base, at: base[at],
    "a column": lambda base, at: base[:, at],
    "flat": lambda base, at: base.view(-1)[at : at + 5],
    "as bytes": lambda base, at: base[at].view(torch.uint8),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("width", [4, 100_000])
@pytest.mark.parametrize("atomic", [False, True])
def test_views_are_restored_if_they_lie_as_they_were_saved(path, view, width, atomic):
    base, live = torch.randn(3, width), torch.zeros(3, width)
    tc.save(path, {"base": base, "view": view(base, 2), "other": torch.ones(2)})
    state = {"base": live, "view": view(live, 0), "other": torch.zeros(2)}
    with pytest.raises(tc.MismatchError, match="view: it shares memory"):
        tc.restore(path, state, atomic=atomic, memory_budget=2**20)
    assert tc.restore(path, state, strict=False).mismatched == ["base", "view"]
    assert (live.any(), state["other"].all()) == (False, True)

    tc.restore(path, state | {"view": view(live, 2)}, atomic=atomic, memory_budget=2**20)
    assert_same(live, base)


def test_windows_that_overlap_each_other(path):
    tc.save(path, {"good": torch.arange(6.0).unfold(0, 3, 1), "bad": torch.randn(4, 3)})
    live = torch.zeros(6)
    with pytest.raises(tc.MismatchError, match="bad: it shares memory"):
        tc.restore(path, {"bad": live.unfold(0, 3, 1)}, select="bad")
    tc.restore(path, {"good": live.unfold(0, 3, 1)}, select="good")
    assert live.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_conjugate_view_has_other_values_in_the_same_memory(path):
    numbers, live = torch.randn(3, dtype=torch.complex64), torch.zeros(3, dtype=torch.complex64)
    tc.save(path, [numbers, numbers.clone()])
    with pytest.raises(tc.MismatchError, match="shares memory"):
        tc.restore(path, [live, live.conj()])
    tc.save(path, [numbers, numbers.conj()])
    tc.restore(path, [live, live.conj()])
    assert_same(live, numbers)


def test_columns_and_lazy_clones_share_no_memory(path):
    tc.save(path, saved := list(torch.randn(5, 4, 2)))
    lazy = torch.zeros(4, 2)
    tc.restore(path, live := [*torch.zeros(4, 6).split(2, 1), lazy, lazy._lazy_clone()])
    assert_same(live, saved)


def test_an_optimizer_gets_new_slots_in_place_of_those_that_share_memory(path):
    def build(first, second):
        optimizer = torch.optim.Adam([parameter := nn.Parameter(torch.ones(2))])
        optimizer.state[parameter] = {"step": torch.ones(()), "a": first, "b": second}
        return optimizer

    tc.save(path, saved := build(torch.ones(2), torch.full((2,), 2.0)))
    tc.restore(path, live := build((flat := torch.zeros(3))[:2], flat[1:]))
    assert_same(live.state_dict(), saved.state_dict())


def test_a_module_that_loads_itself(path):
    def build(row):
        module = nn.Module()
        module.register_buffer("base", torch.randn(3, 2))
        module.register_buffer("view", module.base[row])
        module.register_load_state_dict_post_hook(lambda *_: None)
        return module

    tc.save(path, saved := build(2))
    with pytest.raises(tc.MismatchError, match="view: it shares memory"):
        tc.restore(path, build(0))
    tc.restore(path, live := build(2))
    assert_same(live.state_dict(), saved.state_dict())


def test_a_manager_does_not_take_a_sound_step_for_a_damaged_one(tmp_path):
    base = torch.randn(3, 100_000)
    with tc.Manager(tmp_path, {"base": base, "view": base[2]}) as manager:
        manager.save(1)
        manager.save(2)
    with pytest.raises(tc.MismatchError, match="shares memory"):
        tc.Manager(tmp_path, {"base": base, "view": base[0]}).restore()
    flip_data_bit(tmp_path / "2")
    assert tc.Manager(tmp_path, {"base": base, "view": base[2]}).restore() == 1
