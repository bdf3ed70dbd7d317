"""What differs between ranks goes back to its rank, and what becomes of it elsewhere."""

import copy
import random

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import torchcairn as tc
from helpers import assert_same, small_model
from ranks import record_warnings, run_ranks
from wrappers import Holder


def saved_in_every_way(path, state):
    """The second time, a save follows the plan of the first."""
    for _ in range(2):
        for save in (tc.save, tc.save_async, lambda *it: tc.save_async(*it, overlap=True)):
            if handle := save(path, state):
                handle.wait()
            yield


def one_element_differs(rank, path):
    warnings = record_warnings()
    model = nn.Linear(2300, 2000, bias=False)  # Several ranks would each write a part of it.
    model.weight.data.fill_(1)
    for turn, _ in enumerate(saved_in_every_way(path, {"model": model})):
        live = nn.Linear(2300, 2000, bias=False)
        tc.restore(path, {"model": live})
        assert torch.equal(live.weight, model.weight)
        assert tc.inspect(path).tensor_bytes == model.weight.nbytes * (1 + (turn % 3 > 0))
        dist.barrier()
        model.weight.data.fill_(1)
        if rank == 1 and turn % 3 < 2:
            model.weight.data[1234, 567 + turn] = -1
    return warnings()


def test_replicas_are_compared_in_all_their_bytes_in_each_save(path):
    assert run_ranks(3, one_element_differs, path) == [[]] * 3


def with_own_statistics(rank, path):
    model = small_model()
    model(torch.randn(6, 4) + rank)
    for _ in saved_in_every_way(path, {"model": model}):
        tc.restore(path, {"model": (live := small_model(1))})
        assert_same(live.state_dict(), model.state_dict())
        dist.barrier()
    tc.save(path, {"model": model}, safetensors={"model.safetensors": "model"}, check_replicas=True)
    tc.save(f"{path} as a dict", {"model": model.state_dict()})
    return model[1].running_mean.tolist()


def statistics_after_restore(_rank, path):
    tc.restore(path, {"model": (model := small_model(1))})
    return model[1].running_mean.tolist()


def test_buffers_go_back_to_their_ranks_and_are_rank_0s_elsewhere(path, tmp_path):
    first, second = run_ranks(2, with_own_statistics, path)
    assert first != second
    assert run_ranks(3, statistics_after_restore, path) == [first] * 3
    tc.export(path, tmp_path / "export")
    for weights in (
        tc.load(path)["model"],
        tc.load(f"{path} as a dict")["model"],
        tc.load_inference(path),
        safetensors.torch.load_file(path / "model.safetensors"),
        safetensors.torch.load_file(tmp_path / "export" / "model.safetensors"),
    ):
        assert weights.keys() == small_model().state_dict().keys()
        assert weights["1.running_mean"].tolist() == first

    tc.convert(path, tmp_path / "copy", to="torchcairn")
    assert run_ranks(2, statistics_after_restore, tmp_path / "copy") == [first, second]


def expert(seed):
    torch.manual_seed(seed)
    return nn.Linear(3, 2)


def save_experts(rank, path):
    state = {"model": expert(rank), "tokens": 10 + rank, "step": 5}
    tc.save(path, state)
    tc.save(f"{path} as a dict", {"model": expert(rank).state_dict()})
    with pytest.raises(tc.MismatchError, match=r"'model.weight' differs between ranks 0 and 1"):
        tc.save(path, state, check_replicas=True)
    with pytest.raises(tc.UnsupportedError, match=r"'model.weight'.*differs between ranks"):
        tc.save(path, state, safetensors={"model.safetensors": "model"})
    tc.restore(path, live := {"model": expert(9), "tokens": 0, "step": 0})
    assert_same(
        [live["model"].state_dict(), live["tokens"]], [expert(rank).state_dict(), 10 + rank]
    )


