"""Patterns, average, export and show --stats."""

import math

import pytest
import torch

import torchcairn as tc
from command import NOT_FOUND, USAGE, lines, report, run
from helpers import assert_same


def blocks(value):
    block = {"attn": torch.full([2], value), "mlp": torch.full([2], -value)}
    return {"layers": {str(it): {k: v.clone() for k, v in block.items()} for it in range(2)}}


@pytest.fixture(params=["torchcairn", "torch"])
def source(request, path):
    tc.save(path, blocks(1.0)) if request.param == "torchcairn" else torch.save(blocks(1.0), path)
    return path


def test_patterns_select_exclude_and_rename(source, tmp_path):
    options = ["--select=layers.*.attn", "--exclude=*.[1-9]", "--rename=layers.*.attn=a*.w"]
    run("convert", source, tmp_path / "out", *options)
    assert list(tc.inspect(tmp_path / "out").tensors) == ["a0.w"]


def test_patterns_in_show_and_diff(path, tmp_path):
    tc.save(path, blocks(1.0))
    tc.save(tmp_path / "other", blocks(2.0))
    assert list(report("show", path, "--select=*.mlp")["tensors"]) == [
        "layers.0.mlp",
        "layers.1.mlp",
    ]
    changed = report("diff", path, tmp_path / "other", "--select=*.?.attn", code=1)["changed"]
    assert [it["key"] for it in changed] == ["layers.0.attn", "layers.1.attn"]
    for command in (["show", path], ["diff", path, path]):
        assert "*.ffn" in run(*command, "--select=*.ffn", code=NOT_FOUND).stderr


def test_a_key_with_wildcards_in_it_is_no_pattern(path):
    tc.save(path, {"a[0]": torch.ones(1), "a0": torch.ones(1), "*": torch.ones(1)})
    for key in ("a[0]", "*"):
        assert list(report("show", path, "--select", key)["tensors"]) == [key]


def test_average(source, tmp_path):
    tc.save(tmp_path / "other", blocks(5.0))
    run("average", source, tmp_path / "other", tmp_path / "out", "--weights", "3,1")
    assert_same(tc.load(tmp_path / "out"), blocks(2.0))
    run("average", source, source, tmp_path / "bad", "--weights=1", code=USAGE)


def test_export_takes_the_average_model_and_leaves_the_trainers_files(path, tmp_path):
    model = torch.nn.Linear(2, 2)
    average = torch.optim.swa_utils.AveragedModel(model)
    average.update_parameters(torch.nn.Linear(2, 2))
    assets = {"tokenizer.json": b"{}", "trainer_state.json": b"{}"}
    tc.save(path, {"model": model, "ema": average, "epoch": 1}, assets=assets)
    result = report("export", path, tmp_path / "out", "--dtype=float64", "--exclude=bias")
    assert list(result["left_out"]) == ["[asset trainer_state.json]"]
    assert_same(tc.load(tmp_path / "out"), {"weight": average.module.weight.data.double()})
    assert (tmp_path / "out/tokenizer.json").exists()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float8_e5m2])
def test_statistics_agree_with_pytorch(path, dtype):
    values = torch.randn(700_000).to(dtype)
    wide = values.double()
    values[:3] = torch.tensor([math.nan, math.inf, -math.inf]).to(dtype)
    tc.save(path, {"w": values, "n": torch.tensor([-3, 4]), "none": torch.zeros(0)})
    found = report("show", path, "--stats", "--memory=1MiB")
    numbers = {"min": wide[3:].min(), "max": wide[3:].max(), "norm": wide[3:].norm()}
    expected = {name: it.item() for name, it in numbers.items()} | {"nans": 1, "infinities": 2}
    assert found["tensors"]["w"] == found["total"] == pytest.approx(expected)
    assert (found["tensors"]["n"]["norm"], found["tensors"]["none"]["min"]) == (5, None)
    assert lines("show", path, "--stats")[-1] == "NaN or infinity in 1 tensor: w"


def test_statistics_find_the_step_at_which_a_run_went_bad(path):
    state = {"a": torch.ones(4), "b": torch.zeros(1)}
    with tc.Manager(path, state) as manager:
        manager.save(1)
        state["b"].fill_(math.nan)
        manager.save(2)
    assert lines("show", path, "--stats", "--step=all")[1:] == ["1 0 1 2 0 0", "2 1 1 2 1 0 b"]


def test_copy_trim_and_the_space_that_is_left(tmp_path):
    state = {"base": torch.nn.Linear(500, 500).requires_grad_(False), "slots": torch.ones(250_000)}
    with tc.Manager(source := tmp_path / "source", state, reuse=True) as manager:
        for step in (1, 2, 3):
            state["slots"] += 1
            manager.save(step)
    copy = tmp_path / "copy"
    assert report("copy", source, copy, "--step", "3")["copied"] == [str(copy / "3")]
    assert lines("copy", source, copy)[0].startswith("Copied 2 checkpoints and 0 other files")
    assert round(report("ls", copy)["stored_bytes"] / 1e6) == 4
    assert lines("trim", copy, "--exclude", "sl*")[-1] == "Took 2 MB out of 2 checkpoints"
    assert report("trim", copy, "--exclude", "sl*")["trimmed"] == []
    assert round(report("ls", copy)["stored_bytes"] / 1e6) == 2
    assert lines("ls", copy)[1].endswith("without slots")
