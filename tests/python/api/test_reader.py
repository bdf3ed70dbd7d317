"""open(), in every format."""

import random

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import torchcairn as tc
from helpers import assert_same, flip_data_bit, run_python
from ranks import bytes_read

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def write_tensorflow(state, path):
    tc.save(native := path.with_name("native"), state)
    tc.convert(native, path, "tf")


def write_numpy(state, path):
    with path.open("wb") as file:
        np.savez(file, **{key: it.numpy() for key, it in state.items()})


WRITERS = {
    "torchcairn": lambda state, path: tc.save(path, state),
    "safetensors": safetensors.torch.save_file,
    "torch": torch.save,
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path),
    "npz": write_numpy,
    "tf": write_tensorflow,
}


def random_index(rng, shape):
    def item(size):
        ends = [rng.choice([None, rng.randint(-size - 1, size + 1)]) for _ in range(2)]
        picks = [rng.randrange(-size, size) for _ in range(3)]
        return rng.choice([slice(*ends, rng.choice([1, 1, 2, 9])), picks[0], picks, slice(None)])

    items = [item(size) for size in shape[: rng.randint(0, len(shape))]]
    if rng.random() < 0.3:
        items = [..., *(item(size) for size in shape[len(items) :])]
    if rng.random() < 0.2:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_an_index_gives_what_it_gives_of_a_tensor(path, write):
    state = {"a.w": torch.randn(40, 7, 600), "b": torch.arange(9), "s": torch.tensor(2.5)}
    write(state, path)
    rng = random.Random(0)
    with tc.open(path) as checkpoint:
        assert state.keys() <= checkpoint.keys()
        for key, whole in state.items():
            assert (checkpoint[key].shape, checkpoint[key].dtype) == (whole.shape, whole.dtype)
            for index in [random_index(rng, whole.shape) for _ in range(60)]:
                assert_same(checkpoint[key][index], whole[index], f"{key}{index}")
        assert_same(checkpoint["b"][state["b"] > 6], torch.tensor([7, 8]))


@pytest.mark.parametrize("name", ["torchcairn", "safetensors"])
@pytest.mark.parametrize("index", [slice(100, 110), [5, 16_000], slice(None, None, 8000)])
def test_a_slice_reads_about_its_own_bytes(path, name, index):
    WRITERS[name]({"w": (whole := torch.randn(16_384, 1024))}, path)
    with tc.open(path) as checkpoint:
        checkpoint["w"][[0]]  # Imports read files too.
        before = bytes_read()
        assert_same(checkpoint["w"][index], whole[index])
        assert bytes_read() - before < 2**20


@pytest.mark.parametrize("name", ["torch", "dcp", "npz"])
def test_only_the_record_that_is_read_is_checked(path, name):
    WRITERS[name]({"a": torch.full([999], 7.0), "b": torch.ones(9)}, path)
    file = next(path.glob("*.distcp")) if path.is_dir() else path
    sevens = torch.full([9], 7.0).numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(sevens, bytes(len(sevens)), 1))
    with tc.open(path) as checkpoint:
        assert_same(checkpoint["b"][...], torch.ones(9))
        with pytest.raises(tc.CorruptionError, match=r"'a'.* fails its checksum"):
            checkpoint["a"][-1]


def test_a_damaged_slice_is_refused_and_the_rest_is_read(path):
    tc.save(path, {"w": (whole := torch.randn(2048, 1024))})
    flip_data_bit(path)
    with tc.open(path) as checkpoint:
        assert_same(checkpoint["w"][-3:], whole[-3:])
        with pytest.raises(tc.CorruptionError, match="'w'"):
            checkpoint["w"][0]


def test_it_is_a_mapping_that_outlives_its_files(path):
    tc.save(path, {"m": {"w": torch.ones(2, 3)}, "epoch": 3}, assets={"a.json": [1]})
    with tc.open(path) as checkpoint:
        assert (len(checkpoint), checkpoint["epoch"], checkpoint.get("x")) == (2, 3, None)
        assert checkpoint.asset("a.json") == [1]
        assert "1 tensors and 1 values" in repr(checkpoint)
        lazy = checkpoint["m.w"]
        assert "float32[2, 3]" in repr(lazy)
        with pytest.raises(KeyError, match=r"It has \['m\.w'\]"):
            checkpoint["m"]
        for index in (2, (0, 0, 0), 0.5, slice(None, None, -1), torch.ones(2).byte(), [[0], [1]]):
            with pytest.raises(IndexError):
                lazy[index]
        tc.save(path, {})
        assert_same(lazy[...], torch.ones(2, 3))
    with pytest.raises(tc.InvalidArgumentError, match="closed"):
        lazy[0]


def test_importing_everything_leaves_the_builtin_open():
    run_python("from torchcairn import *\nimport builtins\nassert open is builtins.open")
