"""Modules whose state dict has been patched, or holds copies of their parameters."""

import itertools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import torchcairn as tc
from helpers import assert_same
from ranks import run_ranks


def with_patched_methods(place, scale):
    model = nn.Sequential(nn.Linear(2, 2))
    module = model.get_submodule(place)
    module.scale = torch.tensor(scale)
    save, load = module.state_dict, module._load_from_state_dict

    def state_dict(**options):
        state = save(**options)
        state[options.get("prefix", "") + "scale"] = module.scale
        return state

    def load_from_state_dict(state, prefix, *others):
        module.scale = state.pop(prefix + "scale")
        load(state, prefix, *others)

    module.state_dict, module._load_from_state_dict = state_dict, load_from_state_dict
    return model


@pytest.mark.parametrize("place", ["", "0"])
def test_methods_that_are_set_on_one_module_count(path, place):
    saved, live = with_patched_methods(place, 5.0), with_patched_methods(place, 0.0)
    tc.save(path, saved)
    assert set(tc.load(path)) == set(saved.state_dict())
    tc.restore(path, live)
    assert_same(dict(live.state_dict()), dict(saved.state_dict()))


def add_scale(_module, state, prefix, _metadata):
    state[prefix + "scale"] = torch.ones(1)


def strip_wrappers(_module, state, _prefix, _metadata):
    for key in list(state):
        state[key.partition(".")[2]] = state.pop(key)


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_what_only_a_wrapper_has_is_refused(path, wrap):
    model = wrap(nn.Linear(2, 2))
    with model.register_state_dict_post_hook(add_scale):
        for state in (model, nn.Sequential(model)):
            with pytest.raises(tc.UnsupportedError, match=r"'scale'.*module inside"):
                tc.save(path, state)
    model.register_state_dict_post_hook(strip_wrappers)
    tc.save(path, model)
    assert_same(dict(tc.load(path)), dict(model.state_dict()))


def swap_bias_for_scale(_module, state, prefix, _metadata):
    state[prefix + "scale"] = state.pop(next(it for it in state if it.endswith("bias"))) + 1


def test_what_a_wrapper_has_in_place_of_an_entry_is_refused(path):
    model = nn.DataParallel(nn.Linear(2, 2))
    model.register_state_dict_post_hook(swap_bias_for_scale)
    with pytest.raises(tc.UnsupportedError, match="'scale'"):
        tc.save(path, model)


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_a_wrappers_hook_runs_after_a_restore(path, wrap):
    saved, inner, seen = nn.Linear(2, 2), nn.Linear(2, 2), []
    live = wrap(inner)
    live.register_load_state_dict_post_hook(
        lambda _, keys: seen.append((inner.bias.clone(), keys.missing_keys))
    )
    tc.save(path, {"model": nn.Sequential(saved)})
    tc.restore(path, {"model": nn.Sequential(live)})
    assert_same(seen, [(saved.bias.detach(), [])])


def copy_entries(_module, state, _prefix, _metadata):
    state.update({key: entry.clone() for key, entry in state.items()})


def trained(*, hooked, order, is_optimizer_first=False, is_sharded=False):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    if is_sharded:
        fully_shard(model)
    if hooked is not None:
        model.get_submodule(hooked).register_state_dict_post_hook(copy_entries)
    optimizer = torch.optim.Adam(list(model.parameters())[::order])
    model(torch.randn(4)).sum().backward()
    optimizer.step()
    parts = [("model", model), ("optimizer", optimizer)]
    return dict(parts[::-1] if is_optimizer_first else parts)


def moments(state):
    slots = (state["optimizer"].state[it]["exp_avg"] for it in state["model"].parameters())
    return [it.full_tensor() if hasattr(it, "full_tensor") else it for it in slots]


def restore_in_another_order(_rank, path, **options):
    for saving_hook, restoring_hook in itertools.product((None, "", "0"), repeat=2):
        saved = trained(hooked=saving_hook, order=1, **options)
        live = trained(hooked=restoring_hook, order=-1, **options)
        tc.save(path, saved)
        tc.restore(path, live)
        assert_same(moments(live), moments(saved))


@pytest.mark.parametrize("is_optimizer_first", [False, True])
def test_slots_find_parameters_that_are_saved_as_copies(path, is_optimizer_first):
    restore_in_another_order(0, path, is_optimizer_first=is_optimizer_first)


def restore_shards_in_another_order(rank, path):
    restore_in_another_order(rank, path, is_sharded=True)


def test_sharded_slots_find_parameters_that_are_saved_as_copies(path):
    run_ranks(2, restore_shards_in_another_order, path)


def rename_and_copy(model):
    def rename(_module, state, *_):
        state.update({"old_" + key: state.pop(key).clone() for key in list(state)})

    def undo(_module, state, *_):
        state.update({key.removeprefix("old_"): state.pop(key) for key in list(state)})

    model.register_state_dict_post_hook(rename)
    model.register_load_state_dict_pre_hook(undo)


def share_memory(model):
    for layer in model[1:]:
        layer.weight.data = model[0].weight.data


@pytest.mark.parametrize("change", [rename_and_copy, share_memory])
@pytest.mark.parametrize("orders", [(1, -1), (-1, 1), (-1, -1)])
def test_slots_find_parameters_whose_memory_does_not_tell_their_key(path, change, orders):
    saved, live = (trained(hooked=None, order=it) for it in orders)
    change(saved["model"])
    change(live["model"])
    tc.save(path, saved)
    tc.restore(path, live)
    assert_same(moments(live), moments(saved))


def test_slots_that_were_saved_by_position_still_restore(path):
    saved, live = trained(hooked="", order=1), trained(hooked="", order=1)
    tc.save(path, {"optimizer": saved["optimizer"]})
    tc.restore(path, live, exclude="model")
    assert_same(moments(live), moments(saved))
