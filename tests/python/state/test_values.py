"""Plain values and containers."""

import argparse
import collections
import dataclasses
import pathlib
import struct
import typing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchcairn as tc
from helpers import assert_same

VALUES = [
    *(None, True, 0, -(2**63), 2**63, -(10**50), 1.5, -0.0, float("inf"), float("nan"), 1 - 2j),
    *(
        "",
        "text",
        b"\0\xff",
        bytearray(b"ab"),
        {1, "a", (2, 3)},
        frozenset({1}),
        set(),
        range(1, 9, 2),
    ),
    *([], (), {}, [1, 2], [0.5, 1], (1, ("a", [None])), ["a\0", "b"], [""], [True, 1], [2**70, 1]),
    *({1: "a", "b": 2}, {(1, 2): 3, None: 4, 0.5: [1]}, {True: 1}),
    *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), pathlib.Path("/a/b")),
    *(np.float32(0.1), np.float64(2), np.bool_(1), np.str_("a"), np.datetime64("2020-01-02")),
    *(np.arange(6).reshape(2, 3).T, np.arange(3.0)[::-1], np.array(["a", "bc"]), np.array(2.5)),
    np.arange(3, dtype=">i4"),
    collections.deque([1, 2], maxlen=5),
    argparse.Namespace(lr=0.1, layers=[1, 2]),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_with_its_type(path, value):
    tc.save(path, {"value": value})
    assert_same(tc.load(path)["value"], value)
    box = tc.Value("placeholder")
    tc.restore(path, {"value": box})
    assert_same(box.value, value)
    same = {"value": tc.load(path)["value"]}
    tc.restore(path, same)
    assert_same(same["value"], value)


def test_a_nan_keeps_its_payload(path):
    bits = struct.pack("<Q", 0xFFF8_0000_0000_0123)
    tc.save(path, struct.unpack("<d", bits)[0])
    assert struct.pack("<d", tc.load(path)) == bits


def test_values_are_assigned_and_listed(path):
    tc.save(
        path,
        {
            "epoch": 7,
            "best": 0.5,
            "log": [{"loss": 1.0}, {"loss": 0.5}],
            "pair": [torch.ones(1), 3],
        },
    )
    log = []
    live = {"epoch": 0, "best": None, "log": log, "pair": [torch.zeros(1), 0]}
    status = tc.restore(path, live)
    assert live == {"epoch": 7, "best": 0.5, "log": [{"loss": 1.0}, {"loss": 0.5}], "pair": [1, 3]}
    assert live["log"] is log
    assert status.values == {"epoch": 7, "best": 0.5, "log": log, "pair.1": 3}


def test_none_and_empty_containers_take_what_was_saved(path):
    saved = {"a": torch.ones(2), "b": {"x": torch.ones(1), "y": 2}, "c": [torch.ones(1)] * 2}
    tc.save(path, saved)
    live = {"a": None, "b": {}, "c": []}
    tc.restore(path, live)
    assert_same(live, saved)


def test_a_numpy_array_is_filled_in_place_if_it_fits(path):
    tc.save(path, {"a": np.arange(3), "b": np.arange(4)})
    fits = np.zeros(3, dtype=np.int64)
    live = {"a": fits, "b": np.zeros(0)}
    tc.restore(path, live)
    assert live["a"] is fits
    assert_same(live, {"a": np.arange(3), "b": np.arange(4)})


@dataclasses.dataclass
class Config:
    width: int
    scale: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Frozen:
    depth: int


class Point(typing.NamedTuple):
    x: int
    y: int


def test_records_go_by_field(path):
    tc.save(
        path,
        {
            "config": Config(8, torch.ones(1)),
            "frozen": Frozen(3),
            "point": Point(1, 2),
            "args": argparse.Namespace(lr=0.1),
        },
    )
    loaded = tc.load(path)
    assert (loaded["config"]["width"], loaded["frozen"], loaded["point"].y) == (8, {"depth": 3}, 2)

    config, args = Config(0, torch.zeros(1)), argparse.Namespace(lr=1)
    live = {"config": config, "frozen": Frozen(0), "point": Point(0, 0), "args": args}
    tc.restore(path, live)
    assert (config.width, config.scale.item(), args.lr) == (8, 1, 0.1)
    assert (live["frozen"], live["point"], type(live["point"])) == (Frozen(3), (1, 2), Point)


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda n: (torch.full((1,), n), n), "1"),
        (lambda n: {"pair": (torch.full((1,), n), n)}, "pair.1"),
        (lambda n: (n, n), "the state"),
        (lambda n: n, "the state"),
        (Frozen, "depth"),
    ],
)
def test_restoring_into_a_temporary_is_an_error(path, make, key):
    tc.save(path, make(5))
    with pytest.raises(tc.MismatchError, match=rf"{key}: .*wrap it in Value"):
        tc.restore(path, make(0))


