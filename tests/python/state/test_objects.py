"""Typed values, objects with more than their fields, and objects inside other objects' state."""

import dataclasses
import datetime
import decimal
import enum
import uuid
import zoneinfo

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import torchcairn as tc
from helpers import assert_same, small_model, train
from wrappers import Attributes


class Phase(enum.Enum):
    WARMUP = 1
    DECAY = 2


class Split(str, enum.Enum):
    TRAIN = "train"
    TEST = "test"


class Options(enum.IntFlag):
    FAST = 1
    SAFE = 2


PARIS = zoneinfo.ZoneInfo("Europe/Paris")
TYPED_VALUES = [
    datetime.date(2026, 2, 3),
    datetime.time(1, 2, 3, 4, tzinfo=datetime.timezone.utc),
    datetime.datetime(2026, 1, 2, 3, 4, 5, 6),
    datetime.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=PARIS),
    datetime.datetime(1, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=-3), "west")),
    datetime.timedelta(-3, 4, 5),
    decimal.Decimal("1.10"),
    decimal.Decimal("-0E-30"),
    uuid.UUID(int=2**127 + 1),
]


@pytest.mark.parametrize("value", TYPED_VALUES, ids=repr)
def test_a_typed_value_needs_no_live_one(path, value):
    tc.save(path, {"alone": value, "inside": [{value: (value,)}]}, metadata={"it": value})
    tc.restore(path, live := {"alone": None, "inside": []})
    assert (
        repr(live) == repr(tc.load(path)) == repr({"alone": value, "inside": [{value: (value,)}]})
    )


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (Phase.DECAY, Phase.WARMUP),
        (Split.TEST, Split.TRAIN),
        (Options.FAST | Options.SAFE, Options(0)),
        (Options(0), Options.FAST),
        ([Phase.DECAY, Phase.WARMUP], [Phase.WARMUP]),
        ({Phase.DECAY: 1}, {Phase.WARMUP: 0}),
    ],
)
def test_an_enum_takes_its_class_from_the_live_state(path, saved, live):
    tc.save(path, {"x": saved})
    tc.restore(path, state := {"x": live})
    assert repr(state["x"]) == repr(saved)


def test_an_enum_without_a_live_class_or_member_is_refused(path):
    tc.save(path, {"x": Phase.DECAY})
    with pytest.raises(tc.MismatchError, match=r"'x'.*register\(Phase\)"):
        tc.restore(path, {"x": None})
    with pytest.raises(tc.MismatchError, match=r"'x'.*no member 'DECAY'"):
        tc.restore(path, {"x": enum.Enum("Phase", "WARMUP STEADY").WARMUP})


@dataclasses.dataclass
class Progress:
    step: int = 0
    phase: Phase | None = None


def test_an_annotation_lends_its_class(path):
    tc.save(path, Progress(3, Phase.DECAY))
    tc.restore(path, live := Progress())
    assert live == Progress(3, Phase.DECAY)


def test_attributes_beyond_a_dataclasss_fields_are_kept(path):
    saved, live = Progress(3), Progress()
    saved.best, saved.seen, live.seen, live.own = 0.5, torch.ones(3), torch.zeros(1), "stays"
    tc.save(path, saved)
    with pytest.raises(tc.MismatchError, match=r"missing +1  own"):
        tc.restore(path, live)
    tc.restore(path, live, exclude="own")
    assert_same(vars(live), vars(saved) | {"own": "stays"})


def test_an_attribute_that_is_a_function_is_no_state(path, caplog):
    saved = Progress(3)
    saved.callback = lambda: None
    tc.save(path, {"progress": saved})
    assert caplog.messages == []
    assert tc.load(path) == {"progress": {"step": 3, "phase": None}}


def test_an_attribute_that_refers_to_a_model_still_does(path):
    def state(seed):
        model, progress = small_model(seed), Progress(seed)
        progress.model, progress.weights = model, list(model.parameters())
        return {"model": model, "progress": progress}

    tc.save(path, saved := state(1))
    tc.restore(path, live := state(0))
    assert live["progress"].model is live["model"]
    assert [*map(id, live["progress"].weights)] == [*map(id, live["model"].parameters())]
    assert_same(live["model"].state_dict(), saved["model"].state_dict())


def test_objects_inside_a_state_dict_are_restored_in_place(path):
    def outer(seed):
        model = small_model(seed)
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        return Attributes(model=model, deep={"in": [optimizer, scheduler]}, count=seed)

    saved, live = outer(1), outer(0)
    train(saved.model, saved.deep["in"][0], range(2))
    saved.deep["in"][1].step()
    tc.save(path, saved)
    before = [live.model, *live.deep["in"]]
    tc.restore(path, live)
    assert [live.model, *live.deep["in"]] == before
    for actual, expected in zip(before, [saved.model, *saved.deep["in"]], strict=True):
        assert_same(actual.state_dict(), expected.state_dict())
    assert live.count == 1


@pytest.mark.parametrize("inner", [small_model, Attributes])
def test_an_object_with_no_live_twin_does_not_become_a_dict(path, inner):
    tc.save(path, {"outer": Attributes(inner=inner())})
    live = Attributes(inner=None)
    with pytest.raises(tc.MismatchError, match="'outer'"):
        tc.restore(path, {"outer": live})
    assert live.inner is None


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_dict_keyed_by_parameters_follows_their_keys(path, is_inside):
    def state(model, averages):
        return {"model": model, "ema": Attributes(of=averages) if is_inside else averages}

    model = small_model(1)
    tc.save(path, state(model, {it: it.detach() * 2 for it in model.parameters()}))
    model = small_model(0)
    averages = {it: torch.zeros_like(it) for it in reversed([*model.parameters()])}
    tc.restore(path, live := state(model, averages))
    averages = live["ema"].of if is_inside else live["ema"]
    assert len(averages) == 6
    for parameter in model.parameters():
        assert_same(averages[parameter], parameter * 2)


def test_a_dict_of_tensors_may_have_any_plain_keys(path):
    saved = {(0, "a"): torch.ones(1), Phase.DECAY: torch.ones(2), 0.5: torch.ones(3)}
    tc.save(path, {"x": saved})
    tc.restore(path, live := {"x": {key: it * 0 for key, it in saved.items()}})
    assert_same(live["x"], saved)


class Failing(nn.Linear):
    def __init__(self, method):
        super().__init__(1, 1)
        self.method = method

    def _save_to_state_dict(self, *args):
        self.fail("state_dict")
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, *_):
        self.fail("load_state_dict")

    def fail(self, method):
        if method == self.method:
            raise ZeroDivisionError("mine")


class FailingObject:
    def __init__(self, method):
        self.inner = Failing(method)

    def state_dict(self):
        return dict(self.inner.state_dict())

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class FailingOptimizer(FailingObject, torch.optim.SGD):
    def __init__(self, method):
        FailingObject.__init__(self, method)
        torch.optim.SGD.__init__(self, self.inner.parameters())


@pytest.mark.parametrize("cls", [Failing, FailingObject, FailingOptimizer])
def test_what_the_users_code_raises_is_chained_and_keyed(path, cls):
    tc.save(path, {"a": [cls(None)]})
    attempts = [
        lambda: tc.save(path, {"a": [cls("state_dict")]}),
        lambda: tc.restore(path, {"a": [cls("state_dict")]}),
        lambda: tc.restore(path, {"a": [cls("load_state_dict")]}),
    ]
    for attempt in attempts:
        with pytest.raises(tc.CheckpointError, match=r"'a\.0'.*mine") as caught:
            attempt()
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
