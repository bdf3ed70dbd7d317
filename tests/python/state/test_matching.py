"""Keys, options and the status."""

import gc

import pytest
import torch
from torch import nn

import torchcairn as tc
from helpers import assert_same, small_model


def test_a_module_and_its_state_dict_are_interchangeable(path):
    saved = small_model(0)
    for source in (saved, saved.state_dict(), dict(saved.state_dict())):
        tc.save(path, {"model": source})
        for as_dict in (False, True):
            model = small_model(1)
            tc.restore(path, {"model": model.state_dict() if as_dict else model})
            assert_same(model.state_dict(), saved.state_dict())
        small_model(1).load_state_dict(tc.load(path)["model"])


def test_dotted_names_match_nesting(path):
    tc.save(path, {"a.b": {"c": torch.ones(1)}, "d": {"e.f": 2}})
    live = {"a": {"b.c": torch.zeros(1)}, "d.e": {"f": 0}}
    assert tc.restore(path, live).restored == ["a.b.c", "d.e.f"]
    assert (live["a"]["b.c"], live["d.e"]["f"]) == (1, 2)


def test_select_takes_whole_segments(path):
    tc.save(
        path, {"model": small_model(), "model_ema": small_model(), "log": [torch.ones(1), 2, 3]}
    )
    assert list(tc.load(path, select="model")) == ["model"]
    assert list(tc.load(path, select=["model.3"])["model"]) == ["3.weight", "3.bias"]
    assert tc.load(path, select="log.1") == {"log": {1: 2}}
    with pytest.raises(tc.NotFoundError, match=r"'mod'.*'model_ema'"):
        tc.load(path, select="mod")

    model = small_model(1)
    status = tc.restore(path, {"model": model, "other": torch.zeros(1)}, select="model.0")
    assert status.restored == ["model.0.bias", "model.0.weight"]
    assert_same(model[0].weight, small_model()[0].weight)
    assert_same(model[3].weight, small_model(1)[3].weight)


def test_rename(path):
    tc.save(path, {"model": small_model(0), "ema": small_model(1)})
    model = small_model(2)
    tc.restore(path, model, select="ema", rename={"ema.": ""})
    assert_same(model.state_dict(), small_model(1).state_dict())
    with pytest.raises(tc.InvalidArgumentError, match="Use select"):
        tc.restore(path, {"model": model}, rename={"ema": "model"})

    swapped = {"model": small_model(2), "ema": small_model(2)}
    tc.restore(path, swapped, rename={"ema": "model", "model": "ema"})
    assert_same(swapped["ema"].state_dict(), small_model(0).state_dict())


@pytest.mark.parametrize(
    ("saved_key", "live_key", "hint"),
    [
        ("model.module", "model", "{'model.module': 'model'}"),
        ("", "net", "{'': 'net'}"),
        ("a", "b.c", "{'a': 'b.c'}"),
    ],
)
def test_the_likely_rename_is_suggested(path, saved_key, live_key, hint):
    tc.save(path, {saved_key: small_model()} if saved_key else small_model())
    with pytest.raises(tc.MismatchError) as caught:
        tc.restore(path, {live_key: small_model()})
    assert f"rename={hint}" in str(caught.value)
    tc.restore(path, {live_key: small_model()}, rename={saved_key: live_key})


@pytest.mark.parametrize("select", [None, "model"])
def test_a_bare_model_against_a_training_checkpoint_is_told_how(path, select):
    tc.save(path, {"model": small_model(), "epoch": 3})
    with pytest.raises(tc.MismatchError, match=r"(?s)matching +0.*\{'model': state\} with select"):
        tc.restore(path, small_model(), select=select)


def test_nothing_is_cast_unless_asked(path):
    tc.save(path, {"x": torch.tensor([1.5]), "z": torch.tensor([1j])})
    target = torch.zeros(1).half()
    assert tc.restore(path, {"x": target}, select="x", strict=False).mismatched == ["x"]
    assert target == 0
    assert tc.restore(path, {"x": target}, select="x", cast=True).cast == ["x"]
    assert target == 1.5
    with pytest.raises(tc.MismatchError, match="cannot be cast"):
        tc.restore(path, {"z": target}, select="z", cast=True)


def test_lower_precision_is_recorded_and_widened(path):
    state = {
        "ema": {"w": torch.randn(300), "step": torch.tensor(1001.0), "n": torch.arange(3)},
        "w": torch.randn(300),
    }
    tc.save(path, state, store_as={"ema": torch.bfloat16})
    info = tc.inspect(path).tensors["ema.w"]
    assert (info.dtype, info.stored_dtype) == (torch.float32, torch.bfloat16)
    assert tc.inspect(path).tensor_bytes == 600 + 4 + 24 + 1200

    expected = {**state, "ema": {**state["ema"], "w": state["ema"]["w"].bfloat16().float()}}
    assert_same(tc.load(path), expected)
    assert tc.restore(path, state).cast == []
    assert_same(state, expected)


