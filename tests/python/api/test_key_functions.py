"""Functions as select, exclude and rename."""

import random
import threading
import time

import pytest
import torch
from torch import nn

import torchcairn as tc
from helpers import assert_same, small_model, train
from ranks import run_ranks


def trained(seed=0, steps=2):
    model = small_model(seed)
    train(model, optimizer := torch.optim.Adam(model.parameters()), range(steps))
    return {"model": model, "opt": optimizer, "epoch": steps}


def flat(nest, prefix=""):
    if not isinstance(nest, dict):
        return {prefix[:-1]: nest}
    return {k: v for name, it in nest.items() for k, v in flat(it, f"{prefix}{name}.").items()}


def is_bias(key):
    return key.startswith("model.") and key.endswith(".bias")


def test_a_function_selects_for_a_restore(path):
    tc.save(path, saved := trained())
    live, before = trained(1, 1), trained(1, 1)
    tc.restore(path, live, select=is_bias)
    for name, value in live["model"].state_dict().items():
        assert_same(value, (saved if name.endswith("bias") else before)["model"].state_dict()[name])
    assert_same(live["opt"].state_dict(), before["opt"].state_dict())
    assert live["epoch"] == 1


def test_a_live_key_that_the_function_wants_is_missed(path):
    tc.save(path, {"model": nn.Sequential(nn.Linear(2, 2))})
    live = {"model": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))}
    with pytest.raises(tc.MismatchError, match=r"missing +1 +model\.1\.bias"):
        tc.restore(path, live, select=is_bias)


def test_a_function_excludes_on_both_sides_of_a_restore(path):
    tc.save(path, {"a": torch.ones(2), "old_head": torch.ones(2)})
    live = {"a": torch.zeros(2), "new_head": torch.zeros(2), "lock_head": threading.Lock()}
    tc.restore(path, live, exclude=lambda key: key.endswith("head"))
    assert (live["a"].sum(), live["new_head"].sum()) == (2, 0)


@pytest.mark.parametrize("save", [tc.save, lambda *a, **k: tc.save_async(*a, **k).wait()])
def test_a_function_excludes_from_a_save(path, save):
    state = {"model": small_model(), "lock": threading.Lock()}
    save(path, state, exclude=lambda key: is_bias(key) or key == "lock")
    expected = {f"model.{it}" for it in state["model"].state_dict() if not it.endswith("bias")}
    assert tc.inspect(path).tensors.keys() == expected
    with pytest.raises(tc.UnsupportedError, match="'lock'"):
        save(path, state, exclude=is_bias)


def test_a_managers_function_holds_for_its_saves_and_restores(path):
    with tc.Manager(path, trained(), exclude=is_bias) as manager:
        manager.save(1)
    assert not any(map(is_bias, tc.inspect(path).tensors))
    with tc.Manager(path, live := trained(1, 1), exclude=is_bias) as manager:
        assert manager.restore(select=lambda key: key != "epoch") == 1
    assert_same(live["opt"].state_dict(), trained()["opt"].state_dict())
    assert live["epoch"] == 1


def test_slots_follow_the_parameters_that_a_function_renames(path, tmp_path):
    tc.save(path, saved := trained())
    rename = {"rename": lambda key: key.replace("model.", "net.")}
    tc.convert(path, tmp_path / "renamed", **rename)
    for source, options in [(path, rename), (tmp_path / "renamed", {})]:
        live = trained(1, 0)
        tc.restore(source, {"net": live["model"], "opt": live["opt"], "epoch": 0}, **options)
        assert_same(live["opt"].state_dict(), saved["opt"].state_dict())
        assert_same(live["model"].state_dict(), saved["model"].state_dict())


def test_a_warm_start_asks_about_keys_from_the_weights_down(path):
    tc.save(path, {"model": nn.ModuleDict({"old": (saved := nn.Linear(2, 2))})})
    live = nn.ModuleDict({"new": nn.Linear(2, 2)})
    options = {"rename": lambda it: it.replace("old", "new"), "exclude": lambda it: "bias" in it}
    assert tc.warm_start(path, live, **options).status.restored == ["new.weight"]
    assert_same(live["new"].weight, saved.weight)


