"""The device that these tests run on: the simulated one, or what TORCHCAIRN_TEST_DEVICE names.

That is "cuda", or "cpu" to rehearse the tests of training. Importing this makes the simulated
device the process's accelerator, for good.
"""

import contextlib
import ctypes
import os
import textwrap
import types

import pytest
import torch
import torch.distributed as dist

import torchcairn as tc
from helpers import ROOT, run_python

NAME = os.environ.get("TORCHCAIRN_TEST_DEVICE", "sim")
IS_SIMULATED = NAME == "sim"
only_simulated = pytest.mark.skipif(not IS_SIMULATED, reason="only the simulated device counts")
only_cuda = pytest.mark.skipif(NAME != "cuda", reason="it needs a real GPU")


def _generator(device):
    index = (
        torch.device(NAME, device).index if isinstance(device, int) else torch.device(device).index
    )
    return torch.ops.simulated.generator(-1 if index is None else index)


def _install():
    built = ROOT / "build" / "tests" / "cpp" / "device" / "libsimulated_device.so"
    # As PyTorch loads CUDA's runtime.
    ctypes.CDLL(os.environ.get("TORCHCAIRN_SIMULATED_DEVICE", str(built)), ctypes.RTLD_GLOBAL)
    torch.utils.rename_privateuse1_backend(NAME)
    module = types.ModuleType(NAME)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        get_rng_state=lambda device=NAME: _generator(device).get_state(),
        set_rng_state=lambda state, device=NAME: _generator(device).set_state(state),
        manual_seed_all=lambda seed: [_generator(it).manual_seed(seed) for it in range(2)],
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,
        _get_device_index=lambda device, *_: torch.device(device).index,
    )
    torch._register_device_module(NAME, module)


if IS_SIMULATED:
    _install()

DEVICES = [torch.device(NAME, it) for it in range(min(torch.accelerator.device_count(), 2))]
DEVICES = [torch.device("cpu")] if NAME == "cpu" else DEVICES
FIRST, LAST = DEVICES[0], DEVICES[-1]


def stall(seconds=0.15):
    """Keeps the current stream busy."""
    if IS_SIMULATED:
        torch.ops.simulated.stall(seconds)
    else:
        torch.cuda._sleep(int(seconds * 2e9))


@contextlib.contextmanager
def on_new_stream(device=FIRST):
    """What was queued before has ended, and what is queued in it is not waited for."""
    torch.accelerator.synchronize(device)
    with torch.Stream(device) as stream:
        yield stream


def draw(device):
    if IS_SIMULATED:
        return torch.rand(3, generator=_generator(device))
    return torch.rand(3, device=device).cpu()


def number(name):
    return torch.ops.simulated.add(name, 0)


def set_number(name, value):
    if IS_SIMULATED:
        torch.ops.simulated.add(name, value - number(name))


@contextlib.contextmanager
def counting():
    """Gives a dict of how far the simulated device's numbers have grown by the end."""
    names = "copies,waits,device waits,streams,bytes up,bytes down,bytes broadcast,unpinned bytes"
    names = [*names.split(","), "pinned bytes", "pinned requests", "peak device bytes"]
    names += ["refused blocks", "bytes made under the lock"]
    set_number("peak device bytes", number("device bytes"))
    before, grown = {it: number(it) for it in names}, {}
    yield grown
    grown.update({it: number(it) - before[it] for it in names})


@contextlib.contextmanager
def full_device():
    """It has no memory for one more tensor."""
    if IS_SIMULATED:
        set_number("full", 1)
    else:
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        yield
    finally:
        set_number("full", 0) if IS_SIMULATED else torch.cuda.set_per_process_memory_fraction(1.0)


@contextlib.contextmanager
def capturing(waits=True):
    """Captures a new stream into a graph, in the default mode. It raises if that is broken."""
    with on_new_stream() if waits else torch.Stream(FIRST) as stream:
        if IS_SIMULATED:
            set_number("broken captures", 0)
            set_number("captured stream", stream.stream_id + 1)
        else:
            (graph := torch.cuda.CUDAGraph()).capture_begin()
            torch.ones(1, device=FIRST)
        try:
            yield
        finally:
            set_number("captured stream", 0) if IS_SIMULATED else graph.capture_end()
    assert not IS_SIMULATED or number("broken captures") == 0


def fail_a_kernel():
    """The host hears of it when it next waits. The process can then never use the device again."""
    if IS_SIMULATED:
        set_number("failing kernels", 1)
    else:
        truth = torch.tensor([True, False], device=FIRST)
        torch._assert_async(truth[0])  # To load the kernel.
        stall(0.5)
        torch._assert_async(truth[1])


def filled(value, mebibytes=4 if IS_SIMULATED else 256):
    weights = torch.empty([mebibytes, 2**18], device=FIRST).fill_(value)
    return torch.nn.ParameterList([weights]).requires_grad_(False)


def holds(path, value):
    return all(it.eq(value).all() for it in tc.load(path).values())


def run_apart(code, *arguments, **options):
    """Runs code in a process of its own, with the names of this module, and `path`."""
    start = """
import os, signal, sys, time
from accelerator import *
path = sys.argv[-1]
"""
    return run_python(start + textwrap.dedent(code), *arguments, **options)


def device_group(bound):
    """A group of all ranks that takes only the device's memory, as one of NCCL does."""
    if not IS_SIMULATED:
        return dist.new_group(backend="nccl", device_id=bound)
    torch.ops.simulated.make_group(NAME, dist.new_group().group_name, bound)
    return torch._C._distributed_c10d._resolve_process_group(NAME)
