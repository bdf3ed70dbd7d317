"""What would come out as another model than was saved is refused, with the cause."""

import argparse
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import torchcairn as tc
from helpers import assert_same


class Shadow:
    def __init__(self):
        self.weights = torch.ones(4)


def scaled_fp8(path, name="weight_scale_inv"):
    codes = torch.full([4, 4], 448.0).to(torch.float8_e4m3fn)
    save_file({"0.weight": codes, f"0.{name}": torch.full([1, 1], 1e-3)}, path)
    return path


@pytest.mark.parametrize("name", ["weight_scale_inv", "weight_scale", "scale_weight"])
def test_quantized_codes_are_never_cast_without_their_scales(tmp_path, name):
    source, model = scaled_fp8(tmp_path / "a.safetensors", name), nn.Sequential(nn.Linear(4, 4))
    before = model[0].weight.clone()
    with pytest.raises(tc.MismatchError, match=f"without its scales '0.{name}'"):
        tc.warm_start(source, model)
    assert torch.equal(model[0].weight, before)
    with pytest.raises(tc.UnsupportedError, match=f"its scales '0.{name}'"):
        tc.export(source, tmp_path / "b.safetensors", dtype=torch.bfloat16)
    tc.export(source, tmp_path / "b.safetensors")
    assert_same(load_file(tmp_path / "b.safetensors"), load_file(source))


def test_a_model_that_has_the_scales_takes_them(tmp_path):
    saved = load_file(source := scaled_fp8(tmp_path / "a.safetensors"))
    live = {key: torch.zeros_like(it) for key, it in saved.items()}
    tc.warm_start(source, live).status.assert_consumed()
    assert_same(live, saved)


@pytest.mark.parametrize(
    "write", [tc.convert, tc.export, lambda it, *a, **k: tc.average([it, it], *a, **k)]
)
def test_no_finite_value_becomes_infinite(tmp_path, write):
    weights = {"mask": torch.tensor([-torch.inf, 1]), "variance": torch.tensor([1e5, torch.nan])}
    tc.save(source := tmp_path / "a", weights)
    with pytest.raises(tc.UnsupportedError, match="'variance' has values that are too large"):
        write(source, tmp_path / "b", dtype=torch.float16)
    write(source, tmp_path / "b", dtype=torch.float16, exclude="variance")
    assert_same(tc.load(tmp_path / "b")["mask"], weights["mask"].half())


def test_what_a_conversion_cannot_read_has_to_be_excluded(tmp_path):
    torch.save({"model": {"w": torch.ones(2)}, "shadow": Shadow()}, source := tmp_path / "a.pt")
    with pytest.raises(tc.UnsupportedError, match=r"'shadow'.*Shadow.*exclude"):
        tc.convert(source, tmp_path / "b")
    tc.convert(source, tmp_path / "b", exclude="shadow")
    assert_same(tc.load(tmp_path / "b"), {"model": {"w": torch.ones(2)}})
    tc.export(source, tmp_path / "c.safetensors")


def test_a_module_that_was_pickled_whole_is_not_taken_for_no_weights(tmp_path):
    torch.save({"epoch": 3, "model": nn.Linear(2, 2)}, source := tmp_path / "a.pt")
    for attempt in (
        lambda: tc.load_inference(source),
        lambda: tc.export(source, tmp_path / "b"),
        lambda: tc.warm_start(source, nn.Linear(2, 2)),
    ):
        with pytest.raises(tc.UnsupportedError, match=r"Linear.*torch\.load"):
            attempt()


@pytest.mark.parametrize("kind", ["tensor", "pipeline", "expert"])
def test_one_ranks_file_of_megatron_is_no_model(tmp_path, kind):
    for ranks in (1, 2):
        arguments = argparse.Namespace(**{f"{kind}_model_parallel_size": ranks})
        state = {"args": arguments, "checkpoint_version": 3.0, "model": {"w": torch.ones(2)}}
        torch.save(state, tmp_path / f"{ranks}.pt")
    assert list(tc.load_inference(tmp_path / "1.pt")) == ["w"]
    for attempt in tc.load_inference, lambda it: tc.export(it, tmp_path / "out"):
        with pytest.raises(tc.UnsupportedError, match=f"one rank's part.*{kind}_model"):
            attempt(tmp_path / "2.pt")
    assert tc.load(tmp_path / "2.pt")["checkpoint_version"] == 3


@pytest.mark.parametrize("pattern", ["own/*.safetensors", "own/*.pb", "shards/*2-of*", "bin/*.bin"])
def test_a_git_lfs_pointer_is_named_as_one(tmp_path, pattern):
    weights = {"a": torch.ones(9), "b": torch.ones(9)}
    tc.save(tmp_path / "own", weights)
    tc.export(tmp_path / "own", tmp_path / "shards", shard_size=40)
    (tmp_path / "bin").mkdir()
    torch.save(weights, tmp_path / "bin/pytorch_model.bin")
    [file] = tmp_path.glob(pattern)
    file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(tc.CorruptionError, match=f"{file.name}' is a Git LFS pointer"):
        tc.load(file.parent)


def test_an_average_takes_no_weights_from_one_model_alone(tmp_path):
    for name, value in {"a": 1.0, "b": 3.0, "c": 3.0}.items():
        (folder := tmp_path / name / "2_Dense").mkdir(parents=True)
        (folder.parent / "config.json").write_text(json.dumps({"model_type": "bert"}))
        for place in (folder, folder.parent):
            save_file({"weight": torch.full([2], value)}, place / "model.safetensors")
    with pytest.raises(tc.MismatchError, match=r"2_Dense/model\.safetensors"):
        tc.average([tmp_path / "a", tmp_path / "b"], tmp_path / "soup", "safetensors")
    tc.average([tmp_path / "b", tmp_path / "c"], tmp_path / "soup", "safetensors")


@pytest.mark.parametrize(
    "make",
    [
        lambda it: torch.full([2], it, dtype=torch.int8),
        lambda it: torch.full([2], float(it)).to(torch.float8_e4m3fn),
        lambda it: torch.eye(2).mul(it).to_sparse(),
    ],
)
def test_weights_that_have_no_mean_must_be_equal_or_excluded(tmp_path, make):
    for name, (bias, value) in {"a": (1.0, 1), "b": (3.0, 2), "c": (5.0, 2)}.items():
        model = {"bias": torch.full([2], bias), "weight": make(value)}
        tc.save(tmp_path / name, {"model": model, "generator": torch.tensor([int(bias)] * 2)})
    with pytest.raises(tc.MismatchError, match=r"cannot average 'model\.weight"):
        tc.average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean")
    tc.average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean", exclude="model.weight")
    tc.average([tmp_path / "b", tmp_path / "c"], tmp_path / "equal")
    assert tc.load(tmp_path / "equal")["model"]["bias"].tolist() == [4, 4]