def tied_state(seed):
    torch.manual_seed(seed)
    embedding, head, flat = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False), torch.randn(9)
    head.weight = embedding.weight
    return {
        "model": nn.ModuleDict({"embedding": embedding, "head": head}),
        "views": list(flat.split(3)),
    }


def test_tied_tensors_are_stored_once_and_stay_tied(path):
    saved, live = tied_state(0), tied_state(1)
    tc.save(path, saved)
    info = tc.inspect(path)
    assert info.tensor_bytes == 4 * (15 + 9)
    assert info.tensors["model.head.weight"].tied_to == "model.embedding.weight"
    assert len(tc.restore(path, live).restored) == 5
    assert live["model"].head.weight is live["model"].embedding.weight
    assert_same(live["views"], saved["views"])
    loaded = tc.load(path)["model"]
    assert loaded["head.weight"] is loaded["embedding.weight"]


def test_ties_on_one_side_only(path):
    one = torch.ones(2)
    tc.save(path, {"a": one, "b": one.detach()})
    untied = {"a": torch.zeros(2), "b": torch.zeros(2)}
    tc.restore(path, untied)
    assert_same(untied, {"a": one, "b": one})
    tc.restore(path, {"b": torch.zeros(2)}).assert_consumed()

    shared = torch.zeros(2)
    tc.save(path, {"a": one, "b": one + 1})
    with pytest.raises(tc.MismatchError, match="saved values differ"):
        tc.restore(path, {"a": shared, "b": shared})
    assert not shared.any()
    for saved in ({"a": one, "b": one.clone()}, {"b": one}):
        tc.save(path, saved)
        assert tc.restore(path, {"a": shared.zero_(), "b": shared}).restored == ["a", "b"]
        assert shared.all()


def test_empty_tensors_are_never_tied_by_address(path):
    tc.save(path, {"a": torch.empty(0), "b": torch.empty(0)})
    assert tc.inspect(path).tensors["b"].tied_to is None


def test_a_lazy_a_missing_and_an_extra_layer(path):
    saved = nn.ModuleDict(
        {"lazy": nn.Linear(2, 3), "gone": nn.Linear(1, 1), "wide": nn.Linear(2, 2)}
    )
    tc.save(path, saved)
    live = nn.ModuleDict(
        {"lazy": nn.LazyLinear(3), "extra": nn.Linear(1, 1), "wide": nn.Linear(4, 2)}
    )
    with pytest.raises(tc.MismatchError, match="unchanged"):
        tc.restore(path, live)
    assert live["lazy"].has_uninitialized_params()

    status = tc.restore(path, live, strict=False)
    assert status.restored == ["lazy.bias", "lazy.weight", "wide.bias"]
    assert status.missing == ["extra.bias", "extra.weight"]
    assert status.unused == status.pending == ["gone.bias", "gone.weight"]
    assert status.reasons == {"wide.weight": "saved float32[2, 2], live float32[2, 4]"}
    assert str(status).splitlines()[:2] == [
        "restored        3",
        "missing         2  extra.bias, extra.weight",
    ]


@pytest.mark.parametrize(
    ("live", "passes"),
    [
        ({"a": 0, "b": 0}, (True, True, True)),
        ({"a": 0, "b": 0, "empty": {}, "nothing": []}, (True, True, True)),
        ({"a": 0}, (False, True, True)),
        ({"a": 0, "b": {}}, (False, True, True)),
        ({"a": 0, "b": 0, "c": 0}, (False, False, True)),
        ({"x": 0}, (False, False, False)),
        ({}, (False, True, False)),
    ],
)
def test_the_three_assertions(path, live, passes):
    tc.save(path, {"a": torch.ones(1), "b": torch.ones(1), "valueless": {"inner": {}}})
    state = {name: torch.zeros(1) if item == 0 else item for name, item in live.items()}
    status = tc.restore(path, state, strict=False)
    checks = (
        status.assert_consumed,
        status.assert_existing_objects_matched,
        status.assert_nontrivial_match,
    )
    for check, expected in zip(checks, passes, strict=True):
        if expected:
            assert check() is status
        else:
            with pytest.raises(tc.MismatchError):
                check()


def test_skipped_keys_are_logged_unless_expected(path, caplog):
    tc.save(path, {"a": 1, "b": 2})
    tc.restore(path, {"a": 0}, strict=False).expect_partial()
    gc.collect()
    assert not caplog.text
    tc.restore(path, {"a": 0}, strict=False)
    assert "unused          1  b" in caplog.text


def test_inspect(path):
    tc.save(path, {"model": small_model(), "epoch": 3}, metadata={"run": "a", "seeds": (1, 2)})
    for file in path.glob("*.safetensors"):
        file.unlink()
    info = tc.inspect(path)
    assert info.tensors["model.0.weight"] == tc.TensorInfo(
        torch.float32, (8, 4), torch.float32, None, None
    )
    assert (info.values, info.metadata) == ({"epoch": 3}, {"run": "a", "seeds": (1, 2)})
    assert (info.inference, info.step, info.world_size) == ("model", None, 1)
