"""What an object's own state leaves out is restored too, or is a mismatch before any change."""

import types
from collections import ChainMap, UserDict, UserList

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import lr_scheduler
from torchdata.stateful_dataloader import StatefulDataLoader

import torchcairn as tc
from helpers import assert_same
from ranks import run_ranks
from wrappers import Holder


def test_a_learnt_tensor_goes_on_learning_without_a_live_one(path):
    alpha, code = torch.zeros(1, requires_grad=True), nn.Parameter(torch.ones(2))
    saved = {"alpha": alpha, "codes": [code, code], "named": {"a": alpha, "b": torch.ones(1)}}
    tc.save(path, saved | {"holder": Holder({"code": code, "result": alpha + 1})})
    live = {"alpha": None, "codes": [], "named": {}, "holder": Holder({})}
    tc.restore(path, live)
    assert (type(live["alpha"]), live["alpha"].requires_grad) == (torch.Tensor, True)
    assert (type(live["codes"][0]), live["codes"][0].requires_grad) == (nn.Parameter, True)
    assert live["codes"][0] is live["codes"][1] is live["holder"].state["code"]
    assert live["named"]["a"] is live["alpha"]
    assert not live["named"]["b"].requires_grad
    assert not live["holder"].state["result"].requires_grad
    for it in (tc.load(path)["alpha"], tc.load(path)["codes"][0]):
        assert (type(it), it.requires_grad) == (torch.Tensor, False)


def test_a_numpy_generator_goes_on_with_new_children(path):
    (saved := np.random.default_rng()).spawn(2)
    tc.save(path, {"rng": saved})
    tc.restore(path, {"rng": (live := np.random.default_rng())})
    assert live.spawn(1)[0].random() == saved.spawn(1)[0].random()
    assert tc.load(path) == {"rng": saved.bit_generator.state}


def scheduler(cls):
    return cls(torch.optim.SGD([nn.Parameter(torch.ones(1))]), 2)


def chained(cls):
    return lr_scheduler.ChainedScheduler([scheduler(cls)])


def loader(count):
    return StatefulDataLoader(range(count), batch_sampler=tc.BatchSampler(range(count), 2))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "saved", "live"),
    [
        (scheduler, lr_scheduler.StepLR, lr_scheduler.CosineAnnealingLR),
        (chained, lr_scheduler.StepLR, lr_scheduler.CosineAnnealingLR),
        (lambda count: tc.BatchSampler(range(count), 2), 12, 13),
        (lambda seed: tc.BatchSampler(range(4), 2, seed=seed), 0, 1),
        (loader, 12, 13),
        (lambda bits: np.random.Generator(bits()), np.random.PCG64, np.random.PCG64DXSM),
        (lambda bits: np.random.RandomState(bits()), np.random.MT19937, np.random.PCG64),
    ],
)
def test_a_state_that_means_something_else_is_found_before_any_change(path, make, saved, live):
    tc.save(path, {"weight": torch.ones(1), "object": make(saved)})
    with pytest.raises(tc.MismatchError, match="object: saved with"):
        tc.restore(path, {"weight": (weight := torch.zeros(1)), "object": make(live)})
    assert weight == 0
    tc.restore(path, {"weight": weight, "object": make(saved)})


def test_a_scheduler_takes_a_state_dict_and_gives_one(path, tmp_path):
    state = scheduler(lr_scheduler.StepLR).state_dict()
    tc.save(path, {"scheduler": state})
    tc.restore(path, live := {"scheduler": scheduler(lr_scheduler.StepLR)})
    tc.save(path, live)
    tc.convert(path, file := tmp_path / "converted.pt", to="torch")
    assert tc.load(path) == torch.load(file) == {"scheduler": state}


@pytest.mark.parametrize("name", ["a", (1, 2)])
@pytest.mark.parametrize("cls", [UserDict, ChainMap, types.MappingProxyType])
def test_a_mapping_inside_an_object_keeps_its_class(path, cls, name):
    tc.save(path, Holder({"inner": cls({name: torch.ones(1)})}))
    for inner in [cls({"other": 0})] + [None] * (name == "a"):
        tc.restore(path, live := Holder({"inner": inner}))
        assert type(live.state["inner"]) is cls
        assert_same(dict(live.state["inner"]), {name: torch.ones(1)})


def test_a_chain_map_keeps_its_layers_and_a_user_list_is_refused(path):
    tc.save(path, Holder({"inner": ChainMap({"a": 1}, {"a": 2})}))
    tc.restore(path, live := Holder({"inner": ChainMap({}, {"b": 0})}))
    assert live.state["inner"].maps == [{"a": 1}, {"a": 2}]
    with pytest.raises(tc.UnsupportedError, match="UserList"):
        tc.save(path, Holder({"inner": UserList([1])}))


def sharded():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    return {"model": model, "zero": ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)}


def step(state):
    state["zero"].zero_grad()
    state["model"](torch.ones(2)).square().sum().backward()
    state["zero"].step()
    return dict(state["model"].state_dict())


def save_on_one_rank(rank, path):
    state = sharded()
    for _ in range(2):  # The second time, what was consolidated is stale.
        step(state)
        with pytest.raises(tc.UnsupportedError, match=r"'zero' on one rank.*consolidate"):
            tc.save(path, state, local=True)
        state["zero"].consolidate_state_dict(to=0)
    if rank == 0:
        tc.save(path, state, local=True)
    dist.barrier()
    tc.restore(path, whole := sharded())
    tc.save(own := f"{path}-{rank}", state | {"zero": tc.PerRank(state["zero"])}, local=True)
    tc.restore(own, (part := sharded()) | {"zero": tc.PerRank(part["zero"])}, local=True)
    assert_same([step(whole), step(part)], [step(state)] * 2)


def test_one_rank_saves_all_of_a_zero_redundancy_optimizer_or_refuses(path):
    run_ranks(2, save_on_one_rank, path)
