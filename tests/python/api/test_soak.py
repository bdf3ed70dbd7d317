"""A thousand saves leave a process as they found it."""

import ctypes
import gc
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torchcairn as tc
from helpers import small_model, train
from ranks import run_ranks

# For 900 saves. The allocator spreads over more arenas for a while, which adds resident memory.
SLACK = {"heap": 90_000, "Python objects": 800, "resident": 4_000_000, "mappings": 30}


def heap_in_use():
    class Counts(ctypes.Structure):
        _fields_ = [("sizes", ctypes.c_size_t * 10)]

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Counts
    sizes = mallinfo2().sizes
    return sizes[4] + sizes[7]  # hblkhd and uordblks.


def resources():
    gc.collect()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "heap": heap_in_use(),
        "Python objects": sys.getallocatedblocks(),
        "resident": int(status["RssAnon"].split()[0]) * 1024,
        "threads": int(status["Threads"]),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "store keys": dist.group.WORLD.get_group_store().num_keys(),
    }


def soak(_rank, directory):
    """The growth from save 100 to save 1,000. It samples often, as threads take a while to end."""
    model = small_model()
    model.register_buffer("ballast", torch.zeros(50_000))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "rng": tc.RNG()}
    options = {"keep_last": 2, "keep_best": 2, "metric": "loss", "overlap": True, "reuse": True}
    samples = []
    with tc.Manager(directory, state, assets={"notes": b"text"}, **options) as manager:
        for step in range(1, 1001):
            train(model, optimizer, [step])
            assert manager.save(step, {"loss": step * 7919 % 1009})
            if step % 20 == 0:
                assert manager.restore() == step
            if 95 < step <= 100 or step > 995:
                manager.wait()
                dist.barrier()
                samples.append(resources())
                dist.barrier()
    early, late = samples[:5], samples[5:]
    return {
        name: min(each[name] for each in late) - max(each[name] for each in early)
        for name in late[0]
    }


@pytest.mark.parametrize("ranks", [1, 2])
def test_memory_threads_descriptors_and_store_keys_stay_flat(path, ranks):
    for growth in run_ranks(ranks, soak, path):
        print(growth)
        assert {name: more for name, more in growth.items() if more > SLACK.get(name, 0)} == {}
    assert len(list(path.iterdir())) == 4
