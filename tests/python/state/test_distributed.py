"""Saving on one mesh and restoring on another, with real processes."""

import itertools
import logging
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import torchcairn as tc
from helpers import assert_same, data_files, drop_from_cache, flip_data_bit, small_model, train
from parallel_plans import whole
from ranks import bytes_read, new_store, run_ranks


def parallel_state(plan, seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(nn.Linear(4, 10), nn.Tanh(), nn.Linear(10, 5), nn.LayerNorm(5))
    size = dist.get_world_size() if plan != "plain" else 1
    styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    if plan == "fsdp+tp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        fully_shard(parallelize_module(model, mesh["tp"], styles), mesh=mesh["dp"])
    elif plan == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "dp")))
    elif plan == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    elif plan == "tp":
        parallelize_module(model, init_device_mesh("cpu", (size,)), styles)
    elif plan == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    return {"model": model, "opt": torch.optim.AdamW(model.parameters(), foreach=False)}


def gathered(state):
    model = getattr(state["model"], "module", state["model"])
    slots = {name: state["opt"].state[parameter] for name, parameter in model.named_parameters()}
    return whole({"model": dict(model.state_dict()), "slots": slots})


def train_and_save(rank, plan, folder):
    state = parallel_state(plan, 0)
    train(*state.values(), range(3))
    tc.save(folder / "saved", state)
    expected = gathered(state)
    if rank == 0:
        torch.save(expected, folder / "saved.pt")
    train(*state.values(), range(3, 5))
    expected = gathered(state)
    if rank == 0:
        torch.save(expected, folder / "continued.pt")


def restore_and_train(rank, plan, folder, exact, device="cpu"):
    state = parallel_state(plan, 1, device)
    tc.restore(folder / "saved", state)
    assert_same(gathered(state), torch.load(folder / "saved.pt"))
    for parameter in state["model"].parameters():
        slot = state["opt"].state[parameter]["exp_avg"]
        assert getattr(slot, "placements", None) == getattr(parameter, "placements", None)
    train(*state.values(), range(3, 5))
    compare = assert_same if exact else torch.testing.assert_close
    compare(gathered(state), torch.load(folder / "continued.pt"))


def test_fsdp_with_tp_restores_on_any_mesh(tmp_path):
    run_ranks(4, train_and_save, "fsdp+tp", tmp_path)
    layout = tc.inspect(tmp_path / "saved").tensors["model.0.weight"].layout
    assert layout == "[StridedShard(0, 2), Shard(0)] on dp=2,tp=2"
    assert_same(
        dict(tc.load(tmp_path / "saved")["model"]), torch.load(tmp_path / "saved.pt")["model"]
    )
    run_ranks(4, restore_and_train, "fsdp+tp", tmp_path, True)
    run_ranks(3, restore_and_train, "fsdp", tmp_path, False)
    run_ranks(2, restore_and_train, "fsdp", tmp_path, False, "meta")
    restore_and_train(0, "plain", tmp_path, False)


def save_untrained(_rank, path):
    tc.save(path, parallel_state("fsdp+tp", 0)["model"])


def test_uneven_strided_shards_make_the_model_that_they_were_cut_from(path):
    """This does not rely on PyTorch to gather them."""
    run_ranks(4, save_untrained, path)
    assert_same(tc.load(path), parallel_state("plain", 0)["model"].state_dict())


@pytest.mark.parametrize(("plan", "size"), [("hsdp", 4), ("tp", 2), ("ddp", 2)])
def test_to_and_from_one_process(tmp_path, plan, size):
    run_ranks(size, train_and_save, plan, tmp_path)
    restore_and_train(0, "plain", tmp_path, False)
    train_and_save(0, "plain", tmp_path)
    run_ranks(size, restore_and_train, plan, tmp_path, False)


