"""The simulated device is as unforgiving as the other tests need it to be."""

import signal
from pathlib import Path

import torch

from accelerator import FIRST, on_new_stream, only_simulated, stall
from helpers import run_python

pytestmark = only_simulated


def test_the_host_cannot_read_its_memory():
    code = f"""
import ctypes, sys, torch
sys.path[:0] = {[str(Path(__file__).parents[1] / it) for it in ("device", "python/support")]}
import accelerator
ctypes.string_at(torch.ones(4, device="sim").data_ptr(), 4)"""
    assert run_python(code, check=False).returncode == -signal.SIGSEGV


def test_another_stream_sees_old_values():
    tensor = torch.zeros(4, device=FIRST)
    with on_new_stream():
        stall(0.5)
        tensor.fill_(1)
    assert tensor.tolist() == [0] * 4
    torch.accelerator.synchronize()
    assert tensor.tolist() == [1] * 4


def test_freed_memory_is_spoilt_and_reused_at_once():
    tensor = torch.zeros(4, device=FIRST)
    address = tensor.data_ptr()
    del tensor
    tensor = torch.empty(4, device=FIRST)
    assert tensor.data_ptr() == address
    assert tensor.cpu().ne(0).all()
