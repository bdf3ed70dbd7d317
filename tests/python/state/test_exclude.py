"""exclude= of a save and of a restore."""

import pytest
import torch

import torchcairn as tc
from helpers import assert_same, small_model, train
from wrappers import Attributes


def trained(seed):
    model = small_model(seed)
    train(model, optimizer := torch.optim.Adam(model.parameters()), range(seed))
    return {"model": model, "opt": optimizer, "step": seed}


def test_a_save_leaves_keys_out(path):
    tc.save(path, trained(1), exclude=["opt", "model.3", "model.0.bias"])
    loaded = tc.load(path)
    assert list(loaded) == ["model", "step"]
    assert [it for it in loaded["model"] if not it.startswith("1.")] == ["0.weight"]


def test_what_is_excluded_need_not_be_storable(path):
    state = {"x": torch.ones(1), "more": {"file": object(), "meta": torch.ones(1, device="meta")}}
    with pytest.raises(tc.UnsupportedError, match=r"'more\.file'"):
        tc.save(path, state, exclude="more.meta")
    tc.save(path, state, exclude=["more.file", "more.meta"])
    tc.restore(path, state, exclude=["more.file", "more.meta"])
    assert list(tc.inspect(path).tensors) == ["x"]


def test_a_restore_stays_strict_about_the_rest(path):
    tc.save(path, saved := trained(2))
    live = trained(1)
    live["model"][3] = head = torch.nn.Linear(8, 5)
    before = head.weight.clone()
    status = tc.restore(path, live, exclude=["model.3", "opt"])
    assert not status.missing + status.unused + status.mismatched
    assert_same(live["model"][0].state_dict(), saved["model"][0].state_dict())
    assert_same(head.weight, before)
    assert (live["step"], live["opt"].state[live["model"][0].weight]["step"]) == (2, 1)
    with pytest.raises(tc.MismatchError, match=r"model\.3\.bias"):
        tc.restore(path, live, exclude=["model.3.weight", "opt"])


def test_a_tied_tensor_is_saved_under_its_other_key(path):
    tc.save(path, {"a": (tied := torch.ones(2)), "b": tied}, exclude="a")
    assert_same(tc.load(path), {"b": tied})


def test_a_shared_container_loses_a_key_in_one_place_only(path):
    shared = {"x": torch.ones(1), "y": torch.zeros(1)}
    tc.save(path, {"a": shared, "b": shared}, exclude="a.x")
    assert_same(tc.load(path), {"a": {"y": shared["y"]}, "b": shared})


def test_a_key_that_names_nothing_is_refused(path):
    with pytest.raises(tc.InvalidArgumentError, match="exclude names 'mode'"):
        tc.save(path, trained(1), exclude="mode")
    assert not path.exists()


def test_a_manager_leaves_keys_out_both_ways(path):
    with tc.Manager(path, trained(1) | {"cache": object()}, exclude="cache") as manager:
        manager.save(1)
    with tc.Manager(path, live := trained(2) | {"cache": 5}, exclude="cache") as manager:
        assert (manager.restore(), live["step"], live["cache"]) == (1, 1, 5)


def contents(fill):
    return {"a": fill, "b": fill, "deep": {"c": fill}, "items": [torch.full([1], fill), fill]}


@pytest.mark.parametrize(
    "options", [{"exclude": ["x.a", "x.deep.c", "x.items.0"]}, {"select": ["x.b", "x.items.1"]}]
)
@pytest.mark.parametrize("hold", [tc.Value, lambda state: Attributes(**state)])
def test_what_is_left_out_of_an_object_keeps_its_live_value(path, hold, options):
    tc.save(path, {"x": hold(contents(1))})
    live = hold(contents(0))
    tc.restore(path, {"x": live}, **options)
    expected = contents(0) | {"b": 1, "items": [torch.full([1], 0), 1]}
    assert_same(live.value if isinstance(live, tc.Value) else live.state_dict(), expected)


def test_an_excluded_slot_or_option_keeps_its_live_value(path):
    tc.save(path, saved := trained(1))
    live = trained(2)
    live["opt"].param_groups[0]["lr"] = 0.5
    slots = live["opt"].state[live["model"][0].weight]
    moment = slots["exp_avg"].clone()
    tc.restore(path, live, exclude=["opt.state.model.0.weight.exp_avg", "opt.param_groups.0.lr"])
    expected = saved["opt"].state[saved["model"][0].weight] | {"exp_avg": moment}
    assert_same(live["opt"].state[live["model"][0].weight], expected)
    assert live["opt"].param_groups[0]["lr"] == 0.5


