"""Files that safetensors and torch write and read here and now, and convert()."""

import argparse
import collections
import json
import logging
import pathlib
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import torchcairn as tc
from abilities import needs_old_torch_files
from helpers import COMMON_DTYPES, assert_same, flip_data_bit, run_python, small_model, train
from ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TARGETS = {"torchcairn": "out", "safetensors": "out", "torch": "out.pt", "tf": "out/ckpt"}


def of_each_dtype(*more):
    bits = torch.randint(
        256, (2, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    names = [str(dtype).removeprefix("torch.") for dtype in COMMON_DTYPES] + list(more)
    tensors = {name: bits.clone().view(getattr(torch, name)) for name in names}
    return tensors | {"bool": bits > 99, "scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}


def trained(steps=3, seed=0):
    model = small_model(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 / (1 + seed))
    train(model, optimizer, range(steps))
    return model, optimizer


def assert_resumes(model, optimizer):
    train(model, optimizer, range(3, 6))
    assert_same(model.state_dict(), trained(6)[0].state_dict())


def test_safetensors_agree_both_ways(tmp_path):
    tensors = of_each_dtype("float8_e8m0fnu", "float4_e2m1fn_x2") | {'é "\\\n': torch.ones(1)}
    safetensors.torch.save_file(tensors, tmp_path / "any name", metadata={"note": "kept"})
    assert tc.inspect(tmp_path / "any name").metadata == {"note": "kept"}
    assert tc.convert(tmp_path / "any name", tmp_path / "ours").left_out == {}
    assert tc.convert(tmp_path / "ours", tmp_path / "b.safetensors", "safetensors").left_out == {}
    with safetensors.safe_open(tmp_path / "b.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "note": "kept"}
        for name, tensor in tensors.items():
            for read in (file.get_tensor(name), tc.load(tmp_path / "any name")[name]):
                assert (read.dtype, read.shape) == (tensor.dtype, tensor.shape)
                assert torch.equal(
                    read.flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)
                )


def entry(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("header", "complaint"),
    [
        ({"w": entry([3], 0, 8)}, "shape of 'w' does not fit"),
        ({"w": entry([2**62 + 1, 2], 0, 8)}, "shape of 'w' does not fit"),
        ({"w": entry([1] * 100 + [2], 0, 8)}, "shape of 'w' does not fit"),
        ({"w": entry([-2], 0, 8)}, "'w' lacks a valid"),
        ({"w": entry([2.0], 0, 8)}, "'w' lacks a valid"),
        ({"w": entry([2], 8, 0)}, "'w' lacks a valid"),
        ({"w": entry([2], 0, 2**64 - 1)}, "'w' lacks a valid"),
        ({"w": [1]}, "'w' lacks a valid"),
        ({"w": entry([2**40], 0, 2**42)}, "cut short in 'w'"),
        ({"v": entry([2], 0, 8), "w": entry([1], 4, 8)}, "'w' does not start where"),
        ({"w": entry([1], 0, 4)}, "4 bytes belong to no tensor"),
        ({"w": entry([2], 0, 8), "__metadata__": {"a": 1}}, "not an object of strings"),
        ('{"w": 1, "w": 2}', "'w' appears twice"),
        pytest.param('{"w":' + "[" * 100_000, "nests too deeply", id="deep"),
        ('{"w": 1e999}', "not valid JSON"),
    ],
)
def test_a_bad_safetensors_header_is_refused(path, header, complaint):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(8))
    with pytest.raises(tc.CorruptionError, match=f"checkpoint' is damaged: .*{complaint}"):
        tc.load(path)


def test_shards_keep_the_first_name_of_a_tie(tmp_path):
    table = torch.randn(10, 4)
    model = {"body": {"embed": {"weight": table}, "w": torch.randn(100)}, "head.weight": table}
    tc.save(tmp_path / "in", {"model": model, "step": 3})
    out = tmp_path / "out"
    report = tc.convert(tmp_path / "in", out, "safetensors", select="model", shard_size=200)
    assert report == tc.ConvertReport(2, 560, {}, {"head.weight": "body.embed.weight"})
    assert json.loads((out / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": 560},
        "weight_map": {
            "body.embed.weight": "model-00001-of-00002.safetensors",
            "body.w": "model-00002-of-00002.safetensors",
        },
    }
    assert len(list(out.iterdir())) == 3
    loaded = tc.load(out)
    assert loaded["head.weight"] is loaded["body.embed.weight"]
    assert_same(loaded["head.weight"], table)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "module._orig_mod."])
@pytest.mark.parametrize("as_zip", [True, pytest.param(False, marks=needs_old_torch_files)])
def test_a_timm_checkpoint_resumes_bit_for_bit(path, prefix, as_zip):
    model, optimizer = trained()
    saved = {
        "epoch": 2,
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs"), size=(3, 4)),
        "state_dict": model.state_dict(prefix=prefix),
        "optimizer": optimizer.state_dict(),
        "metric": np.float64(0.5),
    }
    torch.save(saved, path, _use_new_zipfile_serialization=as_zip)
    model, optimizer = trained(0, seed=1)
    state = {"epoch": 0, "args": None, "state_dict": model, "optimizer": optimizer, "metric": 0.0}
    tc.restore(path, state)
    assert (state["epoch"], state["args"], state["metric"]) == (2, saved["args"], 0.5)
    assert_resumes(model, optimizer)


def test_a_warm_start_takes_the_averaged_weights_of_a_timm_checkpoint(path):
    weights = {
        "state_dict": small_model(1).state_dict(),
        "state_dict_ema": small_model(2).state_dict(),
    }
    torch.save({"epoch": 7, **weights}, path)
    assert_same(tc.load_inference(path), weights["state_dict_ema"])
    model = small_model()
    model[3] = torch.nn.Linear(8, 5)
    started = tc.warm_start(path, model)
    assert (started.epoch, started.status.mismatched) == (7, ["3.bias", "3.weight"])
    assert_same(model[0].weight, small_model(2)[0].weight)


def test_torch_files_keep_views_values_and_arrays(tmp_path):
    base = torch.randn(4, 6)
    state = {
        "views": [base, base.t(), base[1:, ::2], base[0].expand(3, 6)],
        "values": [b"", {1}, frozenset({2}), range(3), 1j, 2**80, None, torch.float16],
        "generator": np.random.RandomState(0).get_state(),
        "columns": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
    }
    torch.save(state, tmp_path / "in.pt")
    state = torch.load(tmp_path / "in.pt", weights_only=False)
    allowed = torch.serialization.get_safe_globals()
    assert_same(tc.load(tmp_path / "in.pt"), state)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)
    tc.convert(tmp_path / "in.pt", tmp_path / "out.pt", "torch")
    assert_same(torch.load(tmp_path / "out.pt", weights_only=False), state)


