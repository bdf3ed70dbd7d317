"""Attributes of records, optimizers, dicts and tensors are stored, or refused by name."""

import collections
import copy
import dataclasses
import functools
import logging

import pytest
import torch
from torch import nn

import torchcairn as tc
from helpers import assert_same, small_model, train


class Meter:
    total = 0


@dataclasses.dataclass
class Progress:
    epoch: int = 0


class History(dict):
    pass


class Wrapping(collections.UserDict):
    pass


class Clipped(torch.optim.SGD):
    pass


class Boxes(torch.Tensor):
    pass


class Scaled(nn.Parameter):
    pass


class Holder:
    def __init__(self, held):
        self.held = held

    def state_dict(self):
        return {"held": self.held}

    def load_state_dict(self, state):
        self.held = state["held"]


def parameters():
    return [nn.Parameter(torch.ones(2))]


OWNERS = {
    "dataclass": Progress,
    "dict": lambda: History(loss=0.0),
    "empty dict": History,
    "dict with other keys": lambda: History({(1, 2): 3}),
    "OrderedDict": collections.OrderedDict,
    "UserDict": lambda: Wrapping(loss=0.0),
    "optimizer": lambda: Clipped(parameters()),
    "PyTorch's optimizer": lambda: torch.optim.Adam(parameters()),
    "tensor": lambda: torch.ones(2).as_subclass(Boxes),
    "parameter": lambda: Scaled(torch.ones(2)),
}
each_owner = pytest.mark.parametrize("make", OWNERS.values(), ids=OWNERS)


def having(make, **attributes):
    owner = make()
    vars(owner).update(attributes)
    return owner


@each_owner
@pytest.mark.parametrize("live", [{}, {"best": 0}])
def test_an_attribute_comes_back(path, make, live):
    tc.save(path, {"x": having(make, best=[42, "a"])})
    if not live and type(make()) is collections.OrderedDict:
        with pytest.raises(tc.MismatchError, match=r"unused.*x._attributes.best"):
            tc.restore(path, {"x": make()})
        return
    state = {"x": (owner := having(make, **live))}
    tc.restore(path, state).assert_consumed()
    assert state["x"] is owner
    assert owner.best == [42, "a"]


@each_owner
def test_it_comes_back_inside_a_state_dict(path, make):
    tc.save(path, Holder(having(make, best=42)))
    tc.restore(path, live := Holder(having(make, best=0))).assert_consumed()
    assert (type(live.held), live.held.best) == (type(make()), 42)


@each_owner
def test_one_that_cannot_be_stored_is_refused_by_name(path, make):
    with pytest.raises(tc.UnsupportedError, match=r"'x\.(_attributes\.)?tokens'.*Formatter"):
        tc.save(path, {"x": having(make, tokens=logging.Formatter())})
    assert not path.exists()


@pytest.mark.parametrize(
    ("make", "key"), [(Progress, "x.tokens"), (History, "x._attributes.tokens")]
)
def test_it_can_be_excluded_by_that_name(path, make, key):
    tc.save(path, {"x": having(make, tokens=Meter(), best=42)}, exclude=key)
    tc.restore(path, {"x": (live := having(make, tokens=(meter := Meter()), best=0))}, exclude=key)
    assert (live.tokens, live.best) == (meter, 42)


@each_owner
def test_functions_and_loggers_are_not_state(path, make, caplog):
    def tools():
        return {"log": logging.getLogger("x"), "hooks": [lambda: 1], "f": functools.partial(print)}

    tc.save(path, {"x": having(make, best=42, **tools())})
    tc.restore(path, {"x": (live := having(make, best=0, **(own := tools())))}).assert_consumed()
    assert all(getattr(live, name) is it for name, it in own.items())
    # One that is None until it is needed was not missing from the save.
    if not isinstance(live, torch.Tensor):
        tc.restore(path, {"x": having(make, best=0, log=None)}).assert_consumed()
    assert not caplog.records


@each_owner
def test_one_that_was_not_saved_is_missing(path, make):
    tc.save(path, {"x": having(make, best=42)})
    with pytest.raises(tc.MismatchError, match=r"missing +1  x\.(_attributes\.)?worst"):
        tc.restore(path, {"x": (live := having(make, best=0, worst=0))})
    assert live.best == 0


def test_a_dict_that_has_grown_comes_back_with_its_attributes(path):
    tc.save(path, {"x": having(lambda: History(a=1, b=2), best=42)})
    tc.restore(path, {"x": (live := having(History, best=0))})
    assert (live, live.best) == ({"a": 1, "b": 2}, 42)
    assert tc.load(path) == {"x": {"a": 1, "b": 2}}


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_modules_parameter_gets_its_attributes(path, has_hook, device):
    def build(scale, device):
        model = nn.Module()
        model.weight = having(lambda: Scaled(torch.full((2,), scale, device=device)), scale=scale)
        if has_hook:
            model.register_load_state_dict_post_hook(lambda *_: None)
        return model

    tc.save(path, build(2.0, "cpu"))
    tc.restore(path, live := build(1.0, device))
    assert (type(live.weight), live.weight.scale, live.weight.tolist()) == (Scaled, 2.0, [2, 2])


