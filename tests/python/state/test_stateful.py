"""Objects that keep their own state."""

import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lr
from torch.optim import swa_utils

import torchcairn as tc
from helpers import assert_same, run_python, small_model, train

SCHEDULERS = {
    "step": lambda opt: lr.StepLR(opt, 2),
    "multistep": lambda opt: lr.MultiStepLR(opt, [2, 5, 5]),
    "lambda": lambda opt: lr.LambdaLR(opt, lambda step: 0.9**step),
    "cosine": lambda opt: lr.CosineAnnealingWarmRestarts(opt, 3, 2),
    "cyclic": lambda opt: lr.CyclicLR(opt, 0.01, 0.1, step_size_up=3),
    "one cycle": lambda opt: lr.OneCycleLR(opt, 0.1, total_steps=20),
    "plateau": lambda opt: lr.ReduceLROnPlateau(opt, patience=2),
    "sequential": lambda opt: lr.SequentialLR(
        opt, [lr.LinearLR(opt), lr.ExponentialLR(opt, 0.5)], [5]
    ),
    "chained": lambda opt: lr.ChainedScheduler([lr.ConstantLR(opt), lr.PolynomialLR(opt, 9)]),
    "swa": lambda opt: swa_utils.SWALR(opt, 0.01),
}


@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
def test_schedulers(path, schedule):
    def make():
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return {"scheduler": schedule(optimizer), "model": model, "opt": optimizer}

    def advance(state, steps):
        for step in steps:
            train(state["model"], state["opt"], [step])
            state["scheduler"].step(*[1.0] * isinstance(state["scheduler"], lr.ReduceLROnPlateau))

    saved, live = make(), make()
    advance(saved, range(3))
    tc.save(path, saved)
    tc.restore(path, live)
    for state in (saved, live):
        advance(state, range(3, 9))
    for name in saved:
        assert_same(live[name].state_dict(), saved[name].state_dict())


@pytest.mark.parametrize("enabled", [True, False])
def test_grad_scaler(path, enabled):
    tc.save(path, {"scaler": torch.amp.GradScaler("cpu", init_scale=128.0, enabled=enabled)})
    live = torch.amp.GradScaler("cpu", enabled=enabled)
    tc.restore(path, {"scaler": live})
    assert live.get_scale() == (128 if enabled else 1)


def test_averaged_model(path):
    saved, live = (swa_utils.AveragedModel(small_model(seed)) for seed in (0, 1))
    for seed in (2, 3):
        saved.update_parameters(small_model(seed))
    tc.save(path, {"model": small_model(), "average": saved})
    tc.restore(path, {"average": live}, select="average")
    assert_same(live.state_dict(), saved.state_dict())
    assert_same(tc.load_inference(path), saved.module.state_dict())


def test_generators(path):
    def make(seed):
        return [
            torch.Generator().manual_seed(seed),
            random.Random(seed),
            np.random.default_rng(seed),
            np.random.RandomState(seed),
        ]

    def draw(generators):
        return [
            torch.rand(1, generator=generators[0]).item(),
            *(each.random() for each in generators[1:]),
        ]

    saved, live = make(1), make(2)
    tc.save(path, saved)
    tc.restore(path, live)
    assert draw(live) == draw(saved)


DRAW = "repr((torch.rand(2).tolist(), random.gauss(0, 1), numpy.random.randn()))"


def test_global_generators_continue_in_a_new_process(path):
    prelude = "import numpy, random, torch, torchcairn as tc\n"
    first = run_python(f"{prelude}{DRAW}; tc.save(sys.argv[1], tc.RNG()); print({DRAW})", path)
    second = run_python(f"{prelude}tc.restore(sys.argv[1], tc.RNG()); print({DRAW})", path)
    assert first.stdout == second.stdout


def test_saving_draws_no_random_numbers(path):
    state = {"model": small_model(), "rng": tc.RNG()}
    before = state["rng"].value.state_dict()
    tc.save(path, state)
    tc.save_async(path, state).wait()
    assert_same(state["rng"].value.state_dict(), before)


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        torch.rand(1)
        self.state = state


@dataclasses.dataclass
class Cursor:
    position: int


def test_an_object_gets_what_was_saved_in_its_own_classes(path):
    counts = collections.defaultdict(list, a=[1])
    saved = {"queue": torch.ones(5), "cursor": Cursor(3), "counts": counts, "new": (1, [2])}
    tc.save(path, {"holder": Holder(saved), "rng": tc.RNG()})
    expected_draw = torch.rand(1)

    live = Holder(
        {"queue": torch.zeros(0), "cursor": Cursor(0), "counts": collections.defaultdict(list)}
    )
    tc.restore(path, {"rng": tc.RNG(), "holder": live})
    assert_same(live.state, saved)
    assert live.state["counts"]["b"] == []
    assert torch.rand(1) == expected_draw, "generators are restored last"


def test_an_object_that_refuses_its_state_is_named(path):
    tc.save(path, {"generator": torch.ones(3)})
    with pytest.raises(tc.MismatchError, match=r"'generator' did not accept.*partly written"):
        tc.restore(path, {"generator": torch.Generator()})


def test_an_object_with_nothing_saved_is_missing(path):
    tc.save(path, {"other": 1})
    assert tc.restore(path, {"holder": Holder({"a": 1})}, strict=False).missing == ["holder"]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_stateful_data_loader(path, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader  # noqa: PLC0415

    def make():
        return StatefulDataLoader(range(40), batch_size=4, shuffle=True, num_workers=workers)

    loader = make()
    batches = iter(loader)
    next(batches), next(batches)
    tc.save(path, {"loader": loader})
    fresh = make()
    tc.restore(path, {"loader": fresh})
    assert [batch.tolist() for batch in fresh] == [batch.tolist() for batch in batches]


def test_an_object_gets_its_boxes_back(path):
    tc.save(path, Holder({"own": tc.PerRank(3), "box": tc.Value(torch.ones(1))}))
    live = Holder({"own": tc.PerRank(0), "box": tc.Value(None)})
    tc.restore(path, live)
    assert_same(live.state, {"own": tc.PerRank(3), "box": tc.Value(torch.ones(1))})


def test_an_object_that_is_empty_for_now_is_missing_too(path):
    tc.save(path, {})
    assert tc.restore(path, {"holder": Holder({})}, strict=False).missing == ["holder"]


@pytest.mark.parametrize(
    ("owner", "make"),
    [
        ("scheduler", lambda: lr.StepLR(torch.optim.SGD(small_model().parameters()), 1)),
        ("gradient scaler", lambda: torch.amp.GradScaler("cpu")),
        ("module", lambda: small_model().to("meta")),
    ],
)
def test_restoring_into_a_copy_of_an_objects_state_is_an_error(path, owner, make):
    tc.save(path, {})
    with pytest.raises(tc.InvalidArgumentError, match=f"'x'.*Pass the {owner} itself"):
        tc.restore(path, {"x": make().state_dict()})


def test_an_object_inside_a_state_dict_lends_the_classes_in_its_own_state(path):
    @dataclasses.dataclass
    class Point:
        x: int

    class Holder:
        def __init__(self, inner):
            self.inner = inner

        def state_dict(self):
            return {"inner": self.inner}

        def load_state_dict(self, state):
            self.inner = state["inner"]

    tc.save(path, Holder(Holder(Point(1))))
    live = Holder(Holder(Point(0)))
    inner = live.inner
    tc.restore(path, live)
    assert live.inner is inner
    assert inner.inner == Point(1)