def test_a_value_box_works_inside_a_tuple(path):
    tc.save(path, (torch.ones(1), 5))
    step = tc.Value(0)
    tc.restore(path, (torch.zeros(1), step))
    assert step.value == 5


@pytest.mark.parametrize(
    "thing", [object(), lambda: 0, np.array([None]), {object(): torch.ones(1)}, {object()}]
)
def test_anything_else_is_refused_by_key(path, thing):
    with pytest.raises(tc.UnsupportedError, match=r"'a\.0\.b'"):
        tc.save(path, {"a": [{"b": thing}]})


@pytest.mark.parametrize(
    "state", [{"a.b": 1, "a": {"b": 2}}, {1: torch.ones(1), "1": torch.ones(1)}]
)
def test_two_things_with_one_key_are_refused(path, state):
    with pytest.raises(tc.InvalidArgumentError, match="two different things"):
        tc.save(path, state)


def test_cycles(path):
    def make(number):
        state = {"x": torch.full((2,), number), "items": [number, None]}
        state["items"][1] = state["self"] = state
        return state

    tc.save(path, make(1))
    loaded = tc.load(path)
    assert loaded["self"] is loaded is loaded["items"][1]
    live = make(0)
    tc.restore(path, live)
    assert (live["x"].tolist(), live["items"][0]) == ([1, 1], 1)


def test_exponentially_many_paths(path):
    def make(leaf):
        for _ in range(60):
            leaf = [leaf, leaf]
        return leaf

    tc.save(path, make(torch.ones(1)))
    loaded = tc.load(path)
    assert loaded[0] is loaded[1]
    target = torch.zeros(1)
    tc.restore(path, make(target))
    assert target == 1


@pytest.mark.parametrize("depth", [250, 5000])
def test_nesting_past_the_limit(path, depth):
    state = {}
    for _ in range(depth):
        state = {"a": state}
    with pytest.raises(tc.UnsupportedError, match="Flatten"):
        tc.save(path, state)


@st.composite
def recipes(draw):
    """Steps that each build one object from earlier ones, so that many are shared."""
    scalars = (
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats()
        | st.text(max_size=3)
        | st.binary(max_size=3)
    )
    dtypes = st.sampled_from([torch.int8, torch.bfloat16, torch.float64])
    steps = []
    for count in range(draw(st.integers(1, 12))):
        leaf = st.tuples(st.just("value"), scalars)
        tensor = st.tuples(
            st.just("tensor"), st.tuples(st.lists(st.integers(0, 3), max_size=3), dtypes)
        )
        earlier = st.integers(0, max(count - 1, 0))
        names = st.text("abé", min_size=1, max_size=2) | st.integers(-2, 2)
        sequence = st.tuples(st.sampled_from(["list", "tuple"]), st.lists(earlier, max_size=4))
        mapping = st.tuples(st.just("dict"), st.dictionaries(names, earlier, max_size=4))
        steps.append(draw(leaf | tensor | sequence | mapping if count else leaf | tensor))
    return steps


def build(steps, seed):
    generator = torch.Generator().manual_seed(seed)
    built = []
    for kind, detail in steps:
        if kind == "tensor":
            built.append(torch.randint(100, detail[0], generator=generator).to(detail[1]))
        elif kind == "dict":
            built.append({name: built[i] for name, i in detail.items()})
        elif kind == "value":
            built.append(detail)
        else:
            built.append({"list": list, "tuple": tuple}[kind](built[i] for i in detail))
    return dict(enumerate(built))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(recipes())