class Counting(torch.optim.SGD):
    """It changes its attributes in ways that no reading of its methods would show."""

    def __init__(self, model):
        super().__init__(model.parameters(), lr=0.1, momentum=0.9)
        self.model, self.views = model, [it.data for it in model.parameters()]
        self.world_size, self.rank = 1, 0
        self.flat = torch.zeros(2)
        self.halves = list(self.flat)
        self.count = 0

    def step(self, closure):
        advance(self)
        super().step(closure)
        self.views[0].add_(self.count * self.late + self.flat[1])


def advance(optimizer):
    vars(optimizer)["count"] += 1
    vars(optimizer)["late"] = getattr(optimizer, "late", 1e-3) / 2
    optimizer.halves[1] += 1e-3


def counting(steps):
    state = {"model": (model := small_model()), "optimizer": Counting(model)}
    train(*state.values(), range(steps))
    return state


@pytest.mark.parametrize(("saved_after", "live_after"), [(2, 0), (2, 3), (0, 3)])
def test_an_optimizer_continues_exactly_however_it_changes_its_attributes(
    path, saved_after, live_after
):
    tc.save(path, counting(saved_after))
    (live := counting(live_after))["optimizer"].world_size = 4
    tc.restore(path, live).assert_consumed()
    train(*live.values(), range(saved_after, 5))
    assert_same(live["model"].state_dict(), counting(5)["model"].state_dict())
    assert live["optimizer"].world_size == 4


def test_restoring_an_optimizer_alone_leaves_the_model_that_it_refers_to(path):
    tc.save(path, counting(2))
    tc.restore(path, live := counting(0), select="optimizer")
    assert_same(live["model"].state_dict(), counting(0)["model"].state_dict())


def test_what_another_format_never_stored_is_not_missing(tmp_path):
    torch.save({name: it.state_dict() for name, it in counting(2).items()}, tmp_path / "old.pt")
    tc.restore(tmp_path / "old.pt", live := counting(0)).assert_consumed()
    assert live["optimizer"].count == 0


class Counted(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1, momentum=0.5)
        self.count = 0

    def step(self, closure=None):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        super().step(closure)


class SharingSlots(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = Counted(self.param_groups)
        self.param_groups, self.state = self.base.param_groups, self.base.state

    def step(self, closure=None):
        self.base.step(closure)


class CountingInDefaults(torch.optim.SGD):
    def step(self, closure=None):
        self.defaults["count"] = self.defaults.get("count", 0) + 1
        self.param_groups[0]["lr"] = 0.1 / self.defaults["count"]
        super().step(closure)


class WithCopies(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.slow = copy.deepcopy(self.param_groups[0]["params"])

    def step(self, closure=None):
        super().step(closure)
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            fast.data.lerp_(slow.data.lerp_(fast.data, 0.5), 0.5)


class ByIds(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.starts = {}

    def step(self, closure=None):
        super().step(closure)
        for it in self.param_groups[0]["params"]:
            it.data.lerp_(self.starts.setdefault(id(it), it.data.clone()), 0.5)


class WithHelper(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.meter = Meter()

    def step(self, closure=None):
        self.meter.total += 1
        self.param_groups[0]["lr"] = 0.1 / self.meter.total
        super().step(closure)


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("cls", [WithHelper, SharingSlots, CountingInDefaults, WithCopies, ByIds])
def test_an_optimizer_resumes_wherever_it_keeps_its_state(path, cls, steps_before):
    def job(seed, steps):
        model = small_model(seed)
        train(model, optimizer := cls(list(model.parameters())), range(steps))
        return {"model": model, "opt": optimizer}

    tc.save(path, saved := job(0, 3))
    tc.restore(path, live := job(1, steps_before))
    for state in (saved, live):
        train(*state.values(), range(3, 6))
    assert_same(live["model"].state_dict(), saved["model"].state_dict())


@pytest.mark.parametrize("base", [dict, collections.OrderedDict, collections.UserDict])
def test_a_new_dict_of_a_subclass_needs_its_class(path, base):
    cls = type(f"Entry{base.__name__}", (base,), {})
    (entry := cls(loss=0.5)).tags = ["first"]
    tc.save(path, {"history": [entry]})
    with pytest.raises(tc.MismatchError, match=rf"torchcairn.register\({cls.__name__}\)"):
        tc.restore(path, {"history": []})
    tc.register(cls)
    tc.restore(path, live := {"history": []})
    (made,) = live["history"]
    assert (type(made), made, made.tags) == (cls, entry, ["first"])


def test_the_key_that_a_refusal_gives_for_a_slot_excludes_it(path):
    train(model := small_model(), optimizer := torch.optim.Adam(model.parameters()), range(1))
    optimizer.state[model[0].weight]["meter"] = Meter()
    state, key = {"model": model, "opt": optimizer}, "opt.state.model.0.weight.meter"
    with pytest.raises(tc.UnsupportedError, match=f"Its key is '{key}'"):
        tc.save(path, state)
    tc.save(path, state, exclude=key)
    assert set(tc.load(path)["opt"]["state"]["model.0.weight"]) == {"step", "exp_avg", "exp_avg_sq"}
