"""average() and diff()."""

import math

import pytest
import torch

import torchcairn as tc
from helpers import assert_same, small_model, train


def saved(folder, *states):
    for number, state in enumerate(states):
        tc.save(folder / f"s{number}", state)
    return [folder / f"s{number}" for number in range(len(states))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_mean_is_rounded_once(tmp_path, path, dtype):
    tensors = [torch.randn(700, 500).to(dtype) for _ in range(3)]
    sources = saved(tmp_path, *({"w": it, "empty": it[:0]} for it in tensors))
    tc.average(sources, path, weights=[1, 2, 1], memory_budget=2**20)
    wide = [it.to(torch.complex128 if dtype.is_complex else torch.float64) for it in tensors]
    assert_same(tc.load(path)["w"], ((wide[0] + 2 * wide[1] + wide[2]) / 4).to(dtype))


def test_an_average_of_steps_restores_with_the_last_ones_counts(path, tmp_path, caplog):
    model = small_model()
    state = {"model": model, "opt": torch.optim.Adam(model.parameters()), "epoch": 0}
    weights = []
    with tc.Manager(tmp_path / "run", state, assets={"a.txt": b"a"}) as manager:
        for state["epoch"] in (1, 2):
            train(model, state["opt"], [state["epoch"]])
            weights.append(model[0].weight.detach().clone())
            manager.save(state["epoch"])
    tc.average(tmp_path / "run", path, step=[1, 2])
    tc.restore(path, state)
    assert_same(model[0].weight.data, ((weights[0].double() + weights[1]) / 2).float())
    assert (state["epoch"], state["opt"].state[model[0].weight]["step"]) == (2, 2)
    assert (tc.inspect(path).step, tc.load_asset(path, "a.txt"), caplog.text) == (None, b"a", "")


def test_formats_and_dtypes_may_differ(tmp_path):
    torch.save({"w": torch.ones(3, dtype=torch.bfloat16), "only": torch.ones(1)}, tmp_path / "a.pt")
    sources = [tmp_path / "a.pt", *saved(tmp_path, {"w": torch.full([3], 1 + 2**-7).bfloat16()})]
    with pytest.raises(tc.MismatchError, match="'only' is only in the first"):
        tc.average(sources, tmp_path / "out")
    tc.average(sources, tmp_path / "out.pt", "torch", select="w", dtype=torch.float32)
    assert_same(torch.load(tmp_path / "out.pt"), {"w": torch.full([3], 1 + 2**-8)})


def test_integers_that_differ_are_refused(tmp_path, path):
    with pytest.raises(tc.MismatchError, match=r"'q'.*holds integers"):
        tc.average(saved(tmp_path, {"q": torch.tensor([1, 2])}, {"q": torch.tensor([3, 8])}), path)
    assert not path.exists()


def test_a_source_without_weight_adds_no_nan(tmp_path, path):
    sources = saved(tmp_path, {"w": torch.tensor([-0.0, 1])}, {"w": torch.full([2], math.nan)})
    tc.average(sources, path, weights=[3, 0])
    assert_same(tc.load(path)["w"], torch.tensor([-0.0, 1]))


@pytest.mark.parametrize("weights", [[1], [1, -1], [1, math.nan], ["a", "b"]])
def test_bad_weights_write_nothing(tmp_path, path, weights):
    with pytest.raises(tc.InvalidArgumentError, match="weights"):
        tc.average(saved(tmp_path, *[{"w": torch.ones(1)}] * 2), path, weights=weights)
    assert not path.exists()


def test_shapes_must_agree(tmp_path, path):
    with pytest.raises(tc.MismatchError, match=r"'w' is float32\[1\] and float32\[2\]"):
        tc.average(saved(tmp_path, {"w": torch.ones(1)}, {"w": torch.ones(2)}), path)


def test_a_diff_lists_what_was_added_removed_and_changed(tmp_path):
    a = {"w": torch.zeros(2, 2), "same": torch.ones(1), "old": "x", "epoch": 1}
    b = {
        "w": torch.tensor([[0, 0.5], [0, 0.25]]),
        "same": a["same"],
        "new": torch.ones(3),
        "epoch": 2,
    }
    first, second = saved(tmp_path, a, b)
    found = tc.diff(first, second)
    assert (found.added, found.removed) == ({"new": (torch.float32, (3,))}, {"old": "x"})
    outline = (torch.float32, (2, 2))
    assert found.changed["w"] == tc.Change(outline, outline, 2, 0.5, (0, 1))
    assert (found.changed["epoch"].b, found.same, found.largest_difference) == (2, 1, 0.5)
    assert "by up to 0.5 in 'w'" in repr(found)
    assert found
    assert tc.diff(first, second, select="w", atol=0.5).equal
    assert not tc.diff(first, second, exclude=lambda key: key != "same")
    assert list(tc.diff(first, second, select=lambda key: key in ("same", "new")).added) == ["new"]


def test_a_diff_takes_other_formats_and_steps(tmp_path):
    state = {"model": (model := small_model())}
    with tc.Manager(tmp_path / "run", state, metric="loss") as manager:
        manager.save(1, {"loss": 0})
        torch.save(model.state_dict(), tmp_path / "best.pt")
        model[0].bias.data += 1
        manager.save(2, {"loss": 1})
    assert list(tc.diff(tmp_path / "run", step=(1, "latest")).changed) == ["model.0.bias"]
    assert tc.diff(tmp_path / "run", tmp_path / "best.pt", step="best", rename={"model": ""}).equal
    with pytest.raises(tc.InvalidArgumentError, match="two checkpoints"):
        tc.diff(tmp_path / "run")
