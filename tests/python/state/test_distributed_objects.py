"""Subclasses inside DTensors, and attributes that differ between ranks."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import torchcairn as tc
from helpers import assert_same
from ranks import run_ranks
from subclasses import Rounding, Scaled, parts
from wrappers import Attributes


def matrix(seed):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(seed))


def sharded(seed, device="cpu", **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    local = matrix(seed).chunk(mesh.size())[dist.get_rank()].to(device)
    return DTensor.from_local(Scaled.of(local, **options), mesh, [Shard(0)])


def save(_rank, path, is_flat):
    tc.save(path, {"w": sharded(0, is_flat=is_flat)})


def restore(_rank, path, is_flat, device="cpu"):
    tc.restore(path, {"w": (live := sharded(1, device, is_flat=is_flat))})
    assert_same(parts(live._local_tensor), parts(sharded(0, is_flat=is_flat)._local_tensor))


def test_parts_that_are_cut_like_the_whole_restore_on_any_mesh(path):
    run_ranks(2, save, path, False)
    run_ranks(3, restore, path, False)
    run_ranks(3, restore, path, False, "meta")
    tc.restore(path, {"w": (whole := Scaled.of(matrix(1)))})
    assert_same(parts(whole), parts(Scaled.of(matrix(0))))
    tc.save(path, {"w": whole})
    run_ranks(2, restore, path, False)


def refuse(rank, path):
    with pytest.raises(tc.MismatchError, match=r"w: .*mesh that saved it"):
        restore(rank, path, True)


def test_other_parts_restore_on_their_own_mesh_alone(path):
    run_ranks(2, save, path, True)
    run_ranks(2, restore, path, True)
    run_ranks(3, refuse, path)
    with pytest.raises(tc.MismatchError):
        tc.restore(path, {"w": Scaled.of(matrix(1), is_flat=True)})


def optimizer_state():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weight = torch.nn.Parameter(distribute_tensor(matrix(2), mesh, [Shard(0)]))
    return {"w": weight, "opt": torch.optim.Adam([weight])}


def save_slot(_rank, path, is_flat):
    state = optimizer_state()
    state["opt"].state[state["w"]] = {"step": 1, "exp_avg": sharded(0, is_flat=is_flat)}
    tc.save(path, state)


def restore_slot(_rank, path, is_flat):
    with torch.serialization.safe_globals([Scaled, Rounding]):
        try:
            tc.restore(path, state := optimizer_state())
        except tc.MismatchError as error:
            return str(error)
    slot, expected = state["opt"].state[state["w"]]["exp_avg"], sharded(0, is_flat=is_flat)
    assert (slot.shape, slot.placements) == (expected.shape, expected.placements)
    assert_same(parts(slot._local_tensor), parts(expected._local_tensor))
    return "exact"


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_fresh_optimizer_gets_sharded_subclasses(path, is_flat):
    run_ranks(2, save_slot, path, is_flat)
    assert run_ranks(2, restore_slot, path, is_flat) == ["exact"] * 2
    for outcome in run_ranks(3, restore_slot, path, is_flat):
        assert "mesh that saved it" in outcome if is_flat else outcome == "exact"


@dataclasses.dataclass
class Settings:
    rate: float


def settings(rate, **further):
    vars(made := Settings(rate)).update(further)
    return made


def save_settings(rank, path):
    tc.save(path, {"settings": settings(0.5, shard=rank, shared="all")})


def restore_settings(_rank, path):
    tc.restore(path, {"settings": (live := settings(0, shard=-1, shared=""))})
    return vars(live)


def test_an_attribute_that_differs_between_ranks_is_each_ranks_own(path):
    run_ranks(2, save_settings, path)
    expected = [{"rate": 0.5, "shard": it, "shared": "all"} for it in (0, 1)]
    assert run_ranks(2, restore_settings, path) == expected
    with pytest.raises(tc.MismatchError, match=r"settings\.shard: it differed"):
        restore_settings(0, path)


def resume_own_keys(rank, path):
    tc.save(path, {"stream": Attributes(offsets={f"file{rank}": 5})})
    tc.restore(path, {"stream": (live := Attributes(offsets={}))})
    return live.offsets


def test_an_object_whose_keys_differ_between_ranks_is_not_united(path):
    assert run_ranks(2, resume_own_keys, path) == [{"file0": 5}, {"file1": 5}]
