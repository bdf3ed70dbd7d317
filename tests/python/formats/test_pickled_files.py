"""What torch.save writes of all sorts of things, with torch.load as the oracle."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import os
import pathlib
import random
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torchcairn as tc
from helpers import assert_same, small_model

pytestmark = pytest.mark.filterwarnings("ignore:torch.(distributed is|quantize)", "ignore:Sparse")

LEAVES = [
    *(None, True, 0, 255, 256, -1, 2**31, -(2**63), 2**63, -(2**64), -(2**200) - 5, 10**700),
    *(0.5, float("-inf"), 1 - 2j, "", "é\n\U0001f600", "\udc80", "x" * 300, b"", bytes(range(256))),
    *(bytearray(b"\xff"), set(), {1, "a", (2, 3)}, frozenset({4}), range(1, 9, 2), (), []),
    *(torch.bfloat16, torch.qint8, torch.Size([2, 3]), torch.device("cpu"), torch.device("cuda:1")),
    *(
        pathlib.Path("/a/b"),
        pathlib.Path(),
        pathlib.PurePosixPath("c", "d"),
        decimal.Decimal("0.10"),
    ),
    *(datetime.date(2020, 2, 29), datetime.datetime(1999, 12, 31, 23, 59, 1, 7)),
    *(datetime.timedelta(-1, 5), {(1, 2): 3, None: [0.5]}, collections.Counter("aab")),
    *(np.float32(1.5), np.bool_(True), np.str_("é"), np.array(["a", "bc"]), np.zeros((0, 2))),
    *(np.arange(6.0).reshape(2, 3).T, np.arange(5, dtype=np.uint16)[::2], np.array(3)),
    *(torch.arange(6).view(2, 3).t(), torch.zeros(0, 2), torch.tensor(1.5), torch.ones(2).bool()),
    *(torch.ones(2).to(torch.float8_e5m2), torch.ones(2, dtype=torch.uint32), torch.ones(1) * 1j),
]


def random_state(chance, depth=0):
    if depth > 3 or (depth and chance.random() < 0.4):
        return chance.choice(LEAVES)
    items = [random_state(chance, depth + 1) for _ in range(chance.randrange(6))]
    named = {f"k{i}": it for i, it in enumerate(items)}
    return chance.choice(
        [
            *(items, tuple(items), named, dict(enumerate(items)), collections.OrderedDict(named)),
            *(argparse.Namespace(**named), types.SimpleNamespace(**named)),
            *(collections.deque(items, 9), collections.defaultdict(list, named)),
        ]
    )


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_file_holds_what_a_save_of_the_same_state_would(path, tmp_path, protocol, is_zip):
    chance = random.Random(protocol)
    state = {"all": LEAVES, "nests": [random_state(chance) for _ in range(30)]}
    torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    tc.save(tmp_path / "ours", state)
    difference = tc.diff(path, tmp_path / "ours")
    assert not difference, difference
    assert repr(tc.load(path)) == repr(tc.load(tmp_path / "ours"))


def test_sparse_and_quantized_tensors_need_no_python(path, tmp_path, monkeypatch):
    dense = torch.eye(4)
    state = {
        "coo": dense.to_sparse(),
        "repeats": torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True),
        "csr": dense.to_sparse_csr(),
        "bsc": dense.to_sparse_bsc((2, 2)),
        "whole": torch.quantize_per_tensor(dense, 0.5, 3, torch.quint8),
        "rows": torch.quantize_per_channel(dense, dense[0] + 1, torch.arange(4), 0, torch.qint8),
    }
    torch.save(state, path)
    tc.save(tmp_path / "ours", state)
    monkeypatch.delattr(torch, "load")
    assert not tc.diff(path, tmp_path / "ours")
    assert repr(tc.load(path)) == repr(state)


def test_tensors_that_carry_attributes_are_tensors(path):
    state = {"a": torch.ones(2), "b": nn.Parameter(torch.ones(3)), "c": nn.Buffer(torch.ones(1))}
    state["a"].note = state["b"].owner = random.Random()
    torch.save(state, path)
    assert_same(tc.load(path), {key: it.detach().clone() for key, it in state.items()})


def repack(path, change):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            archive.writestr(name, change(name.partition("/")[2], data))


def test_paths_from_windows_are_paths(path):
    torch.save({"out": pathlib.PureWindowsPath(r"C:\runs\a"), "w": torch.ones(1)}, path)
    assert tc.load(path)["out"] == pathlib.PurePosixPath("C:/runs/a")
    repack(path, lambda _, data: data.replace(b"PureWindowsPath", b"WindowsPath"))
    assert tc.load(path)["out"] == pathlib.Path("C:/runs/a")


def test_a_file_from_a_big_endian_machine(path):
    torch.save({"w": torch.tensor([1 + 2j, 3j])}, path)
    swapped = {"byteorder": b"big", "data/0": np.array([1 + 2j, 3j], ">c8").tobytes()}
    repack(path, swapped.get)
    assert tc.load(path)["w"].tolist() == [1 + 2j, 3j]


def test_a_file_whose_name_is_not_utf_8(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "caf_.pt")
    contents = (tmp_path / "caf_.pt").read_bytes().replace(b"caf_/", b"caf\xe9/")
    (path := tmp_path / os.fsdecode(b"caf\xe9.pt")).write_bytes(contents)
    assert_same(tc.load(path), {"w": torch.ones(2)})


def test_a_file_without_checksums(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(2)}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(tc.load(path), {"w": torch.ones(2)})


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
def test_a_module_that_was_pickled_whole_gives_its_tensors(path, tmp_path, monkeypatch, is_zip):
    monkeypatch.setitem(sys.modules, "detector", package := types.ModuleType("detector"))
    package.Detector = type("Detector", (nn.Sequential,), {"__module__": "detector"})
    model = package.Detector(*small_model(1))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    model.stride = torch.ones(1)
    state = {"epoch": 3, "model": nn.DataParallel(model), "ema": None}
    torch.save(state, path, _use_new_zipfile_serialization=is_zip)
    del sys.modules["detector"]
    assert_same(dict(tc.load_inference(path)), dict(model.state_dict()))
    tc.restore(path, {"model": (live := small_model())}, select="model")
    assert_same(live.state_dict(), small_model(1).state_dict())
    assert list(tc.convert(path, tmp_path / "out").left_out) == ["[modules]"]


@dataclasses.dataclass
class Settings:
    scale: torch.Tensor


def test_a_class_that_the_user_has_allowed_is_left_to_torch(path):
    torch.save({"settings": Settings(torch.full([64], 7.0)), "args": argparse.Namespace(a=1)}, path)
    with pytest.raises(tc.UnsupportedError, match=r"'settings'.*Settings"):
        tc.load(path)
    with torch.serialization.safe_globals([Settings]):
        assert_same(tc.load(path)["settings"], {"scale": torch.full([64], 7.0)})
        path.write_bytes(path.read_bytes().replace(np.float32(7).tobytes() * 2, bytes(8)))
        with pytest.raises(tc.CorruptionError, match="fails its checksum"):
            tc.load(path)


def test_an_unknown_object_is_named_under_each_of_its_keys(path):
    shared = [random.Random()]
    torch.save({"a": shared, "b": shared}, path)
    with pytest.raises(tc.UnsupportedError, match=r"'b\.0'"):
        tc.load(path, exclude="a")


def test_an_archive_that_a_download_has_unpacked_is_called_that(path, tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "model.pt")
    zipfile.ZipFile(tmp_path / "model.pt").extractall(path)
    for unpacked in (path, path / "model", path / "model/data.pkl"):
        with pytest.raises(tc.CheckpointError, match=r"model' is the inside of a torch\.save file"):
            tc.load(unpacked)


def test_float4_in_the_safetensors_of_dcp(path):
    state = {"w": torch.arange(6).byte().view(2, 3).view(torch.float4_e2m1fn_x2)}
    as_safetensors = {"serialization_format": dcp.filesystem.SerializationFormat.SAFETENSORS}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, **as_safetensors))
    assert tc.load(path)["w"].view(torch.uint8).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_pickle_that_multiplies_itself_is_refused(path):
    layer = nn.Linear(1, 1)
    for _ in range(40):
        layer = nn.Sequential(layer, layer)
    torch.save(layer, path)
    with pytest.raises(tc.UnsupportedError, match="more than"):
        tc.load(path)
