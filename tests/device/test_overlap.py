"""A background save holds the values of the moment when it was called."""

import contextlib

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import torchcairn as tc
from accelerator import FIRST, on_new_stream, set_number, stall


def ones():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model.register_buffer("count", torch.ones(3))
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    return model.to(FIRST)


@pytest.fixture(autouse=True)
def _warm_device(tmp_path):
    """CUDA may wait out a stall to pin memory, or to load a kernel."""
    model = ones()
    nn.init.zeros_(model.count.fill_(2))
    tc.save_async(tmp_path / "warm", model, overlap=True).wait()


def holds_only_ones(path):
    return all(it.eq(1).all() for it in tc.load(path).values())


def test_without_overlap_any_stream_may_change_the_state_at_once(path):
    model, other = ones(), torch.Stream(FIRST)
    set_number("delay", 30_000)
    handle = tc.save_async(path, model)
    set_number("delay", 0)
    with other:
        for tensor in model.state_dict().values():
            tensor.fill_(2)
    handle.wait()
    torch.accelerator.synchronize()
    assert holds_only_ones(path)


def test_overlap_does_not_wait_for_the_queue_and_buffers_may_change(path):
    model = ones()
    with on_new_stream() as stream:
        stall(1.5)
        queued = stream.record_event()
        set_number("delay", 30_000)
        handle = tc.save_async(path, model, overlap=True)
        set_number("delay", 0)
        assert not queued.query()
        model.count.fill_(2)
        handle.wait()
    assert holds_only_ones(path)


def test_an_optimizer_step_waits_for_the_copy(path):
    model = ones()
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    stall()
    handle = tc.save_async(path, model, overlap=True)
    optimizer.step()
    handle.wait()
    assert holds_only_ones(path)


def test_memory_that_a_parameter_gives_up_stays_until_it_is_copied(path):
    model = ones()
    stall(0.3)
    handle = tc.save_async(path, model, overlap=True)
    for parameter in model.parameters():
        parameter.data = torch.empty_like(parameter).fill_(2)
    handle.wait()
    assert holds_only_ones(path)


def test_a_storage_may_be_freed_as_offloading_does(path):
    model = ones()
    stall(0.3)
    handle = tc.save_async(path, model, overlap=True)
    for tensor in model.state_dict().values():
        tensor.untyped_storage().resize_(0)
    _successors = [torch.empty_like(it).fill_(2) for it in model.state_dict().values()]
    handle.wait()
    assert holds_only_ones(path)


def test_a_buffer_that_is_dropped_on_another_stream_stays_until_it_is_copied(path):
    model = ones()
    with on_new_stream():
        stall(0.3)
        handle = tc.save_async(path, model, overlap=True)
    model.count = None
    _successor = torch.empty(3, device=FIRST).fill_(2)
    handle.wait()
    assert holds_only_ones(path)


@pytest.mark.parametrize("has_ended", [False, True])
def test_record_stream_still_protects_a_saved_parameter(path, has_ended):
    model, copy = ones(), torch.zeros(64, 64, device=FIRST)
    handle = tc.save_async(path, model, overlap=True)
    if has_ended:
        handle.wait()
    with on_new_stream() as stream:
        stall(0.5)
        copy.copy_(model[0].weight.data)
        model[0].weight.record_stream(stream)
    model[0].weight.untyped_storage().resize_(0)
    handle.wait()
    _successor = torch.empty(64, 64, device=FIRST).fill_(2)
    torch.accelerator.synchronize()
    assert copy.cpu().eq(1).all()


def test_a_change_that_moves_no_counter_is_never_saved(path):
    model = ones()
    set_number("delay", 30_000)
    stall(0.3)
    handle = tc.save_async(path, model, overlap=True)
    for parameter in model.parameters():
        parameter.data.fill_(2)
    with contextlib.suppress(tc.ConflictError):
        handle.wait()
    assert not path.exists() or holds_only_ones(path)


def test_a_change_in_place_is_a_conflict(path):
    model = ones()
    stall(0.5)
    handle = tc.save_async(path, model, overlap=True)
    nn.init.zeros_(model[1].weight)
    with pytest.raises(tc.ConflictError, match=r"'1\.weight'"):
        handle.wait()
    assert not path.exists()


class OwnAverage(AveragedModel):
    pass


def hooked(module):
    module.register_load_state_dict_post_hook(lambda *_: None)
    return module


@pytest.mark.parametrize(
    "hold", [lambda it: it, nn.Sequential, lambda it: hooked(nn.Sequential(it))]
)
@pytest.mark.parametrize("cls", [AveragedModel, OwnAverage])
def test_an_average_may_change_at_once_wherever_it_is(path, cls, hold):
    average = cls(ones().cpu()).to(FIRST)
    average.n_averaged.fill_(1)
    stall(0.3)
    handle = tc.save_async(path, hold(average), overlap=True)
    for parameter in average.parameters():
        nn.init.zeros_(parameter)
    handle.wait()
    assert holds_only_ones(path)
