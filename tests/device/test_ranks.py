"""Shards and broadcasts on the devices of real processes."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import torchcairn as tc
from accelerator import (
    DEVICES,
    FIRST,
    IS_SIMULATED,
    NAME,
    counting,
    device_group,
    only_simulated,
    set_number,
    stall,
)
from helpers import assert_same
from ranks import run_ranks

WHOLE = torch.arange(600 * 900.0).view(600, 900)


def sharded(whole, axis):
    local = whole.chunk(dist.get_world_size(), axis)[dist.get_rank()].contiguous().to(FIRST)
    mesh = DeviceMesh.from_group(dist.group.WORLD, NAME)
    return DTensor.from_local(local, mesh, [Shard(axis)])


def save_rows(_rank, path):
    set_number("delay", 3000)
    tc.save_async(
        path, {"x": sharded(WHOLE, 0), "copy": WHOLE.to(FIRST)}, check_replicas=True
    ).wait()


def restore_columns(_rank, path):
    live = {"x": sharded(torch.zeros_like(WHOLE), 1), "copy": torch.zeros_like(WHOLE, device=FIRST)}
    set_number("delay", 20_000)
    tc.restore(path, live, group=dist.group.WORLD, broadcast=True, memory_budget=2**22)
    assert_same(live["copy"], WHOLE)
    assert_same(live["x"].to_local(), sharded(WHOLE, 1).to_local())


def test_rows_on_two_ranks_become_columns_on_three(path):
    run_ranks(2, save_rows, path)
    run_ranks(3, restore_columns, path)


def restore_offloaded(_rank, path):
    def state():
        model = nn.ParameterList([sharded(WHOLE, 0).cpu()])
        return {"model": model, "opt": torch.optim.Adam(model.parameters(), foreach=False)}

    saved = state()
    saved["model"][0].grad = saved["model"][0].detach()
    saved["opt"].step()
    tc.save(path, saved)
    for atomic in (False, True):
        tc.restore(path, live := state(), atomic=atomic)
        slots, expected = (it["opt"].state[it["model"][0]] for it in (live, saved))
        assert live["model"][0].to_local().is_cpu
        assert slots["exp_avg"].to_local().is_cpu
        assert slots["exp_avg"].placements == (Shard(0),)
        assert_same(slots["exp_avg"].to_local(), expected["exp_avg"].to_local())


def test_the_slots_of_offloaded_shards_stay_on_the_host(path):
    run_ranks(2, restore_offloaded, path)


def change_a_dtensor(_rank, path):
    model = nn.ParameterList([sharded(WHOLE, 0)])
    with torch.no_grad():
        model[0].fill_(1)  # The first operator on a DTensor takes long, as does the first save.
        tc.save_async(path, model).wait()
        stall(1)
        handle = tc.save_async(path, model, overlap=True)
        model[0].fill_(2)
    with pytest.raises(tc.ConflictError, match="'0' changed"):
        handle.wait()


def test_a_change_to_a_dtensor_during_an_overlapped_copy_is_a_conflict(path):
    run_ranks(2, change_a_dtensor, path)


def replicas(device, scale):
    small = {f"t{i}": (torch.full([5], i * scale)).to(device) for i in range(100)}
    return small | {"x": (WHOLE * scale).to(device).T, "on_host": torch.full([3], 7 * scale)}


def broadcast(rank, path, is_bound):
    device = DEVICES[rank]  # Nobody makes it the current one.
    live, group = replicas(device, 0), device_group(device if is_bound else None)
    set_number("delay", 1000)
    with counting() if IS_SIMULATED else contextlib.nullcontext() as cost:
        tc.restore(path, live, group=group, broadcast=True, memory_budget=2**22)
    assert_same(live, replicas("cpu", 1))
    return cost


@pytest.mark.skipif(len(DEVICES) < 2, reason="NCCL needs a device for each rank")
@pytest.mark.parametrize("is_bound", [True, False])
def test_a_broadcast_goes_from_device_to_device(path, is_bound):
    tc.save(path, replicas("cpu", 1))
    costs = run_ranks(2, broadcast, path, is_bound)
    if IS_SIMULATED:
        assert sum(it["bytes up"] + it["bytes down"] for it in costs) < WHOLE.nbytes * 1.01
        assert all(it["bytes broadcast"] > WHOLE.nbytes and it["waits"] < 30 for it in costs)


def broadcast_to_a_stuck_device(rank, path):
    live, group = replicas(DEVICES[rank], 0), device_group(DEVICES[rank])
    set_number("stuck broadcasts", rank)
    with pytest.raises(tc.GroupError):
        tc.restore(path, live, group=group, broadcast=True, timeout=3)


@only_simulated
def test_a_broadcast_that_never_ends_is_a_timeout(path):
    tc.save(path, replicas("cpu", 1))
    run_ranks(2, broadcast_to_a_stuck_device, path)


def broadcast_host_tensors(rank, path):
    live = replicas("cpu", 0)
    set_number("delay", 20_000)
    tc.restore(path, live, group=device_group(DEVICES[rank]), broadcast=True, memory_budget=2**22)
    assert_same(live, replicas("cpu", 1))


@pytest.mark.skipif(len(DEVICES) < 2, reason="NCCL needs a device for each rank")
def test_host_tensors_go_through_the_device_that_the_group_is_bound_to(path):
    tc.save(path, replicas("cpu", 1))
    run_ranks(2, broadcast_host_tensors, path)


def receive_for_the_device_then_send_from_the_host(_rank, path):
    live = {"a": torch.zeros(1000, device=FIRST), "b": torch.zeros(1000)}
    set_number("delay", 200_000)
    tc.restore(path, live, group=dist.group.WORLD, broadcast=True)
    assert_same(live, {"a": torch.ones(1000), "b": torch.full([1000], 2.0)})


def test_a_rank_does_not_send_from_a_buffer_that_it_is_still_uploading(path):
    tc.save(path, {"a": torch.ones(1000), "b": torch.full([1000], 2.0)})
    run_ranks(2, receive_for_the_device_then_send_from_the_host, path)


def waits_of_the_replica_check(_rank, path):
    state = replicas(FIRST, 1)
    with counting() as cost:
        tc.save(path, state)
    return cost["waits"]


@only_simulated
def test_the_check_of_replicas_does_not_wait_for_each_tensor(path):
    assert max(run_ranks(2, waits_of_the_replica_check, path)) <= 4


def replicas_on_any_device(rank, path):
    """Rank 0 has them in host memory, and only a device's checksums come down."""
    device = FIRST if rank else "cpu"
    flat = torch.arange(700_001).to(torch.int16).to(device)
    same = {
        "rows": WHOLE.to(device),
        "columns": WHOLE.T.contiguous().to(device).T if rank else WHOLE.clone(),
        "odd": flat[1:],
        "small": torch.ones(3, device=device),
    }
    own = WHOLE.clone()
    own[301, 7] = rank
    set_number("delay", 3000)
    tc.save(path, same | {"own": own.to(device)}, memory_budget=2**20)
    dist.barrier()
    loaded = tc.load(path)
    assert_same({it: loaded[it] for it in same}, same)
    assert_same(loaded["own"][rank], own)


def test_a_device_and_the_host_compare_their_replicas_alike(path):
    run_ranks(2, replicas_on_any_device, path)


def compares_where_it_lies(_rank, path):
    model = nn.ParameterList([torch.ones(2**20, device=FIRST) for _ in range(4)])
    with counting() as grown:
        tc.save_async(path, model, overlap=True).wait()
    samples = 2 * len(model) * 256 * 32  # Before and after the overlapped copy.
    return (grown["bytes down"] - samples) / 2**24, grown["unpinned bytes"]


@only_simulated
def test_comparing_replicas_brings_next_to_nothing_to_the_host(path):
    for share, unpinned in run_ranks(2, compares_where_it_lies, path):
        assert 0.5 <= share < 0.501
        assert unpinned == 0
