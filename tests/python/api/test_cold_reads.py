"""Restores of what is not in the page cache."""

import ctypes
import mmap

import pytest
import safetensors.torch
import torch

import torchcairn as tc
from helpers import assert_same, data_files, drop_from_cache


def cached_share(files):
    pages = []
    for file in files:
        with file.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as mapped:
            flags = ctypes.create_string_buffer(-(-len(mapped) // mmap.PAGESIZE))
            start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
            assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), flags) == 0
            pages += [it & 1 for it in flags.raw]
    return sum(pages) / len(pages)


def make_cold(files):
    drop_from_cache(files)
    if cached_share(files) > 0.1:
        pytest.skip("the files are not on a disk")


@pytest.fixture(scope="module")
def state():
    generator = torch.Generator().manual_seed(0)
    sizes = [(3001, 3333), (7,), (1_000_003,), *[(30_011,)] * 40, (2500, 3001)]
    return {str(i): torch.rand(size, generator=generator) for i, size in enumerate(sizes)}


@pytest.mark.parametrize("is_plain", [False, True])
def test_it_leaves_the_cache_alone(tmp_path, state, is_plain):
    path = tmp_path / "model.safetensors" if is_plain else tmp_path
    safetensors.torch.save_file(state, path) if is_plain else tc.save(path, state)
    make_cold(files := [path] if is_plain else data_files(path))
    live = {key: torch.zeros_like(it) for key, it in state.items()}
    live["0"] = torch.zeros(3333, 3001).t()
    tc.restore(path, live)
    assert_same(live, state)
    assert cached_share(files) < 0.3


def test_what_will_be_read_again_is_cached(tmp_path, state, monkeypatch):
    tc.save(tmp_path, state)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    for read in (tc.verify, tc.load):
        make_cold(data_files(tmp_path))
        read(tmp_path)
        assert cached_share(data_files(tmp_path)) > 0.9


def test_damage_is_found(tmp_path, state):
    tc.save(tmp_path, state)
    file = max(data_files(tmp_path), key=lambda it: it.stat().st_size)
    contents = bytearray(file.read_bytes())
    contents[len(contents) // 2] ^= 1
    file.write_bytes(contents)
    make_cold(data_files(tmp_path))
    with pytest.raises(tc.CorruptionError, match=file.name):
        tc.load(tmp_path)
