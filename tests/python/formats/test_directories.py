"""Directories with several files. tests/interop has the libraries themselves write them."""

import json
import pickle

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import torchcairn as tc
from helpers import assert_same, peak_memory, run_python, small_model, train
from ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
WHOLE = torch.arange(15.0).view(5, 3)


def put(folder, files):
    """A number stands for weights with that value, and a list for an index of those files."""
    for name, contents in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, bytes):
            file.write_bytes(contents)
        elif isinstance(contents, list):
            file.write_text(json.dumps({"weight_map": {f"w{files[it]}": it for it in contents}}))
        else:
            save = save_file if name.endswith("safetensors") else torch.save
            save({f"w{contents}": torch.tensor([contents])}, file)
    return folder


def shards(stem, suffix, index, first):
    names = [f"{stem}-0000{it}-of-00002.{suffix}" for it in (1, 2)]
    return {names[0]: first, names[1]: first + 1, index: names}


SHARDED = shards("model", "safetensors", "model.safetensors.index.json", 1)
VARIANT = shards("model.fp16", "safetensors", "model.safetensors.index.fp16.json", 3)
PICKLED = shards("pytorch_model", "bin", "pytorch_model.bin.index.json", 5)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (VARIANT, "w3 w4"),
        (PICKLED, "w5 w6"),
        (SHARDED | VARIANT | PICKLED, "w1 w2"),
        (SHARDED | {"model.safetensors": 7}, "w7"),
        (VARIANT | {"pytorch_model.bin": 8}, "w8"),
        ({"pytorch_model.fp16.bin": 9, "training_args.bin": b"?"}, "w9"),
    ],
)
def test_the_weights_are_chosen_as_transformers_does(path, tmp_path, files, chosen):
    assert list(tc.load(put(path, files))) == chosen.split()
    report = tc.convert(path, tmp_path / "out")
    unused = {name for name, it in files.items() if type(it) is int and f"w{it}" not in chosen}
    assert {f"[file {it}]" for it in unused} <= report.left_out.keys()


def test_several_variants_have_to_be_named(path):
    put(path, VARIANT | {"model.bf16.safetensors": 1})
    with pytest.raises(tc.NotFoundError, match=r"model\.bf16\.safetensors.*index\.fp16\.json"):
        tc.load(path)
    assert list(tc.load(path / "model.safetensors.index.fp16.json")) == ["w3", "w4"]


def test_a_missing_pickled_shard_is_named(path):
    (put(path, PICKLED) / "pytorch_model-00002-of-00002.bin").unlink()
    with pytest.raises(tc.CorruptionError, match=r"00002-of-00002\.bin' is missing"):
        tc.load(path)


def test_every_file_is_carried_over_or_listed(path, tmp_path):
    carried = {"optimizer.pt": b"o", "onnx/model.onnx": b"x", "a/b/c.py": b"", "config.json": b"{"}
    listed = {".gitattributes": b"", ".git/HEAD": b"", "checkpoint-5/x": b"", "tf_model.h5": b""}
    put(path, {"model.safetensors": 1} | carried | listed)
    (path / "a/loop").symlink_to("/nowhere")
    report = tc.convert(path, tmp_path / "native")
    assert len(report.left_out) >= len(listed)
    assert all(any(name.split("/")[0] in it for it in report.left_out) for name in listed)
    assert tc.convert(tmp_path / "native", tmp_path / "back", "safetensors").left_out == {}
    assert {name: (tmp_path / "back" / name).read_bytes() for name in carried} == carried
    (tmp_path / "native/notes.txt").touch()
    assert list(tc.convert(tmp_path / "native", tmp_path / "again").left_out) == [
        "[file notes.txt]"
    ]


