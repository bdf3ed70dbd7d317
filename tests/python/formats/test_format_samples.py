"""The checkpoints in tests/data, which other libraries wrote: whole, damaged and cut short."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import torchcairn as tc
from helpers import ROOT, assert_same

SAMPLES = Path(os.environ.get("TORCHCAIRN_SAMPLES", ROOT / "tests/data"))
INDEX = "model.safetensors.index.json"


def counting(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: Path(shutil.copytree(SAMPLES / name, tmp_path / name))


def gpt2_weights():
    shards = sorted((SAMPLES / "gpt2").glob("*.safetensors"))
    assert len(shards) > 1
    return {k: v for shard in shards for k, v in safetensors.torch.load_file(shard).items()}


@pytest.mark.parametrize("name", ["gpt2", f"gpt2/{INDEX}"])
def test_a_hugging_face_directory_reads_as_its_shards_do(name):
    assert_same(tc.load(SAMPLES / name), gpt2_weights())
    assert_same(tc.load_inference(SAMPLES / name), gpt2_weights())


def test_a_configuration_travels_as_an_asset(tmp_path):
    tc.convert(SAMPLES / "gpt2", tmp_path / "ours")
    assert tc.inspect(tmp_path / "ours").assets.keys() == {"config.json", "generation_config.json"}
    report = tc.convert(tmp_path / "ours", tmp_path / "theirs", to="safetensors")
    assert report.left_out == {}
    for name in ("config.json", "generation_config.json"):
        assert (tmp_path / "theirs" / name).read_bytes() == (SAMPLES / "gpt2" / name).read_bytes()
    assert_same(safetensors.torch.load_file(tmp_path / "theirs/model.safetensors"), gpt2_weights())


def test_an_index_may_have_a_byte_order_mark_and_crlf(copy_of):
    index = copy_of("gpt2") / INDEX
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    assert_same(tc.load(index.parent), gpt2_weights())


def test_an_index_that_is_no_json_is_refused_with_its_line(copy_of):
    index = copy_of("gpt2") / INDEX
    index.write_text('{\n  "metadata": {},\n  // by hand\n  "weight_map": {}\n}')
    with pytest.raises(tc.CorruptionError, match="not valid JSON in UTF-8 on line 3"):
        tc.load(index.parent)


def test_the_links_of_a_hub_cache_are_followed(tmp_path):
    for file in (SAMPLES / "gpt2").iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert_same(tc.load(tmp_path), gpt2_weights())


@pytest.mark.parametrize(
    ("home", "complaint"),
    [
        ("../gpt2/model-00001.safetensors", "outside its directory"),
        ("/model.safetensors", "outside its directory"),
        ("absent.safetensors", "absent.safetensors' is missing"),
        (3, "not an object of strings"),
    ],
)
def test_a_bad_index_is_refused(copy_of, home, complaint):
    index = copy_of("gpt2") / INDEX
    contents = json.loads(index.read_text())
    contents["weight_map"]["transformer.wte.weight"] = home
    index.write_text(json.dumps(contents))
    with pytest.raises(tc.CorruptionError, match=complaint):
        tc.load(index.parent)


def test_an_index_that_promises_more_is_refused(copy_of):
    index = copy_of("gpt2") / INDEX
    contents = json.loads(index.read_text())
    contents["weight_map"]["ghost"] = contents["weight_map"]["transformer.wte.weight"]
    index.write_text(json.dumps(contents))
    with pytest.raises(tc.CorruptionError, match=r"puts 'ghost' in .*, which lacks it"):
        tc.load(index.parent)


def test_shards_without_their_index_are_no_model(copy_of):
    directory = copy_of("gpt2")
    for file in [directory / INDEX, *sorted(directory.glob("*.safetensors"))[1:]]:
        file.unlink()
    with pytest.raises(tc.CorruptionError, match="index is missing"):
        tc.load(directory)


@pytest.mark.parametrize("name", ["tf_objects", "tf_objects/ckpt-1", "tf_objects/ckpt-1.index"])
def test_a_tensorflow_object_graph_loads_as_a_nest(name):
    state = tc.load(SAMPLES / name)
    dtypes = state.pop("dtypes")
    assert len(dtypes) == 15
    for dtype, tensor in dtypes.items():
        assert_same(tensor, torch.tensor([0, 1, 2]).to(getattr(torch, dtype)))
    layers = {
        "0": {"kernel": counting(2, 3)},
        "1": {"kernel": counting(2, 3), "bias": torch.tensor([1.0, 2.0])},
    }
    expected = {
        "model": {"layers": layers, "odd": {"a.b/c": torch.tensor(7)}},
        "optimizer": {"state": {"model.layers.1.bias": {"momentum": torch.tensor([3.0, 4.0])}}},
        "title": "résumé".encode(),
        "words": [[b"ab", b""], [b"c", b"d"]],
        "empty": torch.zeros(0, 3),
        "save_counter": 1,
    }
    assert_same(state, expected)
    assert state["model"]["layers"]["0"]["kernel"] is state["model"]["layers"]["1"]["kernel"]


def test_a_tensorflow_checkpoint_restores_a_module_and_the_counter():
    layers = torch.nn.ModuleList([torch.nn.Module(), torch.nn.Module()])
    layers[0].kernel = layers[1].kernel = torch.nn.Parameter(torch.zeros(2, 3))
    layers[1].bias = torch.nn.Parameter(torch.zeros(2))
    checkpoint = tc.Checkpoint(model=torch.nn.ModuleDict({"layers": layers}))
    status = checkpoint.restore(SAMPLES / "tf_objects/ckpt-1")
    status.assert_existing_objects_matched().expect_partial()
    assert_same(layers[1].kernel, counting(2, 3))
    assert checkpoint.save_counter == 1


def test_a_saved_model_gives_its_variables():
    assert_same(tc.load(SAMPLES / "tf_saved_model"), {"weight": counting(3, 2)})


def test_tensorflow_slices_are_joined_and_a_variant_is_named(path):
    expected = {
        "dense.kernel": counting(4, 6),
        "dense.kernel.Adam": -counting(4, 6),
        "long": (counting(8300) % 251).byte(),
        "global_step": torch.tensor(12),
    }
    with pytest.raises(tc.UnsupportedError, match=r"'optional'.*exclude"):
        tc.convert(SAMPLES / "tf_slices", path)
    assert_same(tc.load(SAMPLES / "tf_slices/model", exclude="optional"), expected)
    tc.convert(SAMPLES / "tf_slices", path, exclude="optional")
    assert_same(tc.load(path), expected)


def test_a_distributed_checkpoint_loads_whole():
    model = {
        "rows": counting(7, 2),
        "columns": counting(2, 5).bfloat16(),
        "short": counting(2),
        "copied": counting(3),
    }
    assert_same(tc.load(SAMPLES / "dcp"), {"model": model, "step": 5})
    info = tc.inspect(SAMPLES / "dcp")
    assert (info.tensor_bytes, info.producer) == (96, "torch.distributed.checkpoint")


@pytest.mark.parametrize(
    ("name", "key", "shape"),
    [("dcp", "model.rows", (7, 2)), ("tf_slices/model", "dense.kernel", (4, 6))],
)
def test_a_shard_restores_across_stored_parts(name, key, shape):
    local = torch.zeros(3, 1)
    state = {key: tc.Sharded(local, shape, [((1, 1), (3, 1))])}
    tc.restore(SAMPLES / name, state, strict=False).expect_partial()
    assert_same(local, counting(*shape)[1:4, 1:2])


def data_files_of(directory):
    endings = (".index", ".safetensors", INDEX, ".distcp", ".metadata")
    return [
        file
        for file in sorted(directory.rglob("*"))
        if file.name.endswith(endings) or ".data-" in file.name
    ]


@pytest.mark.parametrize("name", ["gpt2", "tf_objects", "tf_slices", "tf_saved_model", "dcp"])
def test_a_file_that_is_cut_short_or_missing_is_named(copy_of, name):
    directory = copy_of(name)
    for file in data_files_of(directory):
        contents = file.read_bytes()
        for size in (0, 3, 9, len(contents) // 2, len(contents) - 2):
            file.write_bytes(contents[:size])
            with pytest.raises(tc.CorruptionError, match=file.name):
                tc.verify(directory)
        file.unlink()
        with pytest.raises((tc.CorruptionError, tc.NotFoundError)):
            tc.verify(directory)
        file.write_bytes(contents)
    tc.verify(directory)


@pytest.mark.parametrize("name", ["tf_objects", "tf_slices", "dcp"])
def test_a_flipped_bit_never_gives_a_wrong_value(copy_of, name):
    directory = copy_of(name)
    unreadable = "optional" if name == "tf_slices" else None
    expected = tc.load(directory, exclude=unreadable)
    chance = random.Random(0)
    refusals = []
    for file in data_files_of(directory):
        contents = file.read_bytes()
        for _ in range(0 if file.name == ".metadata" else 25):  # That file has no checksum.
            damaged = bytearray(contents)
            damaged[chance.randrange(len(damaged))] ^= 1 << chance.randrange(8)
            file.write_bytes(damaged)
            try:
                assert_same(tc.load(directory, exclude=unreadable), expected)
            except tc.CorruptionError as error:
                refusals.append((file.name, str(error)))
        file.write_bytes(contents)
    assert len(refusals) > 10
    assert [message for file, message in refusals if file not in message] == []


def test_damaged_metadata_gives_only_typed_errors(copy_of):
    file = copy_of("dcp") / ".metadata"
    contents = file.read_bytes()
    chance = random.Random(0)
    refused = 0
    for _ in range(150):
        damaged = bytearray(contents)
        damaged[chance.randrange(len(damaged))] ^= 1 << chance.randrange(8)
        file.write_bytes(damaged)
        try:
            tc.load(file.parent)
        except tc.CheckpointError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("name", "key", "shape"),
    [("dcp", "model.rows", (7, 2)), ("tf_saved_model", "weight", (3, 2))],
)
def test_damage_is_found_before_the_target_changes(copy_of, name, key, shape):
    directory = copy_of(name)
    stored = counting(6).numpy().tobytes()
    for file in data_files_of(directory):
        file.write_bytes(file.read_bytes().replace(stored, stored[::-1]))
    target = torch.full(shape, -1.0)
    with pytest.raises(tc.CorruptionError, match=f"'{key}'.* fails its checksum"):
        tc.restore(directory, {key: target}, select=key)
    assert (target == -1).all()