def real_dtensors(seed):
    """Every pair of placements on a 2x2 mesh, and sub-meshes, with uneven and empty shards."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    choices = [
        Replicate(),
        Shard(0),
        Shard(1),
        _StridedShard(0, split_factor=2),
        _StridedShard(1, split_factor=3),
    ]
    layouts = [(mesh, list(pair)) for pair in itertools.product(choices, repeat=2)]
    layouts += [(mesh["tp"], [Shard(0)]), (mesh["dp"], [Shard(1)])]
    random.Random(seed).shuffle(layouts)
    wholes, tensors = {}, {}
    for rows, (i, (on, placements)) in itertools.product((1, 5, 8, 16, 19), enumerate(layouts)):
        full = wholes[f"{rows}_{i}"] = torch.arange(rows * 7).view(rows, 7) + i
        local = full
        for placement, size, index in zip(placements, on.shape, on.get_coordinate(), strict=True):
            if not placement.is_replicate():
                local = placement._split_tensor(local, size, with_padding=False)[0][index]
        tensors[f"{rows}_{i}"] = DTensor.from_local(
            local.clone(), on, placements, shape=full.shape, stride=full.stride()
        )
    return wholes, tensors


def reshard_real_dtensors(rank, path):
    wholes, tensors = real_dtensors(0)
    tc.save(path, tensors)
    assert_same(tc.load(path), wholes)
    _, expected = real_dtensors(1)
    _, targets = real_dtensors(1)
    for target in targets.values():
        target.to_local().zero_()
    tc.restore(path, targets)
    for key, target in targets.items():
        assert_same(target.to_local(), expected[key].to_local(), key)

    mesh = init_device_mesh("cpu", (2, 2))
    strided = [_StridedShard(0, split_factor=2), Shard(0)]
    for rows, held in [(8, [[0, 1], [4, 5], [2, 3], [6, 7]]), (5, [[0, 1], [3], [2], [4]])]:
        local = torch.tensor(held[rank])
        tc.save(path, DTensor.from_local(local, mesh, strided, shape=(rows,), stride=(1,)))
        assert tc.load(path).tolist() == list(range(rows))
    for placements in (
        [Shard(0), Shard(0)],
        strided,
        [_StridedShard(0, split_factor=2), Replicate()],
    ):
        tc.save(path, distribute_tensor(torch.arange(16), mesh, placements))
        assert tc.load(path).tolist() == list(range(16))


def test_shard_arithmetic_agrees_with_real_dtensors(path):
    run_ranks(4, reshard_real_dtensors, path)


def save_by_hand(rank, path):
    fused = torch.arange(16.0).view(16, 1)
    start = 2 * (rank // 2) + 4 * (rank % 2)
    halves = [(slice(start + half, start + half + 2),) for half in (0, 8)]
    uneven = [((0,), (0,)), ((0,), (1,)), ((1,), (7,)), ((8,), (2,))][rank]
    state = {
        "fused": tc.Sharded(torch.cat([fused[box] for box in halves]), (16, 1), halves),
        "uneven": tc.Sharded(torch.arange(10).narrow(0, *uneven[0], *uneven[1]), (10,), [uneven]),
    }
    tc.save(path, state)
    columns = tc.Sharded(torch.zeros(4, 1), (16, 1), [((4 * rank, 0), (4, 1))])
    tc.restore(path, {"fused": columns}, select="fused")
    assert columns.local.flatten().tolist() == list(range(4 * rank, 4 * rank + 4))

    mesh = init_device_mesh("cpu", (4,))
    cases = [
        (
            tc.Sharded(torch.ones(1), (5,), [((rank,), (1,))]),
            tc.MismatchError,
            r"'x'.*no shard holds \[4:5\]",
        ),
        (
            tc.Sharded(torch.ones(2), (5,), [((rank,), (2,))]),
            tc.MismatchError,
            r"'x'.*\[1:2\], on ranks 0 and 1",
        ),
        (
            tc.Sharded(torch.ones(3), (8,), [((2 * rank,), (2,))]),
            tc.InvalidArgumentError,
            "'x'.*local tensor",
        ),
        (
            DTensor.from_local(torch.ones(2), mesh, [Partial()]),
            tc.UnsupportedError,
            "'x'.*redistribute",
        ),
        (
            DTensor.from_local(torch.ones(rank), mesh, [Shard(0)], shape=(6,), stride=(1,)),
            tc.InvalidArgumentError,
            "'x'.*use Sharded",
        ),
        (object() if rank == 2 else 1, tc.UnsupportedError, "rank 2.*'x'"),
        (
            tc.Sharded(torch.ones(2), (8 + rank // 3,), [((2 * rank,), (2,))]),
            tc.MismatchError,
            r"'x' is a float32\[8\] tensor on rank 0.*rank 3",
        ),
    ]
    for thing, error, complaint in cases:
        with pytest.raises(error, match=complaint):
            tc.save(path, {"x": thing})
    with pytest.raises(tc.GroupError, match="rank 1 is in the save to"):
        tc.save(path / str(rank), {})


def test_shards_by_hand_and_what_is_refused_on_all_ranks(path):
    store = new_store()
    run_ranks(4, save_by_hand, path, store=store)
    assert_same(
        tc.load(path), {"fused": torch.arange(16.0).view(16, 1), "uneven": torch.arange(10)}
    )
    assert len(list(path.iterdir())) == 1 + 4
    assert not [key for key in store.list_keys() if "torchcairn" in key]


def save_per_rank(rank, path):
    model = small_model()
    model[1].running_mean.fill_(rank + 1)
    torch.manual_seed(rank)
    state = {
        "model": model,
        "cursor": tc.PerRank(
            {
                "position": rank,
                "seen": torch.full((rank,), rank),
                "big": bytes(9 * 2**20 * (rank == 1)),
            }
        ),
        "own mean": tc.PerRank(model[1].running_mean),
        "rng": tc.RNG(),
    }
    tc.save(path, state, check_replicas=True)
    draw = torch.rand(1)
    state["cursor"] = tc.PerRank(None)
    model[1].running_mean.zero_()
    tc.restore(path, state)
    assert state["cursor"].value["seen"].tolist() == [rank] * rank
    assert (torch.rand(1), model[1].running_mean[0]) == (draw, rank + 1)

    with pytest.raises(tc.MismatchError, match="'x' differs between ranks 0 and 3"):
        tc.save(path, {"x": torch.full((3,), rank // 3)}, check_replicas=True)


def restore_per_rank(rank, path, saved_size):
    model = small_model(1)
    with pytest.raises(tc.MismatchError, match="cursor: saved for each of 4 ranks"):
        tc.restore(path, {"model": model, "cursor": tc.PerRank(None)}, select=["model", "cursor"])
    kept, wrapped = tc.PerRank("live", resize="keep"), tc.PerRank(None, resize="wrap")
    for cursor in (kept, wrapped):
        tc.restore(path, {"model": model, "cursor": cursor}, select=["model", "cursor"])
    assert (kept.value, wrapped.value["position"]) == ("live", rank % saved_size)
    assert_same(model[0].weight, small_model()[0].weight)


def test_per_rank_state(path):
    run_ranks(4, save_per_rank, path)
    loaded = tc.load(path)
    assert [loaded["cursor"][rank]["position"] for rank in range(4)] == [0, 1, 2, 3]
    assert loaded["model"]["1.running_mean"][0] == 1, "buffers come from the lowest rank"
    run_ranks(2, restore_per_rank, path, 4)
    run_ranks(5, restore_per_rank, path, 4)


def pipeline_stage(rank, path):
    def make(seed):
        torch.manual_seed(seed)
        stage = nn.ModuleDict({f"layer{rank}": nn.Linear(4, 4)})
        return {"model": stage, "opt": torch.optim.Adam(stage.parameters())}

    saved, live = make(rank), make(9)
    train(saved["model"][f"layer{rank}"], saved["opt"], range(2))
    tc.save(path, saved)
    with pytest.raises(tc.MismatchError, match=f"unused.*layer{1 - rank}"):
        tc.restore(path, live)
    tc.restore(path, live, group=dist.group.WORLD).assert_consumed()
    assert_same(live["opt"].state_dict(), saved["opt"].state_dict())


def test_pipeline_stages_hold_different_subtrees(path):
    run_ranks(2, pipeline_stage, path)
    model = nn.ModuleDict({"layer0": nn.Linear(4, 4), "layer1": nn.Linear(4, 4)})
    optimizer = torch.optim.Adam(model.parameters())
    tc.restore(path, {"model": model, "opt": optimizer})
    assert [slots["step"] for slots in optimizer.state.values()] == [2] * 4


def count_reads(rank, path):
    # As under a launcher. A lone process reads cold pages directly, which the kernel's count omits.
    os.environ["WORLD_SIZE"] = "4"
    mesh = init_device_mesh("cpu", (4,))
    matrix = torch.arange(4096 * 4096, dtype=torch.int32).view(4096, 4096)
    rows = DTensor.from_local(matrix.chunk(4)[rank], mesh, [Shard(0)])
    state = {"sharded": rows, "replica": matrix, "norm": small_model()[1]}
    state["norm"].running_mean.fill_(5)
    tc.save(path, state)

    def restore(target, **options):
        drop_from_cache(data_files(path))
        before = bytes_read()
        tc.restore(path, target, select=list(target), **options)
        return (bytes_read() - before) / matrix.nbytes

    shares = {}
    for key, axis in itertools.product(("sharded", "replica"), (0, 1)):
        expected = matrix.chunk(4, axis)[rank]
        target = DTensor.from_local(
            torch.zeros(expected.shape, dtype=torch.int32), mesh, [Shard(axis)]
        )
        shares[key, axis] = restore({key: target})
        assert torch.equal(target.to_local(), expected)
    target = {"replica": torch.zeros_like(matrix), "norm": small_model()[1]}
    shares["broadcast"] = restore(target, group=dist.group.WORLD, broadcast=True)
    assert torch.equal(target["replica"], matrix)
    assert target["norm"].running_mean.tolist() == [5] * 8
    return shares


def test_ranks_share_the_writing_and_read_only_what_they_need(path):
    results = run_ranks(4, count_reads, path)
    for rank, shares in enumerate(results):
        written = sum(file.stat().st_size for file in path.glob(f"*-{rank}-*.safetensors"))
        assert written == pytest.approx(2 * 2**26 / 4, rel=0.01)
        for key, axis in itertools.product(("sharded", "replica"), (0, 1)):
            assert 0.25 <= shares[key, axis] <= 0.25 * 1.1
    assert 1 <= sum(shares["broadcast"] for shares in results) <= 1.1


def save_in_subgroups(rank, folder):
    group, _ = dist.new_subgroups(2)
    tc.save(folder / f"pair{rank // 2}", {"rank": tc.PerRank(rank)}, group=group)
    if rank == 3:
        tc.save(folder / "alone", {"rank": rank}, local=True)


def test_another_group_or_none(tmp_path):
    run_ranks(4, save_in_subgroups, tmp_path)
    assert tc.load(tmp_path / "pair1") == {"rank": {0: 2, 1: 3}}
    assert tc.load(tmp_path / "alone") == {"rank": 3}


def save_without(rank, path, absent):
    warnings = []
    logging.getLogger("torchcairn").addFilter(lambda record: warnings.append(record.getMessage()))
    if rank != absent:
        with pytest.raises(tc.GroupError, match=f"rank {absent} .*local=True"):
            tc.save(path, {"x": 1}, timeout=2)
        assert any(f"rank {absent} to join" in line and "local=True" in line for line in warnings)
    dist.barrier()
    assert tc.load(path) == {"x": 0}
    dist.barrier()
    tc.save(path, {"x": 2})


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_arrives_is_named_and_the_group_recovers(path, absent):
    tc.save(path, {"x": 0})
    run_ranks(2, save_without, path, absent)
    assert tc.load(path) == {"x": 2}


def die_while_writing(rank, path, victim):
    def kill_when_writing():
        while len(list(path.glob(f"*-{rank}-0.safetensors"))) < 1 + (rank == 0):
            time.sleep(0.0005)
        os.kill(os.getpid(), signal.SIGKILL)

    state = {"x": tc.PerRank(torch.ones(64 * 2**20 if rank == victim else 1))}
    if rank == victim:
        threading.Thread(target=kill_when_writing).start()
    dist.barrier()
    with pytest.raises(tc.GroupError, match=f"rank {victim} "):
        tc.save(path, state, timeout=4)


def save_again(rank, path):
    tc.save(path, {"x": tc.PerRank(torch.tensor(rank))})


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_killed_mid_save_leaves_the_old_checkpoint(path, victim):
    tc.save(path, {"x": torch.arange(3)})
    run_ranks(3, die_while_writing, path, victim, dying=[victim])
    assert tc.load(path)["x"].tolist() == [0, 1, 2]
    run_ranks(3, save_again, path)
    assert len(list(path.iterdir())) == 1 + 3


def restore_damaged(rank, path):
    tc.save(path, {"x": tc.PerRank(torch.ones(4))})
    if rank == 0:
        data_files(path)[0].rename(path / "aside")
        damaged = flip_data_bit(path)
        (path / "aside").rename(str(damaged).replace("-1-0.", "-0-0."))
    dist.barrier()
    with pytest.raises(tc.CorruptionError, match=r"rank 1: 'x\.1' fails its checksum"):
        tc.restore(path, {"x": tc.PerRank(torch.ones(4))}, group=dist.group.WORLD)

    class Fussy:
        def state_dict(self):
            return {"a": 1}

        def load_state_dict(self, _):
            assert rank == 0

    tc.save(path, Fussy())
    with pytest.raises(tc.MismatchError, match="rank 1: "):
        tc.restore(path, Fussy(), group=dist.group.WORLD)


def test_a_failed_restore_is_raised_on_all_ranks(path):
    run_ranks(2, restore_damaged, path)


def save_between_collectives(rank, folder):
    total = torch.zeros(1)
    for step in range(50):
        handle = tc.save_async(folder / str(step), {"total": total, "rank": tc.PerRank(rank)})
        dist.all_reduce(total.add_(1))
        total /= 2
        dist.barrier()
    handle.wait()


def test_background_saves_beside_collectives(tmp_path):
    store = new_store()
    run_ranks(2, save_between_collectives, tmp_path, store=store)
    assert [tc.load(tmp_path / str(step))["total"] for step in range(50)] == list(range(50))
    assert not [key for key in store.list_keys() if "torchcairn" in key]
