"""Shards that describe themselves in DCP's ways, on another number of ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

import torchcairn as tc
from helpers import assert_same
from ranks import run_ranks

WHOLE = torch.arange(1.0, 16.0).view(5, 3)


def own_rows():
    """Every nth. On six ranks, the last has none."""
    return list(range(len(WHOLE)))[dist.get_rank() :: dist.get_world_size()]


def padded(whole):
    """This rank's rows in reverse, after a row of padding."""
    return torch.cat([torch.zeros(1, 3), whole[own_rows()[::-1]]])


def with_fields(whole):
    parameter, rows = nn.Parameter(padded(whole)), own_rows()
    parameter.global_shape = tuple(whole.shape)
    parameter.global_offsets = tuple((it, 0) for it in rows)
    parameter.local_offsets = tuple((len(rows) - it, 0) for it in range(len(rows)))
    parameter.local_sizes = ((1, 3),) * len(rows)
    return parameter


def trained(steps, *, sharded, start=WHOLE):
    model = nn.Module()
    model.weight = with_fields(start) if sharded else nn.Parameter(start.clone())
    state = {"model": model, "opt": torch.optim.Adam(model.parameters(), 0.5)}
    train(state, steps)
    return state


def train(state, steps):
    weight = state["model"].weight
    for step in steps:
        gradient = WHOLE - step
        weight.grad = padded(gradient) if hasattr(weight, "global_shape") else gradient
        state["opt"].step()


def contents(state):
    weight = state["model"].weight
    return {"weight": weight} | state["opt"].state[weight]


def save_slots(_rank, path):
    tc.save(path, trained(range(2), sharded=True), check_replicas=True)


def restore_slots(_rank, path):
    live = trained([], sharded=True, start=-WHOLE)
    for _ in ("fresh", "used"):
        tc.restore(path, live)
        assert_same(contents(live), contents(expected := trained(range(2), sharded=True)))
        for state in (live, expected):
            train(state, [2])
        assert_same(contents(live), contents(expected))


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 6), (6, 2)])
def test_slots_of_parameters_with_shard_fields(path, before, after):
    run_ranks(before, save_slots, path)
    tc.restore(path, plain := trained([], sharded=False, start=-WHOLE))
    torch.testing.assert_close(contents(plain), contents(trained(range(2), sharded=False)))
    run_ranks(after, restore_slots, path)


class Rows:
    """Not a tensor: it has only DCP's three methods."""

    def __init__(self, whole):
        self.rows = {(it, 0): whole[it : it + 1].clone() for it in own_rows()}

    def __create_chunk_list__(self):
        return [ChunkStorageMetadata(torch.Size(at), it.shape) for at, it in self.rows.items()]

    def __get_tensor_shard__(self, index):
        return self.rows[tuple(index.offset)]

    def __create_write_items__(self, key, _):
        return [
            WriteItem(
                MetadataIndex(key, it.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(it, TensorProperties(WHOLE.dtype), WHOLE.shape),
            )
            for it in self.__create_chunk_list__()
        ]


class Holder:
    """Its state is filled where it lies, as DCP does."""

    def __init__(self, rows):
        self.rows = rows

    def state_dict(self):
        return {"rows": self.rows}

    def load_state_dict(self, state):
        assert state["rows"] is self.rows


def chunked(whole):
    """The state, and the tensors in it."""
    alone, held, wrapped = (Rows(whole) for _ in range(3))
    local = LocalShardsWrapper(list(wrapped.rows.values()), list(wrapped.rows))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    dtensor = DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
    state = {"alone": alone, "held": Holder(held), "dtensor": dtensor}
    return state, [it.rows for it in (alone, held, wrapped)]


def save_chunks(_rank, path):
    tc.save(path, chunked(WHOLE)[0])


def restore_chunks(_rank, path):
    state, tensors = chunked(-WHOLE)
    tc.restore(path, state)
    assert_same(tensors, chunked(WHOLE)[1])


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1)])
def test_objects_that_list_their_chunks(path, before, after):
    run_ranks(before, save_chunks, path)
    assert_same(tc.load(path), {"alone": WHOLE, "held": {"rows": WHOLE}, "dtensor": WHOLE})
    run_ranks(after, restore_chunks, path)


def flat_range(rank, size, fill):
    share = -(-105 // size)
    local = torch.arange(rank * share, (rank + 1) * share) * fill
    return tc.Sharded(local, (3, 5, 7), start=rank * share)


def save_flat_ranges(rank, path):
    tc.save(path, {"w": flat_range(rank, 2, 1)})


def restore_flat_ranges(rank, path):
    tc.restore(path, state := {"w": flat_range(rank, 4, 0)})
    return state["w"].local.tolist()


def test_a_range_of_the_flattened_tensor(path):
    run_ranks(2, save_flat_ranges, path)
    assert torch.equal(tc.load(path)["w"], torch.arange(105).view(3, 5, 7))
    parts = run_ranks(4, restore_flat_ranges, path)
    assert [it for part in parts for it in part] == [*range(105), 0, 0, 0]
    with pytest.raises(tc.InvalidArgumentError, match="boxes or a start"):
        tc.save(path, {"w": tc.Sharded(torch.ones(2), [2])})