def test_anything_else_is_a_mismatch_on_another_number_of_ranks(path, tmp_path):
    run_ranks(2, save_experts, path)
    loaded = tc.load(path)
    assert_same(loaded["model"]["weight"], {it: expert(it).weight.data for it in range(2)})
    assert (loaded["tokens"], loaded["step"]) == ({0: 10, 1: 11}, 5)

    live = {"model": expert(9), "tokens": 0, "step": 0}
    with pytest.raises(tc.MismatchError, match=r"tokens: it differed between the 2 ranks.*wrap"):
        tc.restore(path, live)
    assert tc.restore(path, live, strict=False).mismatched == [
        "model.bias",
        "model.weight",
        "tokens",
    ]
    assert_same([live["model"].state_dict(), live["tokens"]], [expert(9).state_dict(), 0])
    for source in (path, f"{path} as a dict"):
        with pytest.raises(tc.MismatchError, match=r"'model.weight' differed.*no one model"):
            tc.export(source, tmp_path / "export")
        with pytest.raises(tc.MismatchError, match=r"'model.weight' differed.*no one model"):
            tc.load_inference(source)

    tc.restore(path, {"model": tc.PerRank(live["model"], resize="wrap")}, select="model")
    assert_same(live["model"].state_dict(), expert(0).state_dict())


def shapes_of(rank):
    return {
        "reader": Holder({"offsets": {f"shard{rank}.tar": 10 + rank, "all": 1}}),
        "queue": [torch.full((2,), float(it)) for it in range(rank + 1)],
        "offsets": {f"file{rank}": rank},
        "best": tc.Value(torch.ones(rank + 1) if rank else None),
        "sparse": torch.eye(3)[: rank + 1].sum(0).to_sparse(),
    }


def other_shapes(rank, path):
    live = {
        "reader": Holder({"offsets": {"shard0.tar": 0, "shard1.tar": 0}}),
        "queue": [],
        "offsets": {},
        "best": tc.Value(None),
        "sparse": torch.zeros(3).to_sparse(),
    }
    for _ in saved_in_every_way(path, saved := shapes_of(rank)):
        tc.restore(path, fresh := copy.deepcopy(live), group=dist.group.WORLD)
        assert_same(fresh["reader"].state, saved["reader"].state)
        assert_same([fresh[it] for it in ("queue", "offsets")], [saved["queue"], saved["offsets"]])
        assert_same(fresh["best"].value, saved["best"].value)
        assert_same(fresh["sparse"].to_dense(), saved["sparse"].to_dense())
    tc.restore(path, named := {"offsets": {f"file{rank}": 9}}, select="offsets")
    assert named["offsets"] == {f"file{rank}": rank}


def test_other_keys_lengths_and_shapes_go_back_to_their_ranks(path):
    run_ranks(3, other_shapes, path)
    loaded = tc.load(path)
    assert_same(
        loaded["reader"]["offsets"],
        {it: shapes_of(it)["reader"].state["offsets"] for it in range(3)},
    )
    assert_same(loaded["queue"], {it: shapes_of(it)["queue"] for it in range(3)})
    assert loaded["sparse"][1].to_dense().tolist() == [1, 1, 0]
    for name, live in (("reader", Holder({})), ("queue", []), ("offsets", {})):
        with pytest.raises(tc.MismatchError, match="it differed between the 3 ranks"):
            tc.restore(path, {name: live}, select=name)


def stage(layers, fill=None):
    return Holder(
        {f"{it}.weight": torch.full((2,), float(it if fill is None else fill)) for it in layers}
    )


def save_stages(rank, path):
    tc.save(path, {"model": stage([2 * rank, 2 * rank + 1])}, inference="model")
    tc.restore(path, {"model": (live := stage([2 * rank, 2 * rank + 1], 9))})
    assert_same(live.state, stage([2 * rank, 2 * rank + 1]).state)
    with pytest.raises(tc.MismatchError, match="which only other ranks saved"):
        tc.restore(path, {"model": stage(range(4), 9)})


def test_tensors_under_disjoint_keys_are_united_elsewhere(path):
    run_ranks(2, save_stages, path)
    tc.restore(path, {"model": (whole := stage(range(4), 9))})
    for weights in (whole.state, tc.load(path)["model"], tc.load_inference(path)):
        assert_same(weights, stage(range(4)).state)


