"""A save that follows an earlier one's plan stores what a first save would."""

import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

import torchcairn as tc
from helpers import assert_same
from ranks import record_warnings, run_ranks


def trained_state():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "epoch": 1}


def first_slots(optimizer):
    return next(iter(optimizer.state.values()))


def add_entry(module, state, prefix, _):
    state[f"{prefix}added"] = torch.ones(2)


CHANGES = {
    "values": lambda m, o, s: (s.update(epoch="two"), o.param_groups[0].update(lr=0.5)),
    "parameter": lambda m, o, s: setattr(m[0], "bias", nn.Parameter(torch.ones(4))),
    "data": lambda m, o, s: setattr(m[0].weight, "data", torch.rand(4, 4).t()),
    "size": lambda m, o, s: setattr(m[0].bias, "data", torch.ones(7)),
    "dtype": lambda m, o, s: m[1].double(),
    "tie": lambda m, o, s: setattr(m[1][1], "weight", m[1][0].weight),
    "buffer": lambda m, o, s: m[1][0].register_buffer("count", torch.ones(1)),
    "slot": lambda m, o, s: first_slots(o).update(extra=torch.ones(4)),
    "no slots": lambda m, o, s: o.state.clear(),
    "group": lambda m, o, s: o.add_param_group({"params": [nn.Parameter(torch.ones(1))]}),
    "hook": lambda m, o, s: m[1][0].register_state_dict_post_hook(add_entry),
    "name": lambda m, o, s: s.update(round=s.pop("epoch")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_saves_is_seen(tmp_path, change):
    state = trained_state()
    for _ in range(2):
        tc.save_async(tmp_path / "repeated", state).wait()
    CHANGES[change](state["model"], state["optimizer"], state)

    tc.save_async(tmp_path / "repeated", state).wait()

    for number in range(3):  # These push all known plans out.
        tc.save(tmp_path / "other", {str(number): 0})
    tc.save(tmp_path / "afresh", state)
    assert tc.diff(tmp_path / "repeated", tmp_path / "afresh").equal
    assert tc.inspect(tmp_path / "repeated").tensors == tc.inspect(tmp_path / "afresh").tensors
    saved = tc.load(tmp_path / "repeated")["model"]
    torch.testing.assert_close(saved, state["model"].state_dict(), rtol=0, atol=0)


def test_other_options_get_another_plan(path):
    state = trained_state()
    tc.save(path, state, metadata=1)
    tc.save(path, state, metadata=2)
    assert tc.inspect(path).metadata == 2
    tc.save(path, state, store_as={"model": torch.bfloat16})
    assert tc.inspect(path).tensors["model.0.weight"].stored_dtype == torch.bfloat16
    tc.save(path, state, exclude="optimizer")
    assert list(tc.load(path)) == ["model", "epoch"]


def test_values_under_one_key_must_stay_equal(path):
    tc.save(path, {"a.b": 1, "a": {"b": 1}})
    with pytest.raises(tc.InvalidArgumentError, match="two different things"):
        tc.save(path, {"a.b": 1, "a": {"b": 2}})


def test_a_dropped_model_is_not_kept(path):
    state = trained_state()
    for _ in range(2):
        tc.save_async(path, state).wait()
    memory = weakref.ref(state["model"][0].weight.untyped_storage())
    del state
    gc.collect()
    assert memory() is None


def change_one_rank(rank, path):
    warnings = record_warnings()
    state = trained_state() | {"own": tc.PerRank(rank), "noise": torch.Generator().manual_seed(0)}
    numbers = itertools.count(2)

    def save_twice():
        for _ in range(2):
            state["epoch"] = next(numbers)
            state["own"].value = 10 * state["epoch"] + rank
            tc.save(path, state)
        saved = tc.load(path)
        assert (saved["epoch"], saved["own"][rank]) == (state["epoch"], state["own"].value)
        torch.distributed.barrier()
        return saved

    save_twice()
    tc.save(path, state | {"epoch": rank})
    assert tc.load(path)["epoch"] == {0: 0, 1: 1}
    torch.distributed.barrier()
    save_twice()
    state |= {"late": torch.ones(3)} if rank == 1 else {}
    assert "late" in save_twice()
    state["noise"].manual_seed(rank)
    assert list(save_twice()["noise"]) == [0, 1]
    state["noise"].manual_seed(0)
    assert list(save_twice()["noise"]) != [0, 1]
    state["model"][0].bias.data += rank
    assert_same(save_twice()["model"]["0.bias"][rank], state["model"][0].bias.data)
    return warnings()


def test_a_change_on_one_rank_is_seen(path):
    assert run_ranks(2, change_one_rank, path) == [[], []]


def change_sharded_state(rank, path):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    model = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5)) for _ in range(3)))
    for part in (*model, model):
        fully_shard(part, mesh=mesh, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer}
    slots = optimizer.state[model[2][0].weight]

    def check():
        tc.save_async(path, state).wait()
        expected = {f"model.{name}": it for name, it in model.state_dict().items()}
        for name, parameter in model.named_parameters():
            own = optimizer.state[parameter]
            expected |= {f"optimizer.state.model.{name}.{slot}": it for slot, it in own.items()}
        with tc.open(path) as saved:
            for key, live in expected.items():
                whole = live.full_tensor() if isinstance(live, DTensor) else live
                assert torch.equal(saved[key][...], whole), key
        torch.distributed.barrier()

    check()
    model(torch.ones(5))  # It leaves whole parameters in the modules.
    check()
    for placement in (Shard(1), Replicate()):
        slots["exp_avg"] = slots["exp_avg"].redistribute(mesh, [placement])
        check()
    slots["exp_avg"] = DTensor.from_local(torch.ones(5, 5), mesh, [Partial()])
    with pytest.raises(tc.UnsupportedError, match=r"state\.4\.exp_avg.*Partial"):
        tc.save(path, state)


def test_a_change_to_one_of_many_dtensors_is_seen(path):
    run_ranks(2, change_sharded_state, path)


def test_long_lists_of_floats_are_stored_as_short_ones_are(path):
    for start in range(2):
        losses = [start + number / 3 for number in range(5000)]
        tc.save(path, {"losses": losses})
        assert tc.load(path) == {"losses": losses}


@pytest.mark.parametrize(
    ("bulk", "text"), [(lambda: bytes(2**30), "'data'"), (lambda: [bytes(2**27)] * 8, "256 MiB")]
)
def test_bulk_in_plain_values_is_refused(path, bulk, text):
    with pytest.raises(tc.UnsupportedError, match=text):
        tc.save(path, {"data": bulk()})
