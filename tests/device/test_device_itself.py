"""The simulated device is as unforgiving as the other tests need it to be."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from accelerator import (
    FIRST,
    capturing,
    full_device,
    on_new_stream,
    only_simulated,
    run_apart,
    stall,
)

pytestmark = only_simulated


def test_the_host_cannot_read_its_memory():
    code = "ctypes.string_at(torch.ones(4, device=FIRST).data_ptr(), 4)"
    assert run_apart(code, check=False).returncode == -signal.SIGSEGV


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


def test_a_full_device_refuses_one_element():
    with full_device(), pytest.raises(torch.OutOfMemoryError):
        torch.empty(1, device=FIRST)


def test_pinning_on_another_thread_breaks_a_capture():
    with pytest.raises(AssertionError), capturing(), ThreadPoolExecutor() as pool:
        pool.submit(torch.empty, 2**25 + 1, pin_memory=True).result()


def test_freeing_an_event_after_a_failure_aborts():
    code = """
    event = torch.accelerator.current_stream().record_event()
    fail_a_kernel()
    with contextlib.suppress(RuntimeError):
        event.synchronize()
    del event
    """
    assert run_apart(code, check=False).returncode == -signal.SIGABRT


def test_a_forked_child_cannot_ask_the_driver():
    code = """
    if os.fork() == 0:
        torch.accelerator.current_device_index()
    else:
        os.wait()
    """
    assert "initialization error" in run_apart(code).stderr
