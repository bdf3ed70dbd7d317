"""The device that these tests run on: the simulated one, or "cuda" by TORCHCAIRN_TEST_DEVICE.

Importing it makes the simulated device the process's accelerator, for good.
"""

import contextlib
import os
import types

import pytest
import torch
import torch.distributed as dist

from helpers import ROOT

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
    torch.ops.load_library(os.environ.get("TORCHCAIRN_SIMULATED_DEVICE", built))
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
    set_number("peak device bytes", number("device bytes"))
    before, grown = {it: number(it) for it in names}, {}
    yield grown
    grown.update({it: number(it) - before[it] for it in names})


def device_group(bound):
    """A group of all ranks that takes only the device's memory, as one of NCCL does."""
    if not IS_SIMULATED:
        return dist.new_group(backend="nccl", device_id=bound)
    torch.ops.simulated.make_group(NAME, dist.new_group().group_name, bound)
    return torch._C._distributed_c10d._resolve_process_group(NAME)
