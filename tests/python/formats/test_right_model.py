"""What would come out as another model than was saved is refused, with the cause."""

import argparse
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import torchcairn as tc
from helpers import assert_same
from ranks import run_ranks
from torchcairn.integrations import dcp as our_dcp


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


@pytest.mark.parametrize(
    ("wide", "narrow", "large"),
    [
        (torch.float32, torch.float16, 65520),
        (torch.bfloat16, torch.float8_e4m3fn, -480),
        (torch.float16, torch.float8_e5m2, 61440),
        (torch.float32, torch.bfloat16, torch.finfo(torch.float32).min),
        (torch.float64, torch.float32, 1e39),
    ],
)
@pytest.mark.parametrize("save", [tc.save, lambda *it, **own: tc.save_async(*it, **own).wait()])
def test_store_as_keeps_wide_what_would_overflow(path, save, wide, narrow, large):
    mask = torch.tensor([torch.inf, torch.nan, torch.finfo(narrow).max], dtype=wide)
    state = {"w": torch.ones(300, 400, dtype=wide).t(), "mask": mask}
    for value, stored in [(1, narrow), (large, wide), (2, narrow)]:
        state["w"][399, 17] = value
        save(path, state, store_as={"": narrow})
        tensors = tc.inspect(path).tensors
        assert (tensors["w"].stored_dtype, tensors["mask"].stored_dtype) == (stored, narrow)
        assert tc.load(path)["w"].equal(state["w"])


def save_one_large_shard(rank, path):
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for large in (1.0, 1e6):
        rows = DTensor.from_local(torch.full((2, 3), large if rank else 1.0), mesh, [Shard(0)])
        tc.save(
            path, {"w": rows}, store_as={"w": torch.float16}, group=torch.distributed.group.WORLD
        )


def test_one_ranks_large_value_keeps_the_whole_tensor_wide(path):
    run_ranks(2, save_one_large_shard, path)
    assert tc.load(path)["w"][:, 0].tolist() == [1, 1, 1e6, 1e6]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("saver", [dcp, our_dcp])
def test_the_model_is_found_in_a_step_of_torchtitan(path, tmp_path, saver):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
    slots = {"state.0.weight.exp_avg": torch.ones(3, 2), "param_groups.0.weight.lr": 0.1}
    rest = {"optimizer": slots, "train_state": {"step": 5}, "dataloader": {"dp_rank_0": b"x"}}
    saver.save(model.state_dict() | rest, checkpoint_id=path)
    tc.export(path, tmp_path / "out")
    assert [it.name for it in (tmp_path / "out").iterdir()] == ["model.safetensors"]
    tc.warm_start(path, live := nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2)))
    for weights in (
        tc.load(tmp_path / "out"),
        tc.load_inference(path),
        live.state_dict(),
    ):
        assert_same(dict(sorted(weights.items())), dict(sorted(model.state_dict().items())))


def test_an_export_has_no_trace_of_a_compiled_child(path, tmp_path):
    inner = nn.Sequential(nn.Linear(2, 2))
    state = {"state_dict": nn.ModuleDict({"net": torch.compile(inner)}).state_dict()}
    tc.save(path, state)
    tc.export(path, tmp_path / "wrapper")
    assert sorted(tc.load(tmp_path / "wrapper")) == ["net.0.bias", "net.0.weight"]
    tc.save(path, state, assets={"config.json": b"{}"})
    tc.export(path, tmp_path / "model")
    assert sorted(tc.load(tmp_path / "model")) == ["0.bias", "0.weight"]


def test_experts_under_other_names_are_no_new_head(path):
    trunk = {"trunk.weight": torch.ones(100)}
    tc.save(path, trunk | {"experts.0.w1": torch.ones(2), "experts.1.w1": torch.ones(2)})
    live = {"trunk.weight": torch.zeros(100), "experts.w1": torch.zeros(2, 2)}
    with pytest.raises(tc.MismatchError, match=r"experts under other names.*'experts\.0\.w1'"):
        tc.warm_start(path, live)
    tc.warm_start(path, live, exclude="experts")
    assert live["trunk.weight"].all()


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_the_placeholders_of_zero_3_are_no_weights(path, tmp_path, save):
    save({"0.weight": torch.empty(0), "0.bias": torch.ones(2)}, path)
    for attempt in (
        tc.load_inference,
        lambda it: tc.export(it, tmp_path / "out"),
        lambda it: tc.warm_start(it, nn.Sequential(nn.Linear(2, 2))),
    ):
        with pytest.raises(tc.UnsupportedError, match=r"'0\.weight'.*ZeRO-3"):
            attempt(path)


