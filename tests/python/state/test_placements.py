"""Random shapes, meshes and placements. PyTorch cuts each tensor, so it says where elements lie."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import torchcairn as tc
from helpers import assert_same
from ranks import run_ranks

CASES = 400
FSDP_SHARE = 0.1  # These take PyTorch fifty times as long.
SIZES = (0, 1, 2, 3, 5, 7, 8, 11, 12, 19, 24, 48)
MESHES = {
    6: [(6,), (2, 3), (3, 2), (1, 3, 2)],
    8: [(8,), (2, 4), (4, 2), (2, 2, 2)],
}


def wholes():
    draw = random.Random(0)
    shapes = [draw.choices(SIZES, k=draw.randint(1, 3)) for _ in range(CASES)]
    return [torch.arange(1.0, 1 + math.prod(it)).view(it) for it in shapes]


def meshes(draw):
    """Those whose ranks ascend along each dimension, and the others."""
    size = dist.get_world_size()
    ascending, shuffled = [], []
    for shape in MESHES[size]:
        names = ("copy", "dp", "tp")[-len(shape) :]
        by_columns = torch.arange(size).view(shape[::-1]).permute(*reversed(range(len(shape))))
        for ranks in (torch.arange(size).view(shape), by_columns)[: len(shape)]:
            ascending.append(DeviceMesh("cpu", ranks.tolist(), mesh_dim_names=names))
        shuffled.append(DeviceMesh("cpu", torch.tensor(draw.sample(range(size), size)).view(shape)))
    return ascending, shuffled


def cuts_in_two_steps():
    """PyTorch 2.9 does not, so there only fully_shard is followed on uneven strided shards."""
    shards, _ = _StridedShard(0, split_factor=2)._split_tensor(
        torch.arange(6), 2, with_padding=False
    )
    return shards[0].tolist() == [0, 1, 3, 4]


def random_placements(draw, shape, mesh, *, uneven_strides):
    axes = [draw.randrange(len(shape)) for _ in mesh.shape]
    factors = draw.choices((None, 1, 1, 2, 3, 4), k=mesh.ndim)  # None replicates.
    parts = [1] * len(shape)
    for axis, factor, size in zip(axes, factors, mesh.shape, strict=True):
        parts[axis] *= factor * size if factor else 1
    placements, later = [], [1] * len(shape)
    for axis, factor, size in reversed(list(zip(axes, factors, mesh.shape, strict=True))):
        if factor is None:
            placements.append(Replicate())
            continue
        # If fully_shard could have made it, distribute_tensor cuts it alike only when it is even.
        is_clear = shape[axis] % parts[axis] == 0 or (uneven_strides and later[axis] % factor)
        is_strided = factor > 1 and is_clear
        placements.append(_StridedShard(axis, split_factor=factor) if is_strided else Shard(axis))
        later[axis] *= size
    return placements[::-1]


def by_fsdp(draw, whole, mesh):
    """Over tensor parallelism, if the mesh has a dimension for it."""
    if mesh.ndim > 1:
        placement = draw.choice([Replicate(), Shard(0), Shard(0), Shard(whole.ndim - 1)])
        whole = distribute_tensor(whole, mesh["tp"], [placement], src_data_rank=None)
        mesh = mesh[mesh.mesh_dim_names[:-1]]
    module = nn.Module()
    module.weight = nn.Parameter(whole, requires_grad=False)
    return fully_shard(module, mesh=mesh).weight


def distributed(seed):
    draw, uneven_strides = random.Random(seed), cuts_in_two_steps()
    ascending, shuffled = meshes(draw)
    tensors = []
    for whole in wholes():
        if draw.random() < FSDP_SHARE:
            # It goes by sorted ranks, as collectives do, so it contradicts a shuffled mesh.
            tensors.append(by_fsdp(draw, whole, draw.choice(ascending)))
            continue
        mesh = draw.choice(ascending + shuffled)
        placements = random_placements(draw, whole.shape, mesh, uneven_strides=uneven_strides)
        for axis in range(mesh.ndim):
            if (mesh.mesh.diff(dim=axis) < 0).any():  # A shard there would be refused.
                placements[axis] = Replicate()
        tensors.append(distribute_tensor(whole, mesh, placements, src_data_rank=None))
    return tensors


def label(tensor):
    return f"{list(tensor.shape)} as {tensor.placements} on {tensor.device_mesh.mesh.tolist()}"


def save(_rank, path):
    tc.save(path, tensors := distributed(1), check_replicas=True)
    return [label(it) for it in tensors]


def restore_and_save(_rank, source, path, seed):
    tensors = distributed(seed)
    expected = [it.to_local().clone() for it in tensors]
    for tensor in tensors:
        tensor.to_local().zero_()
    tc.restore(source, tensors)
    for tensor, shard in zip(tensors, expected, strict=True):
        assert_same(tensor.to_local(), shard, label(tensor))
    tc.save(path, tensors, check_replicas=True)
    return [label(it) for it in tensors]


def assert_loads_whole(path, labels):
    for loaded, whole, name in zip(tc.load(path), wholes(), labels, strict=True):
        assert_same(loaded, whole, name)


def test_each_element_lies_where_pytorch_puts_it(tmp_path):
    first, second, third = (tmp_path / it for it in "123")
    assert_loads_whole(first, run_ranks(6, save, first)[0])
    assert_loads_whole(second, run_ranks(8, restore_and_save, first, second, 2)[0])
    assert_loads_whole(third, run_ranks(6, restore_and_save, second, third, 3)[0])


def use_a_descending_mesh(_rank, path):
    def spread(mesh, *placements):
        return {"w": distribute_tensor(torch.arange(4.0), mesh, placements, src_data_rank=None)}

    down = DeviceMesh("cpu", [1, 0])
    tc.save(path, spread(DeviceMesh("cpu", [0, 1]), Shard(0)))
    for operation in (tc.save, tc.restore):
        with pytest.raises(tc.UnsupportedError, match=r"'w'.* do not ascend.*init_device_mesh"):
            operation(path, spread(down, Shard(0)))
        operation(path, spread(down, Replicate()))
        operation(path, spread(DeviceMesh("cpu", [[1], [0]]), Replicate(), Shard(0)))


def test_a_mesh_on_which_pytorch_contradicts_itself_is_refused(path):
    run_ranks(2, use_a_descending_mesh, path)
    assert_same(tc.load(path), {"w": torch.arange(4.0)})
