"""Checkpoints with a torch.save file for each rank: DeepSpeed's, without DeepSpeed, and verl's."""

import json
import shutil
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import command
import torchcairn as tc
from helpers import ROOT, assert_same
from ranks import run_ranks
from sliced_files import save_as_verl

SAMPLES = ROOT / "tests/data/zero"


@pytest.fixture(params=["2", "3"])
def sample(request, tmp_path):
    return shutil.copytree(SAMPLES / request.param, tmp_path / request.param)


def file_of(sample, rank, kind="optim"):
    (file,) = sample.glob(f"step/*pp_rank_{rank}_*{kind}_states.pt")
    return file


@pytest.mark.parametrize("below", ["", "step"])
def test_it_reads_as_the_live_engine_was(sample, below):
    loaded = tc.load(sample / below)
    assert list(loaded) == ["model", "optimizer"]
    found = {}
    for name, it in loaded["model"].items():
        slots = loaded["optimizer"]["state"].get(f"model.{name}", {})
        found[name] = [it.tolist(), *(slots[at].tolist() for at in slots if at != "step")]
    assert found.pop("head.weight") == found["embedding.weight"][:1]
    held = json.loads((SAMPLES / f"{sample.name}.json").read_text())
    assert found == held | {"calls": [held["calls"]]}
    assert tc.inspect(sample).world_size == 2
    tc.verify(sample)


def test_every_tool_takes_it(sample, tmp_path):
    weights = tc.load_inference(sample)
    (sample / "config.json").write_text("{}")
    (sample / "zero_to_fp32.py").touch()
    command.run("export", sample, tmp_path / "export")
    assert {it.name for it in (tmp_path / "export").iterdir()} == {
        "config.json",
        "model.safetensors",
    }
    exported = safetensors.torch.load_file(tmp_path / "export/model.safetensors")
    assert_same(exported["mix.weight"], weights["mix.weight"])
    with tc.open(sample) as reader:
        assert_same(reader["model.mix.weight"][1:6, 2:, 1], weights["mix.weight"][1:6, 2:, 1])
    tc.convert(sample, tmp_path / "ours")
    assert tc.diff(sample, tmp_path / "ours").equal
    assert "DeepSpeed" in command.run("show", sample).stdout


@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_file_is_named(sample, rank):
    (file := file_of(sample, rank)).unlink()
    with pytest.raises(tc.CorruptionError, match=f"{file.name}' is missing"):
        tc.inspect(sample)


def test_no_other_tag_stands_in_for_the_latest(sample):
    (sample / "latest").write_text("later")
    with pytest.raises(tc.CorruptionError, match="later' is missing"):
        tc.inspect(sample)


def test_a_file_of_another_rank_or_save_is_named(sample):
    first, second = file_of(sample, 0), file_of(sample, 1)
    shutil.copy(first, second)
    with pytest.raises(tc.CorruptionError, match=f"{second.name}.*rank 0 has written it"):
        tc.inspect(sample)
    shutil.copy(file_of(SAMPLES / {"2": "3", "3": "2"}[sample.name], 1), second)
    with pytest.raises(tc.CorruptionError, match=f"{second.name}.*not of the same save"):
        tc.inspect(sample)
    shutil.copy(file_of(SAMPLES / sample.name, 1), second)
    shutil.copy(second, extra := second.with_name(second.name.replace("pp_rank_1", "pp_rank_2")))
    with pytest.raises(
        tc.CorruptionError, match=r"pp_rank_2_.*(left from another save|is missing)"
    ):
        tc.inspect(sample)
    extra.unlink()
    with zipfile.ZipFile(second) as archive:  # Its first record is a copy of rank 0's counter.
        moments = archive.read(next(it for it in archive.namelist() if it.endswith("data/1")))
    second.write_bytes(second.read_bytes().replace(moments, moments[::-1]))
    with pytest.raises(tc.CorruptionError, match=second.name):
        tc.verify(sample)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("layer_00-model_states.pt", "a pipeline"),
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "experts"),
    ],
)
def test_more_than_zero_is_refused(sample, name, cause):
    (sample / "step" / name).touch()
    with pytest.raises(tc.UnsupportedError, match=cause):
        tc.inspect(sample)


def new_state(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 5), nn.Linear(5, 5), nn.Linear(5, 5))
    model[3].weight = model[2].weight
    return model


def train_in_slices(_, folder, shape, steps=2):
    model = new_state(0)
    names = ("dp", "tp") if shape == "tp" else ("copies", "dp")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
    if shape == "tp":
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"] if shape == "tp" else mesh)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for step in range(1, steps + 1):
        model(torch.ones(2, 5)).sum().backward()
        optimizer.step()
        save_as_verl(model, optimizer, folder / str(step))
    tc.save(folder / "ours", {"model": model, "optimizer": optimizer})


@pytest.mark.parametrize("shape", ["tp", "hsdp"])
def test_slices_of_dtensors_make_the_whole(tmp_path, shape):
    run_ranks(4, train_in_slices, tmp_path, shape)
    step, restored = tmp_path / "2", []
    for source in (step, tmp_path / "ours"):
        model = new_state(1)
        tc.restore(
            source, {"model": model, "optimizer": (adam := torch.optim.AdamW(model.parameters()))}
        )
        restored.append([dict(model.state_dict()), adam.state_dict()["state"]])
    assert_same(*restored)
    (step / "huggingface").mkdir()
    (step / "huggingface/config.json").write_text("{}")
    tc.export(step, tmp_path / "export")
    assert (tmp_path / "export/config.json").exists()

    name = "optim_world_size_4_rank_2.pt"
    shutil.copy(tmp_path / "1" / name, step)
    with pytest.raises(tc.CorruptionError, match=f"{name}.*differ in their step"):
        tc.load(step)
    (step / "model_world_size_4_rank_3.pt").unlink()
    with pytest.raises(tc.CorruptionError, match=r"model_world_size_4_rank_3\.pt' is missing"):
        tc.load(step)


def test_plain_tensors_that_differ_are_not_taken_for_wholes(tmp_path):
    for rank in range(2):
        state = {"flat": torch.full([3], rank), "same": torch.ones(2)}
        torch.save(state, tmp_path / f"model_world_size_2_rank_{rank}.pt")
    with pytest.raises(tc.UnsupportedError, match=r"model\.flat.*differs between the ranks"):
        tc.load(tmp_path)
    assert_same(tc.load(tmp_path, select="model.same"), {"model": {"same": torch.ones(2)}})


@pytest.mark.parametrize(
    "of_rank",
    [
        lambda rank: rank,
        lambda rank: [1, "text", 0.1 + rank * 1e-15],
        lambda rank: (0, [torch.full([2], rank)]),
        lambda rank: [0] * (rank + 1),
        lambda rank: [{"seed": rank}],
    ],
)
def test_values_that_differ_are_not_taken_from_rank_0(tmp_path, of_rank):
    for rank in range(2):
        state = {"own": of_rank(rank), "same": of_rank(0)}
        torch.save(state, tmp_path / f"model_world_size_2_rank_{rank}.pt")
    with pytest.raises(tc.UnsupportedError, match=r"model\.own.*differs between the ranks"):
        tc.load(tmp_path)
    assert_same(tc.load(tmp_path, select="model.same"), {"model": {"same": of_rank(0)}})