def test_a_recompressed_torch_file_reads_right(tmp_path):
    torch.save({"w": torch.arange(1000)}, tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as stored,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    assert_same(tc.load(tmp_path / "b.pt"), {"w": torch.arange(1000)})


def test_damage_in_a_torch_file_is_noticed(path):
    torch.save(live := {"w": torch.full((64,), 65, dtype=torch.uint8)}, path)
    contents = path.read_bytes()
    for damaged in (contents.replace(b"A" * 64, b"B" * 64), contents[:-30], contents[:200]):
        path.write_bytes(damaged)
        for read in (tc.load, tc.verify, lambda path: tc.warm_start(path, live)):
            with pytest.raises(
                tc.CorruptionError, match=r"checkpoint' is damaged.*(checksum|cut short)"
            ):
                read(path)


@needs_old_torch_files
def test_a_short_file_in_the_old_torch_format_is_noticed(path):
    torch.save({"w": torch.ones(64)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(tc.CorruptionError, match="checkpoint': it is cut short"):
        tc.restore(path, {"w": torch.zeros(64)})


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_pickle_runs_code(tmp_path):
    trace = tmp_path / "ran"
    torch.save({"x": Touch(trace)}, tmp_path / "file.pt")
    with pytest.raises(tc.UnsupportedError, match=r"pickled '_?io\.open'"):
        tc.load(tmp_path / "file.pt")

    dcp.save({"x": Touch(trace), "y": 1}, checkpoint_id=tmp_path / "dcp")
    with pytest.raises(tc.UnsupportedError, match=r"'x'.*pickled '_?io\.open'"):
        tc.convert(tmp_path / "dcp", tmp_path / "out")
    assert tc.load(tmp_path / "dcp", exclude="x") == {"y": 1}
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(Touch(trace)))
    with pytest.raises(tc.UnsupportedError, match=r"pickled '_?io\.open'"):
        tc.load(tmp_path / "dcp")
    assert not trace.exists()


def test_distributed_metadata_may_name_its_enums_by_getattr(path, monkeypatch):
    """As some releases of Python 3.11 pickle them."""
    encoding = dcp.metadata._MEM_FORMAT_ENCODING
    monkeypatch.setattr(encoding, "__reduce_ex__", lambda self, _: (getattr, (encoding, self.name)))
    dcp.save({"w": torch.ones(2)}, checkpoint_id=path)
    assert b"getattr" in (path / ".metadata").read_bytes()
    assert_same(tc.load(path), {"w": torch.ones(2)})


def test_distributed_metadata_cannot_leave_its_directory(path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=path)
    metadata = path / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    with pytest.raises(tc.CorruptionError, match="outside its directory"):
        tc.load(path)


def test_a_distributed_checkpoint_resumes_bit_for_bit(path):
    weights, slots = get_state_dict(*trained())
    dcp.save({"app": {"model": weights, "optimizer": slots}}, checkpoint_id=path)
    model, optimizer = trained(0, seed=1)
    tc.restore(path, {"app": {"model": model, "optimizer": optimizer}})
    assert_resumes(model, optimizer)


def restore_onto_shards(rank, folder):
    mesh = dist.init_device_mesh("cpu", (2,))
    for name in ("dcp", "file.pt"):
        model = fully_shard(small_model(1), mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        tc.restore(folder / name, {"model": model, "optimizer": optimizer}, group=dist.group.WORLD)
        saved_model, saved_optimizer = trained()
        for live, saved in zip(model.parameters(), saved_model.parameters(), strict=True):
            assert_same(live.full_tensor(), saved)
            slot = optimizer.state[live]["exp_avg"].full_tensor()
            assert_same(slot, saved_optimizer.state[saved]["exp_avg"])
    for restore in (tc.restore, tc.warm_start):
        with pytest.raises(tc.CorruptionError, match=r"rank 1.*cut\.pt"):
            restore(folder / ("file.pt", "cut.pt")[rank], small_model(), group=dist.group.WORLD)


def test_pickled_formats_restore_onto_shards_and_fail_on_all_ranks(tmp_path):
    model, optimizer = trained()
    weights, slots = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": slots}, checkpoint_id=tmp_path / "dcp")
    torch.save({"model": weights, "optimizer": optimizer.state_dict()}, tmp_path / "file.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "file.pt").read_bytes()[:500])
    run_ranks(2, restore_onto_shards, tmp_path)


def test_a_distributed_checkpoint_keeps_dtypes_and_strides(path):
    state = of_each_dtype() | {"turned": torch.randn(3, 4).t(), "list": [torch.ones(1), {"a": 2}]}
    dcp.save(state, checkpoint_id=path)
    assert_same(tc.load(path), state)


def test_plain_torch_resumes_from_an_export(tmp_path):
    point = collections.namedtuple("Point", "x y")(1, torch.ones(2))
    tc.save(tmp_path / "in", dict(zip(("model", "optimizer"), trained(), strict=True), at=point))
    assert tc.convert(tmp_path / "in", tmp_path / "out.pt", "torch").left_out == {}
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in", "out.pt"]
    saved = torch.load(tmp_path / "out.pt", weights_only=True)
    assert_same(saved["at"], point._asdict())
    model, optimizer = trained(0, seed=1)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_resumes(model, optimizer)


@pytest.mark.parametrize("first", TARGETS)
@pytest.mark.parametrize("second", TARGETS)
def test_tensors_and_ties_survive_any_two_conversions(tmp_path, first, second):
    state = of_each_dtype() | {"large": torch.randn(300, 701), "w.m": torch.ones(1)}
    state["w"] = state["large"]
    tc.save(tmp_path / "0", state)
    middle, end = tmp_path / "1" / TARGETS[first], tmp_path / "2" / TARGETS[second]
    options = {"memory_budget": 2**20, "shard_size": 300}
    assert tc.convert(tmp_path / "0", middle, first, **options).left_out == {}
    assert tc.convert(middle, end, second, **options).left_out == {}
    loaded = tc.load(end)
    assert_same(loaded, state)
    assert loaded["w"] is loaded["large"]


@pytest.mark.parametrize("to", TARGETS)
def test_select_and_dtype(tmp_path, to):
    part = {
        "w": torch.randn(600, 700, dtype=torch.float64),
        "n": torch.arange(3),
        "s": torch.tensor(0.1),
    }
    tc.save(tmp_path / "in", {"part": part, "rest": torch.ones(2)})
    out = tmp_path / TARGETS[to]
    tc.convert(tmp_path / "in", out, to, select="part", dtype=torch.bfloat16, memory_budget=2**20)
    expected = part | {"w": part["w"].bfloat16()}
    assert_same(tc.load(out), expected if to == "safetensors" else {"part": expected})


@pytest.mark.parametrize("to", TARGETS)
def test_a_tensor_that_was_stored_narrow_keeps_its_dtype(tmp_path, to):
    weight = torch.randn(50)
    tc.save(tmp_path / "in", {"w": weight}, store_as={"w": torch.float16})
    report = tc.convert(tmp_path / "in", tmp_path / TARGETS[to], to)
    assert report.tensor_bytes == (100 if to == "torchcairn" else 200)
    assert_same(tc.load(tmp_path / TARGETS[to]), {"w": weight.half().float()})


@pytest.mark.parametrize(
    ("to", "refused", "lost"),
    [
        ("torchcairn", [], set()),
        ("safetensors", ["wide", "half"], {"epoch", "sizes", "[metadata count]"}),
        ("tf", ["half"], {"sizes", "[metadata]", "[asset a/b.txt]"}),
        ("torch", [], {"[metadata]", "[step]", "[asset a/b.txt]"}),
    ],
)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_what_a_format_cannot_hold_is_named(tmp_path, caplog, to, refused, lost):
    wide = torch.ones(2, dtype=torch.complex128)
    state = {"w": torch.ones(2), "wide": wide, "half": wide.chalf(), "epoch": 3, "sizes": [1, 2]}
    with tc.Manager(tmp_path / "run", state) as manager:
        manager.save(5, metadata={"count": 1}, assets={"a/b.txt": b"text"})
    for count, key in enumerate(refused):
        with pytest.raises(tc.UnsupportedError, match=f"'{key}'.*Exclude it"):
            tc.convert(tmp_path / "run", tmp_path / TARGETS[to], to, exclude=refused[:count])
    with caplog.at_level(logging.WARNING, "torchcairn"):
        report = tc.convert(tmp_path / "run", tmp_path / TARGETS[to], to, exclude=refused)
    assert set(report.left_out) == lost
    assert all(repr(key) in caplog.text for key in lost)
    if to == "torchcairn":
        info = tc.inspect(tmp_path / "out")
        assert (info.step, info.metadata, info.assets) == (5, {"count": 1}, {"a/b.txt": 4})
    if to == "safetensors":
        assert (tmp_path / "out/a/b.txt").read_bytes() == b"text"


def test_a_copy_keeps_optimizers_and_per_rank_state(tmp_path):
    model, optimizer = trained()
    tc.save(tmp_path / "in", {"m": model, "o": optimizer, "own": tc.PerRank(torch.ones(2))})
    tc.convert(tmp_path / "in", tmp_path / "out")
    model, optimizer = trained(0, seed=1)
    own = torch.zeros(2)
    tc.restore(tmp_path / "out", {"m": model, "o": optimizer, "own": tc.PerRank(own)})
    assert_same(own, torch.ones(2))
    assert_resumes(model, optimizer)


def contents_below(directory):
    return {file: file.is_file() and file.read_bytes() for file in directory.rglob("*")}


@pytest.mark.parametrize("to", TARGETS)
def test_nothing_is_replaced_and_a_failure_leaves_nothing(tmp_path, to):
    tc.save(tmp_path / "in", {"a": torch.ones(100), "b": torch.ones(100)})
    tc.convert(tmp_path / "in", tmp_path / TARGETS[to], to, shard_size=1)
    flip_data_bit(tmp_path / "in")
    before = contents_below(tmp_path)
    with pytest.raises(tc.AlreadyExistsError, match="replaces nothing"):
        tc.convert(tmp_path / "in", tmp_path / TARGETS[to], to)
    with pytest.raises(tc.CorruptionError, match="'a' fails its checksum"):
        tc.convert(tmp_path / "in", tmp_path / TARGETS[to].replace("out", "new"), to, shard_size=1)
    assert contents_below(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"to": "onnx"}, tc.InvalidArgumentError, "expected 'torchcairn'"),
        ({"to": "dcp"}, tc.UnsupportedError, "does not write"),
        ({"dtype": torch.int8}, tc.InvalidArgumentError, "floating-point"),
        ({"dtype": "tiny"}, tc.InvalidArgumentError, "not a dtype"),
        ({"shard_size": 0}, tc.InvalidArgumentError, "positive"),
        ({"shard_size": "5GB"}, tc.InvalidArgumentError, "number of bytes"),
        ({"memory_budget": 64}, tc.InvalidArgumentError, "in bytes"),
        ({"select": "v"}, tc.NotFoundError, "nothing under 'v'"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, error, complaint):
    tc.save(tmp_path / "in", {"w": torch.ones(2)})
    with pytest.raises(error, match=complaint):
        tc.convert(tmp_path / "in", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b"", "is an empty file"),
        (b"some notes", "is a file, and not a checkpoint"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (pickle.dumps({}), "a pickle, but not one from torch.save"),
    ],
)
def test_other_files_are_called_what_they_are(path, contents, complaint):
    path.write_bytes(contents)
    with pytest.raises(tc.FormatError, match=complaint):
        tc.load(path)


def test_a_directory_and_a_tensorflow_prefix_do_not_hide_each_other(tmp_path):
    tc.save(tmp_path / "in", {"a": torch.ones(1), "b": torch.ones(1)})
    with pytest.raises(tc.AlreadyExistsError, match="start of the new files' names"):
        tc.convert(tmp_path / "in", tmp_path / "in", "tf")
    tc.convert(tmp_path / "in", tmp_path / "out", "tf", select="a")
    (tmp_path / "out").mkdir()
    assert list(tc.load(tmp_path / "out")) == ["a"]
    tc.convert(tmp_path / "in", tmp_path / "out", "safetensors", select="b")
    assert list(tc.load(tmp_path / "out")) == ["b"]


def test_an_unfinished_save_is_not_taken_for_safetensors(path):
    tc.save(path, {"w": torch.ones(2)})
    (path / "manifest.pb").unlink()
    with pytest.raises(tc.NotFoundError, match="interrupted"):
        tc.load(path)


def test_conversions_stay_within_the_memory_budget(tmp_path):
    tc.save(tmp_path / "0", {"w": torch.ones(4000, 6000)})
    code = """
        import re, pathlib, torch, torchcairn as tc
        def peak():
            status = pathlib.Path("/proc/self/status").read_text()
            return int(re.search(r"VmHWM:\\s+(\\d+)", status)[1])
        root = pathlib.Path(sys.argv[1])
        torch.ones(100).double()
        before = peak()
        for i, to in enumerate(["safetensors", "tf", "torchcairn"]):
            dtype = torch.float16 if to == "torchcairn" else None
            tc.convert(root / str(i), root / str(i + 1), to, dtype=dtype, memory_budget=8 << 20)
        print(peak() - before)
    """
    assert int(run_python(code, tmp_path).stdout) < 32_000  # Kilobytes; the tensor has 96,000.
    assert_same(tc.load(tmp_path / "3"), {"w": torch.ones(4000, 6000).half()})


def test_a_destination_that_is_named_like_another_format_needs_it_named(path, tmp_path):
    tc.save(path, {"w": torch.ones(2)})
    for name, to in {"m.safetensors": "safetensors", "m.pt": "torch", "m.pth": "torch"}.items():
        with pytest.raises(tc.InvalidArgumentError, match=f"to='{to}'"):
            tc.convert(path, tmp_path / name)
    assert list(tmp_path.iterdir()) == [path]