def test_random_nests_with_sharing(tmp_path_factory, steps):
    path = tmp_path_factory.getbasetemp() / "nest"
    saved = build(steps, seed=0)
    tc.save(path, saved)

    loaded = tc.load(path)
    assert_same(loaded, saved)
    for i, (kind, detail) in enumerate(steps):
        if kind in ("dict", "list", "tuple"):
            for name, j in detail.items() if kind == "dict" else enumerate(detail):
                assert steps[j][0] not in ("tensor", "dict", "list") or loaded[i][name] is loaded[j]

    live = build(steps, seed=1)
    tensors = {i: live[i] for i, (kind, _) in enumerate(steps) if kind == "tensor"}
    tc.restore(path, live).assert_consumed()
    assert_same(live, saved)
    assert all(live[i] is tensor for i, tensor in tensors.items())


@pytest.mark.parametrize(
    ("shared", "a", "b"),
    [
        ((), (1, 2), (3, 4)),
        (((0,), (0,)), ((1,), (2,)), ((3,), (4,))),
        (Frozen(0), Frozen(1), Frozen(2)),
        (np.float64("inf"), np.float64(1), np.float64(2)),
        (pathlib.Path(), pathlib.Path("a"), pathlib.Path("b")),
    ],
)
def test_one_immutable_object_under_two_keys_becomes_two(path, shared, a, b):
    tc.save(path, {"a": a, "b": b})
    live = {"a": shared, "b": shared}
    tc.restore(path, live)
    assert_same(live, {"a": a, "b": b})


def test_one_list_under_two_keys_cannot_become_two(path):
    shared = [0]
    tc.save(path, {"a": [1], "b": [2]})
    with pytest.raises(tc.MismatchError, match="b: it is the same live object"):
        tc.restore(path, {"a": shared, "b": shared})
    tc.save(path, {"a": [1], "b": [1]})
    tc.restore(path, {"a": shared, "b": shared})
    assert shared == [1]


def test_objects_in_a_value_box_are_restored_in_place(path):
    def make(number):
        layer = torch.nn.Linear(1, 1, bias=False)
        layer.weight.data.fill_(number)
        return layer, torch.nn.Parameter(torch.tensor(number))

    layer, gain = make(1.0)
    tc.save(path, [tc.Value({"layer": layer, "n": 1}), tc.Value(gain)])
    layer, gain = make(0.0)
    box = tc.Value({"layer": layer, "n": 0})
    tc.restore(path, [box, tc.Value(gain)])
    assert (layer.weight, gain, box.value) == (1, 1, {"layer": layer, "n": 1})


def test_items_that_are_new_take_the_classes_of_their_container(path):
    def table():
        return collections.defaultdict(lambda: collections.defaultdict(int))

    saved = table()
    saved["a"]["b"] = 1
    pairs = collections.Counter({(1, 2): 3})
    tc.save(
        path, {"some": [Frozen(1), Frozen(2)], "none": [Frozen(3)], "table": saved, "pairs": pairs}
    )
    live = {
        "some": [Frozen(0)],
        "none": [],
        "table": table(),
        "pairs": tc.Value(collections.Counter()),
    }
    tc.restore(path, live)
    assert (live["some"], live["none"][0].depth) == ([Frozen(1), Frozen(2)], 3)
    assert (live["table"]["a"]["b"], live["table"]["a"]["new"]) == (1, 0)
    assert live["pairs"].value.most_common() == [((1, 2), 3)]


def test_selecting_one_item_leaves_the_rest_of_a_list(path):
    tc.save(path, {"log": [{"x": 1}, {"x": 2}, {"x": 3}]})
    live = {"log": [{"x": 0}, {"x": 0}]}
    tc.restore(path, live, select="log.1")
    assert live == {"log": [{"x": 0}, {"x": 2}]}


def test_a_counter_of_tensors_counts_as_before(path):
    def counting(count):
        return {"w": (w := torch.ones(1)), "uses": tc.Value(collections.Counter({w: count}))}

    tc.save(path, counting(3))
    tc.restore(path, live := counting(0))
    assert list(live["uses"].value.items()) == [(live["w"], 3)]


def test_a_new_item_takes_no_attributes_from_its_neighbour(path):
    @dataclasses.dataclass
    class Entry:
        loss: float

    tc.save(path, {"log": [Entry(1), Entry(2)]})
    live = {"log": [Entry(0)]}
    live["log"][0].note = ["live"]
    tc.restore(path, live)
    assert vars(live["log"][1]) == {"loss": 2}


def test_a_state_dict_method_is_refused_with_advice(path):
    with pytest.raises(tc.UnsupportedError, match="Pass the object itself"):
        tc.save(path, {"model": torch.nn.Linear(1, 1).state_dict})