def test_excluded_gradients_stay(path):
    saved, live = trained(1)["model"], trained(2)["model"]
    for model in (saved, live):
        model(torch.ones(2, model[0].in_features)).sum().backward()
    tc.save(path, {"g": tc.Gradients(saved)})
    before = live[0].weight.grad.clone()
    tc.restore(path, {"g": tc.Gradients(live)}, exclude="g.0")
    assert_same([live[0].weight.grad, live[3].bias.grad], [before, saved[3].bias.grad])


def test_an_optimizer_that_was_saved_without_its_slots(path):
    saved, live = trained(1), trained(2)
    saved["opt"].param_groups[0]["lr"] = 0.5
    tc.save(path, saved, exclude="opt.state")
    with pytest.raises(tc.MismatchError, match="saved without its state"):
        tc.restore(path, live)
    tc.restore(path, live, exclude="opt.state")
    assert live["opt"].param_groups[0]["lr"] == 0.5
    assert {it["step"].item() for it in live["opt"].state.values()} == {2}


@pytest.mark.parametrize("exclude", ["old.a", "new.a"])
def test_either_name_keeps_a_value_in_a_renamed_object(path, exclude):
    tc.save(path, {"old": Attributes(a=1, b=1)})
    live = Attributes(a=0, b=0)
    tc.restore(path, {"new": live}, rename={"old": "new"}, exclude=exclude)
    assert (live.a, live.b) == (0, 1)


def test_a_list_that_is_left_with_a_gap_is_a_mismatch(path):
    tc.save(path, {"x": [torch.ones(1), torch.ones(2), torch.ones(3)]})
    with pytest.raises(tc.MismatchError, match=r"only the items \[0, 2\].*its items"):
        tc.restore(path, {"x": []}, exclude="x.1")
    tc.restore(path, live := {"x": [torch.zeros(1), None, torch.zeros(3)]}, exclude="x.1")
    assert_same(live["x"], [torch.ones(1), None, torch.ones(3)])


def test_a_key_below_a_tensors_key_is_excluded_alone(path, tmp_path):
    def quantized(number):
        return {"w": torch.full((2,), number), "w.absmax": torch.tensor(number), "n": number}

    tc.save(path, quantized(1.0))
    assert list(tc.load(path, exclude="w.absmax")) == ["w", "n"]
    for live in (quantized(0.0), Attributes(**quantized(0.0))):
        tc.restore(path, live, exclude="w.absmax")
        values = getattr(live, "__dict__", live)
        assert (values["w"].tolist(), values["w.absmax"].item()) == ([1, 1], 0)
    tc.convert(path, tmp_path / "copy", exclude="w.absmax")
    assert list(tc.load(tmp_path / "copy")) == ["w", "n"]
    tc.save(tmp_path / "other", quantized(3.0) | {"n": 1.0})
    assert list(tc.diff(path, tmp_path / "other", exclude="w.absmax").changed) == ["w"]
    tc.average([path, tmp_path / "other"], tmp_path / "mean", exclude="w.absmax")
    assert tc.load(tmp_path / "mean")["w"].tolist() == [2, 2]
    assert list(tc.load(path, select="w.absmax")) == ["w.absmax"]


@pytest.mark.parametrize("hold", [dict, Attributes])
def test_one_saved_value_does_not_replace_what_is_partly_excluded(path, hold):
    tc.save(path, {"held": hold(x=None)})
    live = {"held": hold(x={"a": 1, "b": 2})}
    with pytest.raises(tc.MismatchError, match="saved as one value"):
        tc.restore(path, live, exclude="held.x.a")
    tc.restore(path, live, exclude="held.x.a", strict=False).expect_partial()
    assert getattr(live["held"], "__dict__", live["held"]) == {"x": {"a": 1, "b": 2}}


def test_a_selected_item_fills_an_attribute_that_is_none(path):
    tc.save(path, {"held": Attributes(best={"loss": 1.0, "epoch": 3})})
    tc.restore(path, {"held": (live := Attributes(best=None))}, select="held.best.loss")
    assert live.best == {"loss": 1.0}
