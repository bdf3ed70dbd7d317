"""Helpers for all Python tests."""

import dataclasses
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch

import torchcairn as tc

ROOT = Path(__file__).resolve().parents[3]
LIBRARY = Path(tc.__file__).parent / "lib" / "libtorchcairn.so"


def dtypes_named(names):
    return [getattr(torch, name) for name in names.split()]


# Those that safetensors and TensorFlow have too, the other numbers, and those that are only bits.
COMMON_DTYPES = dtypes_named(
    """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
    complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"""
)
NUMERIC_DTYPES = COMMON_DTYPES + dtypes_named("complex32 complex128 float8_e8m0fnu")
DTYPES = NUMERIC_DTYPES + dtypes_named("float4_e2m1fn_x2 bits8 bits16 bits1x8 bits2x4 bits4x2")


def tensor_bytes(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().cpu()
    if dense.itemsize == 1:  # PyTorch cannot always copy the packed types.
        dense = dense.view(torch.uint8)
    flat = torch.empty(dense.numel(), dtype=dense.dtype)
    flat.view(dense.shape).copy_(dense)
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected, key="state"):
    """Equal bit for bit, and of the same types."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), key
        assert tensor_bytes(actual) == tensor_bytes(expected), key
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), key
        for name in expected:
            assert_same(actual[name], expected[name], f"{key}.{name}")
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), key
        for i, item in enumerate(expected):
            assert_same(actual[i], item, f"{key}.{i}")
    else:
        assert type(actual) is type(expected), key
        if dataclasses.is_dataclass(expected):
            assert_same(vars(actual), vars(expected), key)
        elif isinstance(expected, np.ndarray | np.generic):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), key
            assert actual.tobytes() == expected.tobytes(), key
        elif isinstance(expected, float):
            assert repr(actual) == repr(expected) or math.isnan(actual + expected), key
            assert math.isnan(actual) == math.isnan(expected), key
        else:
            assert actual == expected, key


def small_model(seed=0):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Linear(8, 2)
    return torch.nn.Sequential(*layers)


def train(model, optimizer, steps):
    """Each step's batch depends on the step's number alone."""
    for step in steps:
        batch = torch.randn(6, 4, generator=torch.Generator().manual_seed(step))

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = (model(batch) - 1).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)


def run_with(directory, steps, **options):
    state = {"x": torch.zeros(3)}
    with tc.Manager(directory, state, **options) as manager:
        for step in steps:
            state["x"].fill_(step)
            manager.save(step)
    return manager


def resumed(directory, step=None, **options):
    manager = tc.Manager(directory, {"x": torch.zeros(3)}, **options)
    restored = manager.restore(step)
    assert restored is None or manager.state["x"][0] == restored
    return manager, restored


def peak_memory():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def drop_from_cache(files):
    for file in files:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def data_files(checkpoint):
    return sorted(it for end in ("safetensors", "data") for it in Path(checkpoint).glob(f"*.{end}"))


def first_storage_in(file):
    return torch._C.PyTorchFileReader(str(file)).get_record_offset("data/0")


def flip_data_bit(checkpoint):
    """Damages the first tensor of the first data file, and returns that file."""
    file = checkpoint if Path(checkpoint).is_file() else data_files(checkpoint)[0]
    contents = bytearray(file.read_bytes())
    is_zip = contents.startswith(b"PK\3\4")
    contents[first_storage_in(file) if is_zip else 8 + int.from_bytes(contents[:8], "little")] ^= 1
    file.write_bytes(contents)
    return file


def run_python(code, *arguments, check=True, **options):
    """Runs `code` in a new process that can import these helpers, and the tests."""
    folders = [folder for folder in sys.path if Path(folder).is_relative_to(ROOT / "tests")]
    source = f"import sys; sys.path[:0] = {folders!r}\n"
    command = [sys.executable, "-c", source + textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=600, check=False, **options
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def weights(mebibytes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {"w": torch.rand(mebibytes * 256, 1024, generator=generator), "seed": seed}
