"""An overlapped save stores the values of the call or fails, whatever happens meanwhile."""

import contextlib
import gc
import time
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.adamw import adamw

import torchcairn as tc
from helpers import run_python


def ones(size=4_000_000, count=4):
    return nn.ParameterList([torch.ones(size) for _ in range(count)]).requires_grad_(False)


def holds_only_ones(path):
    return all(it.eq(1).all() for it in tc.load(path).values())


RELEASES = {
    "freed": "it.untyped_storage().resize_(0)",
    "grown": "it.untyped_storage().resize_(2 * it.nbytes)",
    "shared": "it.share_memory_()",
    "replaced": "it.data = torch.zeros(1)",
}


def test_memory_may_be_freed_or_moved_during_the_copy(tmp_path):
    code = f"""
    import torchcairn as tc
    from test_overlap import *
    for name, release in {RELEASES}.items():
        model = ones(9_000_000)  # So large that freeing unmaps it.
        handle = tc.save_async(f"{{sys.argv[1]}}/{{name}}", model, overlap=True)
        for it in list(model)[::-1]:
            exec(release)
        handle.wait()
    """
    run_python(code, tmp_path)
    assert all(holds_only_ones(tmp_path / it) for it in RELEASES)


def fused_step(tensor):
    def zeros(*shape):
        return [torch.zeros(shape)]

    slots = zeros(len(tensor)), zeros(len(tensor)), [], zeros()
    options = {"beta1": 0.9, "beta2": 0.99, "lr": 0.1, "weight_decay": 0.1, "eps": 1e-8}
    adamw(
        [tensor], zeros(len(tensor)), *slots, fused=True, amsgrad=False, maximize=False, **options
    )


UPDATES = {
    "data": lambda it: it.data.add_(1),
    "numpy": lambda it: it.numpy().__iadd__(1),
    "fused": fused_step,
    "one_in_fifty": lambda it: it.data[::50].add_(1),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_an_update_that_moves_no_counter_is_a_conflict(path, update):
    model = ones().append(nn.Parameter(torch.ones(5000), requires_grad=False))
    update(torch.ones(5000))  # The first call takes long.
    tc.save(path, "old")
    handle = tc.save_async(path, model, overlap=True)
    while not handle.done():
        update(model[4])
    with contextlib.suppress(tc.ConflictError):
        handle.wait()
    assert tc.load(path) == "old" or holds_only_ones(path)


def test_an_update_of_most_columns_is_a_conflict(path):
    model = ones().append(nn.Parameter(torch.ones(256, 1024), requires_grad=False))
    tc.save(path, "old")
    handle = tc.save_async(path, model, overlap=True)
    while not handle.done():
        model[4].data[:, 100:900].add_(1)
    with contextlib.suppress(tc.ConflictError):
        handle.wait()
    assert tc.load(path) == "old" or holds_only_ones(path)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_change_that_is_undone_is_never_saved(path, transposed):
    """As when averaged weights are swapped in for an evaluation."""
    model, expected = ones(1_000_000, 17), torch.arange(2.0**18).view(256, 1024)
    expected = expected.T if transposed else expected
    model[8].data = expected.clone()
    tc.save_async(path, model, overlap=True).wait()
    for milliseconds in range(1, 14):
        handle = tc.save_async(path, model, overlap=True)
        model[8].data.add_(1)
        time.sleep(milliseconds / 1000)
        model[8].data.sub_(1)
        with contextlib.suppress(tc.ConflictError):
            handle.wait()
        assert tc.load(path, select="8")["8"].equal(expected)


def test_a_finished_save_keeps_no_tensor_alive(path):
    model = ones(1000)
    tensor, storage = weakref.ref(model[0]), StorageWeakRef(model[0].untyped_storage())
    with tc.Manager(path, state := {"model": model}, overlap=True) as manager:
        manager.save(1)
        del model
        state["model"] = ones(1000)
        gc.collect()
        assert tensor() is None
        assert storage.expired()
    assert tc.load(path)["model"]["0"].eq(1).all()


def test_shared_and_ordinary_memory_stay_what_they_were(path):
    model = ones(1000)
    model[0].share_memory_()
    address = model[1].data_ptr()
    handle = tc.save_async(path, model, overlap=True)
    assert [it.is_shared() for it in model] == [True, False, False, False]
    handle.wait()
    assert model[1].data_ptr() == address
    assert torch._lazy_clone(model[1]).eq(1).all()
    assert holds_only_ones(path)
