"""What goes by the position of a parameter or a group never goes to another one."""

import pytest
import torch
from torch import nn

import torchcairn as tc
from helpers import assert_same

RATES = {"backbone": 1e-5, "head": 1e-2}


class Holder:
    def __init__(self, scheduler):
        self.scheduler = scheduler

    def state_dict(self):
        return {"inner": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        self.scheduler.load_state_dict(state["inner"])


def scheduled(order, wrap=lambda it: it):
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in RATES})
    groups = [{"params": model[name].parameters(), "lr": RATES[name]} for name in order]
    optimizer = torch.optim.SGD(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    return {"model": model, "optimizer": optimizer, "scheduler": wrap(scheduler)}


@pytest.mark.parametrize("wrap", [lambda it: it, Holder])
def test_a_scheduler_is_a_mismatch_if_the_groups_have_moved(path, wrap, caplog):
    tc.save(path, scheduled(["backbone", "head"], wrap))
    live = scheduled(["head", "backbone"], wrap)
    with pytest.raises(tc.MismatchError, match=r"scheduler: 'scheduler.*_lrs?' goes by the pos"):
        tc.restore(path, live)
    assert tc.restore(path, live, strict=False).mismatched == ["scheduler"]
    tc.restore(path, live, exclude="scheduler")
    live["optimizer"].step()
    getattr(live["scheduler"], "scheduler", live["scheduler"]).step()
    assert [it["lr"] for it in live["optimizer"].param_groups] == [1e-2, 1e-5]
    assert not caplog.records


class InAttribute(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.slow = [it.detach().clone() for it in parameters]


class InStateDict(InAttribute):
    def state_dict(self):
        return super().state_dict() | {"slow": self.slow}

    def load_state_dict(self, state):
        self.slow = state.pop("slow")
        super().load_state_dict(state)


class Beside(InStateDict):
    def state_dict(self):
        return {"fast": torch.optim.SGD.state_dict(self), "slow": dict(enumerate(self.slow))}

    def load_state_dict(self, state):
        super().load_state_dict(state["fast"] | {"slow": list(state["slow"].values())})


class InGroup(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.param_groups[0]["slow"] = [it.detach().clone() for it in parameters]


class ByParameter(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.slow, self.count = {it: it.detach().clone() for it in parameters}, torch.ones(())


def optimized(cls, order):
    model = nn.ParameterList([torch.randn(2) for _ in range(3)])
    return {"model": model, "optimizer": cls([model[it] for it in order])}


@pytest.mark.parametrize("cls", [InAttribute, InStateDict, Beside, InGroup])
def test_what_an_optimizer_keeps_by_position_is_a_mismatch_in_another_order(path, cls):
    tc.save(path, optimized(cls, [0, 1, 2]))
    tc.restore(path, optimized(cls, [0, 1, 2]))
    with pytest.raises(tc.MismatchError, match=r"optimizer: it lists.*slow.*may go by position"):
        tc.restore(path, optimized(cls, [2, 1, 0]))


def test_what_it_keeps_by_parameter_follows_that(path):
    tc.save(path, optimized(ByParameter, [0, 1, 2]))
    tc.restore(path, live := optimized(ByParameter, [2, 1, 0]))
    for parameter, slow in live["optimizer"].slow.items():
        assert_same(slow, parameter.data)


class Outer(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"radius": 0.05})
        self.inner = torch.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups


def test_an_inner_optimizer_that_the_checkpoint_lacks_is_missing(tmp_path):
    saved = optimized(Outer, [0, 1, 2])
    torch.save({name: it.state_dict() for name, it in saved.items()}, file := tmp_path / "old.pt")
    with pytest.raises(tc.MismatchError, match=r"missing +1  optimizer._inner.inner"):
        tc.restore(file, optimized(Outer, [0, 1, 2]))
    tc.restore(file, optimized(Outer, [0, 1, 2]), exclude="optimizer._inner")