def steps_some(rank, path):
    def build():
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Linear(2, 2, bias=False) for _ in range(3)])
        model.register_buffer("first_batch", None)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), lr=0)}

    saved, live = build(), build()
    saved["model"][rank](torch.ones(2)).sum().backward()
    saved["optimizer"].step()
    saved["model"].first_batch = torch.ones(2) if rank == 1 else None
    tc.save(path, saved)
    tc.restore(path, live)
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())
    assert_same(live["model"].first_batch, saved["model"].first_batch)


def test_a_rank_gets_no_slots_and_no_buffer_that_it_did_not_have(path):
    run_ranks(2, steps_some, path)


def ties_on_one_rank(rank, path):
    a = torch.zeros(2)
    tc.save(path, saved := {"a": a, "b": torch.ones(2) if rank else a})
    tc.restore(path, live := {"a": torch.empty(2), "b": torch.empty(2)})
    assert_same(live, saved)


def test_tensors_that_only_one_rank_ties(path):
    run_ranks(2, ties_on_one_rank, path)


def replica_groups_differ(rank, path):
    mesh = init_device_mesh("cpu", (2, 2))

    def on(local):
        return {"w": DTensor.from_local(local, mesh, [Replicate(), Shard(0)])}

    tc.save(path, on(torch.full((2,), float(rank))))
    tc.restore(path, live := on(torch.zeros(2)))
    assert live["w"].to_local().tolist() == [rank, rank]
    flat = DTensor.from_local(torch.zeros(1), init_device_mesh("cpu", (4,)), [Shard(0)])
    with pytest.raises(tc.MismatchError, match="sharded otherwise now"):
        tc.restore(path, {"w": flat})


def test_shards_whose_replicas_differ_make_a_tensor_for_each_replica(path):
    run_ranks(4, replica_groups_differ, path)
    rows = {rank: it.tolist() for rank, it in tc.load(path)["w"].items()}
    assert rows == {0: [0, 0, 1, 1], 1: [0, 0, 1, 1], 2: [2, 2, 3, 3], 3: [2, 2, 3, 3]}


def under_fsdp(rank, path):
    mesh = init_device_mesh("cpu", (2,))
    model, live = (fully_shard(small_model(it), mesh=mesh) for it in range(2))
    model(torch.randn(6, 4) + 100 * rank).sum().backward()
    tc.save_async(path, model, overlap=True).wait()
    tc.restore(path, live)
    assert_same(live[1].running_mean, model[1].running_mean)


def test_buffers_under_fsdp(path):
    run_ranks(2, under_fsdp, path)


def draws(rank, path, saves):
    seed = rank // 2 if saves else 100 + rank
    torch.manual_seed(seed)
    inside = Holder({"generator": random.Random(seed)})
    state = {"torch": torch.Generator().manual_seed(seed), "inside": inside, "rng": tc.RNG()}
    if path:
        (tc.save if saves else tc.restore)(path, state)
    own = torch.rand((), generator=state["torch"]).item()
    return own, inside.state["generator"].random(), torch.rand(()).item()


def test_new_ranks_keep_their_live_generators(path):
    saved = run_ranks(3, draws, path, True)
    assert saved[0] == saved[1] != saved[2]
    assert run_ranks(4, draws, path, False) == [*saved, draws(3, None, False)]
    assert draws(0, path, False) == saved[0]
    assert tc.load(path)["inside"]["generator"][2] == random.Random(1).getstate()
    with pytest.raises(tc.MismatchError, match="saved for each of 3 ranks"):
        tc.restore(path, {"rng": tc.RNG(resize="error")}, select="rng")


def reuses_experts(rank, run):
    model = expert(rank).requires_grad_(False)
    with tc.Manager(run, {"model": model}, reuse=True, overlap=True) as manager:
        for step in range(2):
            manager.save(step)
    tc.restore(run, {"model": (live := expert(9))})
    assert_same(live.state_dict(), model.state_dict())


def test_frozen_tensors_that_differ_are_reused(tmp_path):
    run_ranks(2, reuses_experts, tmp_path)
    assert [it.stat().st_nlink for it in (tmp_path / "1").glob("*.safetensors")] == [2, 2]
