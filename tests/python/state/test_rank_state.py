"""Shards that describe themselves, and the position in the data."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import torchcairn as tc
from helpers import assert_same
from ranks import run_ranks

WHOLE = torch.arange(12.0).view(6, 2)


def save_uneven(_rank, path):
    mesh, layers = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp")), []
    for rows in range(1, 26):
        layers.append(layer := torch.nn.Linear(1, rows, bias=False))
        layer.weight.data.copy_(torch.arange(rows)[:, None])
        fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    tc.save(path, layers)


def test_uneven_rows_under_fsdp_over_tensor_parallelism(path):
    run_ranks(6, save_uneven, path)
    rows = [it["weight"].flatten().tolist() for it in tc.load(path)]
    assert rows == [list(range(it)) for it in range(1, 26)]


def described(rank, scale):
    rows = 6 // dist.get_world_size()
    locals_ = [WHOLE[rank * rows :][:rows] * scale for _ in range(2)]
    fields, at = locals_[0], (rank * rows, 0)
    fields.global_shape, fields.global_offsets = (6, 2), (at,)
    fields.local_offsets, fields.local_sizes = ((0, 0),), ((rows, 2),)
    sharded = init_from_local_shards([Shard.from_tensor_and_offsets(locals_[1], at, rank)], 6, 2)
    return {"fields": fields, "sharded": sharded}, locals_


def save_described(rank, path):
    tc.save(path, described(rank, 1)[0])


def restore_described(rank, path):
    state, shards = described(rank, 0)
    tc.restore(path, state)
    assert_same(shards, described(rank, 1)[1])


def test_shards_that_describe_themselves(path):
    run_ranks(2, save_described, path)
    assert_same(tc.load(path), {"fields": WHOLE, "sharded": WHOLE})
    run_ranks(3, restore_described, path)


def test_an_object_that_lists_its_chunks(path):
    tc.save(path, {"x": LocalShardsWrapper(list(WHOLE.split(1, 1)), [(0, 0), (0, 1)])})
    assert_same(tc.load(path), {"x": WHOLE})


def test_a_loader_refuses_another_number_of_replicas(path):
    def loader(replicas):
        sampler = StatefulDistributedSampler(range(24), replicas, 0, shuffle=False)
        return {"data": StatefulDataLoader(range(24), 2, sampler=sampler)}

    next(iter((saved := loader(2))["data"]))
    tc.save(path, saved)
    with pytest.raises(tc.MismatchError, match=r"data: saved with replicas=2.*BatchSampler"):
        tc.restore(path, loader(3))
    tc.restore(path, live := loader(2))
    assert next(iter(live["data"])).tolist() == [4, 6]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("count", [22, 24, 29])
def test_each_sample_comes_once_when_the_ranks_change(path, count, workers):
    def loaders(size):
        for rank in range(size):
            sampler = tc.BatchSampler(range(count), 3, rank=rank, num_replicas=size)
            sampler.set_epoch(1)
            yield StatefulDataLoader(range(count), batch_sampler=sampler, num_workers=workers)

    seen = []
    for loader in loaders(2):
        seen += [batch for _, batch in zip(range(2), loader, strict=False)]
        tc.save(path, loader)
    rest = []
    for loader in loaders(3):
        tc.restore(path, loader)
        rest.append(list(loader))
    assert len(set(map(len, rest))) == 1
    assert sorted(torch.cat(seen + rest[0] + rest[1] + rest[2]).tolist()) == list(range(count))


def test_a_sampler_that_workers_have_read_ahead_is_refused(path):
    sampler = tc.BatchSampler(range(20), 2)
    next(iter(torch.utils.data.DataLoader(range(20), batch_sampler=sampler, num_workers=1)))
    with pytest.raises(tc.UnsupportedError, match="StatefulDataLoader"):
        tc.save(path, {"sampler": sampler})