def test_every_dtype_of_safetensors_can_be_in_a_plain_file(path):
    names = ["float8_e8m0fnu", "float8_e4m3fnuz", "float4_e2m1fn_x2", "complex64"]
    state = {it: torch.arange(16).byte().view(getattr(torch, it)) for it in names}
    tc.save(path, state, safetensors={"model.safetensors": ""})
    for name, tensor in load_file(path / "model.safetensors").items():
        assert (tensor.dtype, tensor.view(torch.uint8).tolist()) == (
            state[name].dtype,
            [*range(16)],
        )


def test_a_model_with_a_load_hook_is_filled_or_refused_like_any_other(path):
    def hooked(width):
        model = nn.Sequential(nn.Linear(width, 4), nn.Linear(4, 1))
        model.register_load_state_dict_pre_hook(lambda *_: None)
        return model

    tc.save(path, {"model": (saved := hooked(8).bfloat16())})
    live = hooked(8)
    assert tc.warm_start(path, live).status.mismatched == []
    assert_same(live.state_dict(), saved.float().state_dict())
    with pytest.raises(tc.MismatchError, match=r"(?s)no place for.*0\.weight.*partly written"):
        tc.warm_start(path, hooked(9))


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["model", "critic", "critic_ema"], "model"),
        (["netG", "D_ema"], "netG"),
        (["generator", "g_ema"], "g_ema"),
        (["unet", "ema_model"], "ema_model"),
    ],
)
def test_another_modules_average_is_not_the_model(path, names, chosen):
    state = {name: nn.Linear(2, 2).state_dict() for name in names}
    torch.save(state, path)
    assert_same(tc.load_inference(path), state[chosen])


def test_the_model_is_found_under_a_lone_key_and_beside_an_empty_average(path):
    weights = dict(nn.Linear(2, 2).state_dict())
    for state in (
        {"app": {"model": weights, "optim": {}}},
        {"state_dict": weights, "state_dict_ema": {}},
    ):
        torch.save(state, path)
        assert_same(dict(tc.load_inference(path)), weights)


def test_a_warm_start_and_a_cast_to_8_bits_do_not_overflow(path, tmp_path):
    tc.save(path, {"weight": torch.tensor([[1.0, 1e6]])})
    with pytest.raises(tc.UnsupportedError, match=r"'weight'.*too large for float16"):
        tc.warm_start(path, nn.Linear(2, 1, bias=False).half())
    with pytest.raises(tc.UnsupportedError, match="too large for float8_e4m3fn"):
        tc.export(path, tmp_path / "out", dtype=torch.float8_e4m3fn)


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_module_that_was_pickled_whole_is_not_taken_for_empty(path):
    torch.save(
        {"model": torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))}, path
    )
    with pytest.raises(tc.UnsupportedError, match=r"'model\.0'.*quantized"):
        tc.load(path)


def test_the_weights_are_those_that_the_configuration_names(path):
    path.mkdir()
    (path / "config.json").write_text(
        '{"a": {"transformers_weights": 1}, "transformers_weights": "b.safetensors"}'
    )
    for name in ("model", "b"):
        save_file({name: torch.ones(1)}, path / f"{name}.safetensors")
    assert list(tc.load(path)) == ["b"]


def test_a_head_of_the_same_shape_is_not_suggested_for_another(path, caplog):
    trunk = {f"trunk.{it}": torch.ones(9) for it in range(9)}
    tc.save(
        path,
        trunk
        | {f"mlm.{it}": torch.ones(2) for it in ("dense.weight", "dense.bias", "norm", "out")},
    )
    live = trunk | {
        f"pooler.{it}": torch.ones(2) for it in ("dense.weight", "dense.bias", "scores")
    }
    assert len(tc.warm_start(path, live).status.missing) == 3
    assert "rename" not in caplog.text
