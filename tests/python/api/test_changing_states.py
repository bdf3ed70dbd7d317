"""Whatever happens to a state between saves, each save holds the state as it is then."""

import gc
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import (
    DTensor,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.nn.utils import parametrize

import torchcairn as tc
from ranks import run_ranks


class Counting(nn.Linear):
    """Its state dict runs code."""

    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Cursor:
    def __init__(self):
        self.seen = [0]

    def state_dict(self):
        return {"seen": list(self.seen), "last": torch.tensor(self.seen[-1])}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Job:
    """All ranks make the same changes, but for those that name a rank."""

    def __init__(self, seed, rank, mesh):
        torch.manual_seed(seed)
        self.dice, self.rank, self.mesh = random.Random(seed), rank, mesh
        self.model = nn.ModuleDict({f"block{i}": self.new_block() for i in range(3)})
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.state = {"model": self.model, "optimizer": self.optimizer, "cursor": Cursor()}
        self.state |= {"epoch": 0, "table": {"a": torch.rand(4, 4), "b": torch.rand(4, 4)}}
        self.fill_slots()

    def new_block(self):
        return nn.Sequential(nn.Linear(4, 4), self.dice.choice([nn.Linear, Counting])(4, 4))

    def name(self):
        return f"n{self.dice.randrange(4)}"

    def layer(self):
        plain = (nn.Linear, Counting)
        return self.dice.choice([it for it in self.model.modules() if type(it) in plain])

    def slots(self):
        return self.optimizer.state[self.dice.choice(self.optimizer.param_groups[0]["params"])]

    def fill_slots(self):
        for parameter in self.optimizer.param_groups[0]["params"]:
            self.optimizer.state[parameter] = {"step": torch.rand(()), "exp_avg": torch.rand(4)}

    def change_nothing(self):
        pass

    def change_elements(self):
        self.layer().weight.data.mul_(0.5)

    def change_values(self):
        self.state["epoch"] = self.dice.choice([1, 2.5, "three", None, [4, 5], b"six"])
        self.optimizer.param_groups[0]["lr"] = self.dice.random()

    def change_what_code_gives(self):
        self.state["cursor"].seen.append(self.dice.randrange(100))
        self.layer().calls = self.dice.randrange(100)

    def change_parameter(self):
        self.layer().weight = nn.Parameter(torch.rand(4, 4))

    def change_parameter_behind_the_modules_back(self):
        new = self.dice.choice([nn.Parameter(torch.rand(4)), None])
        self.layer()._parameters[self.name()] = new

    def change_order_of_parameters(self):
        parameters = self.layer()._parameters
        parameters["weight"] = parameters.pop("weight")

    def change_places_of_parameters(self):
        one, other = self.layer(), self.layer()
        one.weight, other.weight = other.weight, one.weight

    def change_memory(self):
        forms = [torch.rand(4, 4), torch.rand(4, 4).t(), torch.rand(4, 8)[:, ::2], torch.rand(2, 8)]
        self.layer().bias.data = self.dice.choice([*forms, torch.rand(0), torch.rand(4).half()])

    def change_contents_by_swapping(self):
        torch.utils.swap_tensors(self.layer().bias, nn.Parameter(torch.rand(4)))

    def change_ties(self):
        self.layer().weight = self.layer().weight

    def change_ties_of_memory(self):
        self.layer().bias.data = self.layer().bias.data

    def change_frozen(self):
        self.layer().weight.requires_grad_(self.dice.random() < 0.5)

    def change_buffer(self):
        buffer, is_persistent = torch.ones(2), self.dice.random() < 0.5
        self.layer().register_buffer("buffer", buffer, persistent=is_persistent)

    def change_module(self):
        self.model[self.name()] = self.new_block()

    def change_name_of_module(self):
        self.model[self.name()] = self.model.pop(self.dice.choice(list(self.model)))
        self.model[self.name() + "x"] = self.new_block()

    def change_class_of_module(self):
        self.layer().__class__ = self.dice.choice([nn.Linear, Counting])

    def change_hooks(self):
        number = self.dice.randrange(100)

        def add_entry(_, state, prefix, __):
            state[f"{prefix}added"] = torch.tensor(number)

        self.layer().register_state_dict_post_hook(add_entry)

    def change_parametrization(self):
        self.model[self.name()] = block = self.new_block()
        parametrize.register_parametrization(block[0], "weight", nn.Tanh())

    def change_slot(self):
        self.slots()[self.name()] = self.dice.choice([torch.rand(3), 7, None])

    def change_all_slots(self):
        self.optimizer.state.clear()
        if self.dice.random() < 0.7:
            self.fill_slots()

    def change_order_of_optimized_parameters(self):
        self.dice.shuffle(self.optimizer.param_groups[0]["params"])

    def change_optimizer(self):
        self.state["optimizer"] = self.optimizer = torch.optim.Adam(self.model.parameters())
        self.fill_slots()

    def change_form_of_tensor(self):
        tensor = torch.rand(4, 4)
        self.state["table"]["a"] = self.dice.choice([tensor, tensor.to_sparse(), tensor.double()])

    def change_sharding(self):
        placement = self.dice.choice([Shard(0), Shard(1), Replicate()])
        tensor = torch.rand(self.dice.choice([4, 5]), 4)
        if self.mesh:
            tensor = distribute_tensor(tensor, self.mesh, [placement], src_data_rank=None)
        self.state["table"][self.dice.choice("ab")] = tensor

    def change_one_rank(self):
        rank, tensor = self.dice.randrange(3), torch.rand(self.dice.choice([2, 3]))
        if rank == self.rank:
            self.state[f"of_rank{rank}"] = tensor


CHANGES = [it for name, it in vars(Job).items() if name.startswith("change_")]


def whole(entry):
    if isinstance(entry, DTensor):
        return entry.full_tensor()
    return entry.to_dense() if isinstance(entry, torch.Tensor) else entry


def assert_equal(saved, live):
    if isinstance(live, dict):
        assert saved.keys() == live.keys()
        for name, it in live.items():
            assert_equal(saved[name], it)
    elif isinstance(live, torch.Tensor):
        torch.testing.assert_close(whole(saved), whole(live).detach(), rtol=0, atol=0)
    else:
        assert (type(saved), saved) == (type(live), live)


def check(job, saved):
    """Against what PyTorch's own state dicts say."""
    model = job.model.state_dict(keep_vars=True)
    assert list(saved["model"]) == list(model)
    assert_equal(saved["model"], model)
    assert_equal(saved["cursor"], job.state["cursor"].state_dict())
    for name in job.state.keys() - {"model", "optimizer", "cursor"}:
        assert_equal(saved[name], job.state[name])
    (group,), (live_group,) = saved["optimizer"]["param_groups"], job.optimizer.param_groups
    assert group["lr"] == live_group["lr"]
    for name, parameter in zip(group["params"], live_group["params"], strict=True):
        assert_equal(
            saved["optimizer"]["state"].get(name, {}), job.optimizer.state.get(parameter, {})
        )
        if isinstance(name, str):
            assert_equal(saved["model"][name.removeprefix("model.")], parameter)


def live_through_changes(rank, folder, seeds):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),)) if dist.is_initialized() else None
    for seed in seeds:
        job, run = Job(seed, rank, mesh), folder / str(seed)
        way = ("save", "overlap", "manager")[seed % 3]
        manager = tc.Manager(run, job.state, keep_last=1) if way == "manager" else None
        for step, change in enumerate(job.dice.sample(CHANGES, len(CHANGES))):
            change(job)
            job.change_elements()
            if manager:
                manager.save(step)
                manager.wait()
            else:
                tc.save_async(run, job.state, overlap=way == "overlap").wait()
            try:
                check(job, tc.load(run))
            except Exception as error:
                raise AssertionError(f"seed {seed}, after {change.__name__}") from error
            if mesh:
                dist.barrier()
        if manager:
            manager.close()
        left = [weakref.ref(job.model), weakref.ref(job.layer().weight.untyped_storage())]
        del job, manager
        gc.collect()
        assert [it() for it in left] == [None, None], seed


@pytest.mark.parametrize("ranks", [1, 3])
def test_no_save_is_stale_and_none_keeps_the_model(tmp_path, ranks):
    if ranks == 1:
        live_through_changes(0, tmp_path, range(12))
    else:
        run_ranks(ranks, live_through_changes, tmp_path, range(6))


@pytest.mark.parametrize("exclude", ["model.0", "history.old", "epoch.part"])
def test_values_stay_fresh_beside_an_exclusion(path, exclude):
    for epoch in range(3):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        history = {"old": -epoch, "new": epoch + 1}
        tc.save(
            path,
            {"model": model, "history": history, "epoch": epoch, "epoch.part": 0},
            exclude=exclude,
        )
        saved = tc.load(path)
        assert (saved["epoch"], saved["history"]["new"]) == (epoch, epoch + 1)


def test_an_idle_exclusion_is_refused_each_time(path):
    tc.save(path, {"a": 1})
    for _ in range(2):
        with pytest.raises(tc.InvalidArgumentError, match="'b'"):
            tc.save(path, {"a": 1}, exclude="b")