@pytest.mark.parametrize("seed", range(20))
def test_loading_with_functions_equals_filtering_the_flat_keys(path, seed):
    rng = random.Random(seed)

    def nest(depth):
        if depth == 0 or rng.random() < 0.3:
            return torch.tensor(rng.random()) if rng.random() < 0.7 else rng.randrange(9)
        return {name: nest(depth - 1) for name in rng.sample("abcd", rng.randint(1, 3))}

    state = {"x": nest(3), "y": nest(3), "z": torch.ones(1)}
    tc.save(path, state)
    keys = list(flat(state))
    wanted = {key for key in keys if rng.random() < 0.7} | {"z"}
    dropped = {key for key in keys if rng.random() < 0.2} - {"z"}
    names = {key: rng.choice([key, f"p.{key}", f"q{i}", f"x.n{i}"]) for i, key in enumerate(keys)}
    loaded = tc.load(
        path, select=wanted.__contains__, exclude=dropped.__contains__, rename=names.get
    )
    assert flat(loaded) == {names[key]: flat(state)[key] for key in wanted - dropped}


def test_mistakes_in_a_function_change_nothing(path):
    tc.save(path, {"a": torch.ones(1), "b": torch.full([1], 2.0)})
    live = {"a": torch.zeros(1), "b": torch.zeros(1)}
    with pytest.raises(ZeroDivisionError):
        tc.restore(path, live, select=lambda _: 1 / 0)
    with pytest.raises(tc.NotFoundError, match="accepts none"):
        tc.restore(path, live, select=lambda _: False)
    with pytest.raises(tc.InvalidArgumentError, match="gives None for 'a'"):
        tc.restore(path, live, rename=lambda _: None)
    with pytest.raises(tc.InvalidArgumentError, match="both"):
        tc.load(path, rename=lambda _: "c")
    assert not any(live.values())


def test_a_list_is_renamed_only_whole(path):
    tc.save(path, {"xs": [torch.ones(1), torch.zeros(1)]})
    assert list(tc.load(path, rename={"xs": "ys"})) == ["ys"]
    with pytest.raises(tc.InvalidArgumentError, match="only as a whole"):
        tc.load(path, rename={"xs.0": "first"})


def fail_on_one_rank(rank, path, late):
    time.sleep(0.5 * (rank == late))
    expected = ZeroDivisionError if rank else tc.CheckpointError
    with pytest.raises(expected, match="division by zero"):
        tc.restore(
            path,
            {"a": torch.zeros(1)},
            select=lambda _: 1 / (1 - rank),
            group=torch.distributed.group.WORLD,
        )


@pytest.mark.parametrize("late", [0, 1])
def test_other_ranks_hear_of_a_function_that_raises(path, late):
    tc.save(path, {"a": torch.ones(1)})
    run_ranks(2, fail_on_one_rank, path, late)


def test_a_rename_of_no_key_is_warned_of(path, caplog):
    tc.save(path, {"model": {"w": 1}})
    assert tc.load(path, rename={"modle": "net", "model.w": "model.v"}) == {"model": {"v": 1}}
    assert [it.partition(",")[0] for it in caplog.messages] == ["rename names 'modle'"]


def test_a_prefix_with_a_final_dot_is_no_idle_rename(path, caplog):
    tc.save(path, {"module.w": torch.ones(1)})
    assert list(tc.load(path, rename={"module.": ""})) == ["w"]
    assert not caplog.text


@pytest.mark.parametrize(("rename", "module"), [({"1": "norm"}, "norm"), ({"": "net"}, "net.1")])
def test_the_versions_of_modules_follow_a_rename(path, rename, module):
    tc.save(path, small_model())
    state = tc.load(path, rename=rename)
    assert f"{module}.running_mean" in state
    assert state._metadata[module] == {"version": 2}
    assert "1" not in state._metadata


def test_a_selected_part_has_the_versions_of_its_own_modules(path):
    tc.save(path, small_model())
    state = tc.load(path, select="1.running_mean")
    assert state._metadata == {"": {"version": 1}, "1": {"version": 2}}
