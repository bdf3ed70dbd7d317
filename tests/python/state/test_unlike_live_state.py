"""Where the live state is not like the saved one, a restore is exact or says what it is not."""

import collections
import dataclasses
import enum
import functools

import pytest
import torch
from torch import nn

import torchcairn as tc
from helpers import assert_same
from wrappers import Attributes


class Task(enum.Enum):
    FIT = 1


@dataclasses.dataclass
class Cosine:
    rate: float = 1.0
    task: "Task | None" = None

    @functools.cached_property
    def doubled(self):
        return 2 * self.rate


@dataclasses.dataclass
class Linear:
    rate: float = 1.0
    task: "Task | None" = None


def restored(path, saved, live, **options):
    tc.save(path, {"x": saved})
    tc.restore(path, state := {"x": live}, **options)
    return state["x"]


OBJECTS = [nn.Linear(1, 1), torch.Generator(), Attributes(a=1)]


@pytest.mark.parametrize("saved", [*OBJECTS, Cosine(), collections.defaultdict(lambda: 0, a=1)])
@pytest.mark.parametrize("live", [None, tc.Value(None)])
def test_none_does_not_get_the_mere_contents_of_an_object(path, saved, live):
    with pytest.raises(tc.MismatchError, match=rf"\bx\b.*{type(saved).__name__} was saved"):
        restored(path, saved, live)


@pytest.mark.parametrize("saved", OBJECTS)
def test_a_state_dict_never_gets_those(path, saved):
    with pytest.raises(tc.MismatchError, match=rf"'x'.*{type(saved).__name__}.*Make one first"):
        restored(path, Attributes(inner=saved), Attributes(inner=None))


def test_a_defaultdict_of_a_builtin_needs_no_live_one(path, caplog):
    result = restored(path, collections.defaultdict(list, a=[1]), None)
    assert (result["a"], result["new"], caplog.text) == ([1], [], "")


def test_another_class_is_named(path, caplog):
    assert restored(path, Cosine(2.0), Linear()) == Linear(2.0)
    assert (
        "'x' was saved from the class Cosine, and is restored into the class Linear" in caplog.text
    )


def test_a_list_that_has_grown_keeps_the_class_of_each_item(path):
    saved = [Linear(2.0), Cosine(3.0), Linear(4.0)]
    assert restored(path, saved, [Linear(), Cosine()]) == saved


def test_an_annotation_in_text_lends_its_class(path):
    assert restored(path, Cosine(task=Task.FIT), Cosine()).task is Task.FIT


def test_a_cached_value_does_not_go_stale_and_another_attribute_is_missing(path):
    live = Cosine(1.0)
    live.best = live.doubled
    with pytest.raises(tc.MismatchError, match=r"missing +1  x\.best"):
        restored(path, Cosine(5.0), live)
    assert restored(path, Cosine(5.0), live, exclude="x.best").doubled == 10
    assert live.best == 2


def test_an_ordered_dict_gets_its_order_back(path):
    saved = collections.OrderedDict(b=1, a=2)
    assert restored(path, saved, collections.OrderedDict(a=0, b=0)) == saved


def test_a_dict_keyed_by_parameters_follows_a_rename(path):
    def job(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        return {"m": model, "shadows": {it: it.detach() * 2 for it in model.parameters()}}

    tc.save(path, job(0))
    tc.restore(path, live := job(1), rename={"m.0": "m.1", "m.1": "m.0"})
    assert len(live["shadows"]) == 4
    for parameter in live["m"].parameters():
        assert_same(live["shadows"][parameter], parameter.detach() * 2)


def test_a_tensor_in_a_state_dict_still_learns(path):
    saved, live = (Attributes(t=torch.full([1], it, requires_grad=True)) for it in (1.0, 0.0))
    assert restored(path, saved, live).t.requires_grad


def test_a_quantized_tensor_keeps_its_memory_order(path):
    images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    saved = torch.quantize_per_tensor(images, 0.1, 1, torch.quint8)
    result = restored(path, tc.Value(saved), tc.Value(None)).value
    assert result.stride() == saved.stride()
    assert result.equal(saved)


@pytest.mark.parametrize("base", [dict, torch.Tensor])
def test_an_attribute_of_a_subclass_is_kept(path, base):
    saved = type(f"Counting{base.__name__}", (base,), {})()
    saved.count_so_far = 3
    assert restored(path, saved, type(saved)()).count_so_far == 3