def test_assets_and_mapped_files_are_streamed(path, tmp_path):
    size = 160 * 2**20
    with (put(path, {"a.txt": b""}) / "optimizer.pt").open("wb") as file:
        file.truncate(size)
    torch.save({"w": torch.zeros(size // 4)}, path / "pytorch_model.bin")
    code = """
import sys, torch, torchcairn as tc
from helpers import peak_memory
source, folder = sys.argv[1:]
before = peak_memory()
tc.convert(source, folder + "/native", memory_budget=2**24)
tc.convert(folder + "/native", folder + "/back", "safetensors", memory_budget=2**24)
assert tc.diff(source, folder + "/back", memory_budget=2**24).equal
print(peak_memory() - before)
"""
    assert int(run_python(code, path, tmp_path).stdout) < size * 0.6 < peak_memory()


def test_a_trainers_files_restore_the_objects_of_their_names(path):
    def state(seed, steps):
        model = small_model(seed)
        train(model, optimizer := torch.optim.Adam(model.parameters()), range(steps))
        return {"model": model, "optimizer": optimizer}

    saved, live = state(0, 2), state(1, 0)
    save_file(saved["model"].state_dict(), put(path, {"scheduler.pt": b"?"}) / "model.safetensors")
    torch.save(saved["optimizer"].state_dict(), path / "optimizer.pt")
    tc.restore(path, live)
    for key, thing in live.items():
        assert_same(thing.state_dict(), saved[key].state_dict())
    tc.restore(path, small_model())
    assert list(tc.load(path, select=["optimizer", "model"])) == ["model", "optimizer"]


def test_weights_in_side_files_are_carried_over_with_a_warning(path, tmp_path, caplog):
    further = {"2_Dense/model.safetensors": 2, "adapter_model.safetensors": 3, "x.safetensors": 4}
    put(path, {"model.safetensors": 1} | further)
    tc.average([path, path], tmp_path / "mean")
    assert tc.convert(path, tmp_path / "half", "safetensors", dtype="float16").left_out == {}
    assert f"{', '.join(map(repr, further))}, which are not cast" in caplog.text


UNTOUCHED = {
    "limit": [2**64, float("inf")],
    "note": 'a \\" } "dtype": "x"',
    "quantization_config": {"inner": {"dtype": "int4"}},
}


@pytest.mark.parametrize(
    ("before", "dtype", "after"),
    [
        ({"torch_dtype": "float32"}, "bfloat16", {"torch_dtype": "bfloat16"}),
        (
            {"dtype": "float16", "text": {"dtype": "x"}},
            None,
            {"dtype": "float32", "text": {"dtype": "float32"}},
        ),
        ({}, "float16", {"dtype": "float16"}),
        ({}, None, {}),
        ({"dtype": None}, "float16", {"dtype": "float16"}),
        ({"dtype": "x", **UNTOUCHED}, "float16", {"dtype": "float16", **UNTOUCHED}),
        (UNTOUCHED, "float16", {"dtype": "float16", **UNTOUCHED}),
    ],
)
def test_the_configuration_gives_the_exported_dtype(path, tmp_path, before, dtype, after):
    config = json.dumps({"model_type": "x", **before})
    tc.save(path, {"w": torch.ones(2)}, assets={"config.json": config.encode()})
    tc.convert(path, tmp_path / "out", "safetensors", dtype=dtype)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"model_type": "x", **after}


class Foreign(dict):
    def __reduce__(self):
        return Foreign, (), {"note": 1}, None, iter(self.items())


def test_an_unknown_class_blocks_only_what_selects_it(path, tmp_path):
    state = {
        "state_dict": (model := nn.Linear(2, 2)).state_dict(),
        "hooks": [torch.ones(()), Foreign(a=1)],
    }
    torch.save(state, path)
    for blocked in (lambda: tc.load(path), lambda: tc.restore(path, {"state_dict": model})):
        with pytest.raises(tc.UnsupportedError, match=r"'hooks\.1'.*Foreign.*exclude"):
            blocked()
    assert list(tc.load(path, exclude="hooks")) == ["state_dict"]
    assert_same(tc.load_inference(path)["weight"], model.weight.data)
    live = {"hooks": [torch.zeros(()), "mine"]}
    tc.restore(path, live, strict=False).expect_partial()
    assert live["hooks"] == [1, "mine"]
    with pytest.raises(tc.UnsupportedError, match=r"'hooks\.1'"):
        tc.convert(path, tmp_path / "out")


def test_an_unknown_class_among_plain_values_is_named_by_its_place(path, tmp_path):
    torch.save({"hooks": [1, Foreign()], "epoch": 2}, path)
    with pytest.raises(tc.UnsupportedError, match=r"'hooks\.1'"):
        tc.convert(path, tmp_path / "out")
    tc.convert(path, tmp_path / "out", exclude="hooks")
    assert tc.load(tmp_path / "out") == {"epoch": 2}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpy_archives(tmp_path, save):
    arrays = {
        "c": np.arange(6, dtype=np.float16).reshape(2, 3),
        "fortran": np.asfortranarray(np.arange(24).reshape(2, 3, 4)),
        "big/endian": np.arange(3, dtype=">i4"),
        "scalar": np.array(True),
        "empty": np.zeros((0, 2), np.complex64),
    }
    save(file := tmp_path / "a.npz", **arrays, names=["a", "b"], objects=np.array([{}]))
    with pytest.raises(tc.UnsupportedError, match="'objects'"):
        tc.load(file)
    expected = {key: torch.from_numpy(it.astype(it.dtype.name)) for key, it in arrays.items()}
    assert_same(tc.load(file, exclude="objects"), expected | {"names": ["a", "b"]})


def save_in_every_layout(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    state = {"w": distribute_tensor(WHOLE, mesh, [Shard(0)]), "copy": torch.ones(2)}
    dcp.save(
        state, storage_writer=dcp.HuggingFaceStorageWriter(folder / "hf", save_distributed=True)
    )
    dcp.save(
        state, storage_writer=dcp.FileSystemWriter(folder / "many", single_file_per_rank=False)
    )
    as_safetensors = {"serialization_format": dcp.filesystem.SerializationFormat.SAFETENSORS}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "inner", **as_safetensors))
    own = {"rank": rank, "noise": torch.tensor([rank])}
    dcp.save(state | own, checkpoint_id=folder / "alone", use_collectives=False)
    torch.save(state, folder / f"rank{rank}.pt")
    torch.distributed.barrier()
    with pytest.raises(tc.UnsupportedError, match="one rank's slice"):
        tc.load(folder / f"rank{rank}.pt")


def test_dcp_in_every_layout(tmp_path):
    run_ranks(2, save_in_every_layout, tmp_path)
    options = {"hf": {"ranks": 2}, "many": {}, "inner": {}, "alone": {"exclude": ["rank", "noise"]}}
    for layout, own in options.items():
        loaded = tc.load(tmp_path / layout, **own)
        assert_same(dict(sorted(loaded.items())), {"copy": torch.ones(2), "w": WHOLE})
    with pytest.raises(tc.UnsupportedError, match=r"'noise'.*differs between the ranks"):
        tc.load(tmp_path / "alone")
    tc.restore(tmp_path / "hf", live := {"copy": torch.zeros(2), "w": torch.zeros(5, 3)})
    assert_same(live["w"], WHOLE)
    for file in (tmp_path / "hf").rglob("shard-*"):
        with pytest.raises(tc.FormatError, match="one rank's slices"):
            tc.load(file)
    max((tmp_path / "hf").rglob("shard-*")).unlink()
    for read in (tc.load, lambda it, **own: tc.convert(it, tmp_path / "out", **own)):
        with pytest.raises(tc.InvalidArgumentError, match="as ranks"):
            read(tmp_path / "hf")
        with pytest.raises(tc.CorruptionError, match="slices of 1 ranks, and not of 2"):
            read(tmp_path / "hf", ranks=2)
    (tmp_path / "alone/__1.metadata").unlink()
    with pytest.raises(tc.CorruptionError, match="'w'"):
        tc.load(tmp_path / "alone")


def test_further_classes_in_dcps_metadata_are_passed_over(path):
    dcp.save({"w": WHOLE}, checkpoint_id=path)
    metadata = pickle.loads((path / ".metadata").read_bytes())
    metadata.all_local_plans = [Foreign(plan=1)]
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_same(tc.load(path), {"w": WHOLE})


class AppState:
    def __init__(self, seed, steps):
        self.model = fully_shard(small_model(seed), mesh=init_device_mesh("cpu", (2,)))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        train(self.model, self.optimizer, range(steps))

    def state_dict(self):
        return dict(
            zip(("model", "optim"), get_state_dict(self.model, self.optimizer), strict=True)
        )

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(self.model, self.optimizer, **parts)

    def slots(self):
        return [it["exp_avg"].to_local() for it in self.optimizer.state.values()]


def restore_a_stateful_wrapper(_rank, path):
    dcp.save({"app": (saved := AppState(0, 2))}, checkpoint_id=path)
    tc.restore(path, {"app": (live := AppState(1, 0))})
    assert_same(live.slots(), saved.slots())


def test_a_stateful_wrapper_gets_the_names_that_it_gave(path):
    run_ranks(2, restore_a_stateful_wrapper, path)


def test_a_chance_pair_of_keys_suggests_no_rename(path):
    tc.save(path, {"lora_A.weight": torch.ones(2, 8), "lora_B.weight": torch.ones(8, 2)})
    for head in (torch.ones(9, 8), torch.ones(2, 8)):
        with pytest.raises(tc.MismatchError) as error:
            tc.restore(path, {"lm_head.weight": head, "norm.scale": torch.ones(8)})
        assert "rename" not in str(error.value)


def test_an_export_takes_only_the_models_own_files(tmp_path):
    own = ["config.json", "tokenizer.model", "vocab.txt", "1_Pooling/config.json", "LICENSE"]
    own += ["config_sentence_transformers.json", "emoji.json", "language_model/attrs.json"]
    own += ["mm_projector.bin"]
    private = ["token.txt", "secrets.json", "train.log", "data/train.jsonl", "wandb/config.yaml"]
    source = put(
        tmp_path / "source", {"model.safetensors": 1} | dict.fromkeys(own + private, b"{}")
    )
    report = tc.export(source, exported := tmp_path / "exported")
    found = {str(it.relative_to(exported)) for it in exported.rglob("*") if it.is_file()}
    assert found == {"model.safetensors", *own}
    assert set(report.left_out) == {f"[asset {it}]" for it in private}


def test_a_model_is_not_used_without_the_adapter_beside_it(path):
    put(
        path, {"model.safetensors": 1, "adapter_model.safetensors": 2, "adapter_config.json": b"{}"}
    )
    live = {"w1": torch.tensor([0])}
    for use in (tc.load_inference, lambda it: tc.restore(it, live)):
        with pytest.raises(tc.InvalidArgumentError, match="its fine-tuning in 'adapter_model"):
            use(path)
        use(path / "model.safetensors")
    assert live["w1"] == 1
