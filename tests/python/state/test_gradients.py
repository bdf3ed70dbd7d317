"""A save in the middle of accumulation."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import torchcairn as tc
from helpers import assert_same, small_model
from ranks import run_ranks


def accumulate(model, steps):
    for step in steps:
        batch = torch.randn(6, 4, generator=torch.Generator().manual_seed(step))
        model(batch).square().mean().backward()
    return [getattr(it.grad, "full_tensor", it.grad.clone)() for it in model.parameters()]


def with_gradients(model):
    return {"model": model, "grads": tc.Gradients(model)}


@pytest.mark.parametrize("steps_before", [0, 1])
def test_accumulation_goes_on(path, steps_before):
    first, second = small_model(0), small_model(1)
    accumulate(first, range(2))
    if steps_before:
        accumulate(second, range(steps_before))
    tc.save(path, with_gradients(first))
    tc.restore(path, with_gradients(second))
    assert_same(accumulate(second, range(2, 4)), accumulate(first, range(2, 4)))


def test_gradients_that_were_not_saved_are_cleared(path):
    tc.save(path, with_gradients(small_model()))
    accumulate(live := small_model(), range(1))
    tc.restore(path, with_gradients(live))
    assert [it.grad for it in live.parameters()] == [None] * 6


def test_a_wrapper_adds_nothing_to_the_keys(path):
    first, second = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
    accumulate(first, range(1))
    tc.save(path, with_gradients(torch.nn.DataParallel(first)))
    tc.restore(path, with_gradients(second))
    assert_same(second.weight.grad, first.weight.grad)


def test_a_sparse_gradient(path):
    first, second = (torch.nn.Embedding(5, 2, sparse=True) for _ in range(2))
    first(torch.tensor([1, 1, 3])).sum().backward()
    tc.save(path, with_gradients(first))
    tc.restore(path, with_gradients(second))
    assert second.weight.grad.is_sparse
    assert_same(second.weight.grad.to_dense(), first.weight.grad.to_dense())


def resume_unsynchronised(rank, path):
    first, second = (torch.nn.parallel.DistributedDataParallel(small_model(it)) for it in (0, 1))
    with first.no_sync():
        accumulate(first, [rank])
    tc.save(path, with_gradients(first))
    tc.restore(path, with_gradients(second))
    assert_same(accumulate(second, [rank + 2]), accumulate(first, [rank + 2]))


def test_each_rank_of_ddp_gets_its_own(path):
    run_ranks(2, resume_unsynchronised, path)


def sharded(seed):
    return fully_shard(small_model(seed), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def save_sharded(_rank, path):
    gradients = accumulate(model := sharded(0), range(2))
    tc.save(path, with_gradients(model))
    model.set_requires_gradient_sync(False)
    accumulate(model, [2])
    with pytest.raises(tc.UnsupportedError, match=r"'grads'.*set_requires_gradient_sync"):
        tc.save(path, with_gradients(model))
    return [it.tolist() for it in gradients]


def save_flat_without_reducing(_rank, path):
    model = FullyShardedDataParallel(small_model(0), device_id=torch.device("cpu"))
    with model.no_sync():
        model(torch.randn(6, 4)).sum().backward()
    with pytest.raises(tc.UnsupportedError, match=r"'grads'.*no_sync"):
        tc.save(path, with_gradients(model))


def test_gradients_that_fsdp1_has_not_reduced_are_refused(path):
    run_ranks(2, save_flat_without_reducing, path)


def restore_sharded(_rank, path):
    tc.restore(path, with_gradients(model := sharded(1)))
    return [it.tolist() for it in accumulate(model, [])]


def test_sharded_gradients_restore_on_another_mesh(path):
    saved = run_ranks(2, save_sharded, path)[0]
    assert run_ranks(3, restore_sharded, path) == [saved] * 3
    assert [it.tolist() for it in accumulate_after_restore(path)] == saved


def accumulate_after_restore(path):
    tc.restore(path, with_gradients(model := small_model(1)))
    return accumulate(model, [])
