"""Captures, failed kernels, forks, exits, and a current device other than the first."""

import pytest
import torch
from torch import nn

import torchcairn as tc
from accelerator import DEVICES, LAST, holds, run_apart

CALLS = {
    "save": "tc.save(path, model)",
    "one_thread": "tc.save(path, model, threads=1)",
    "background": "tc.save_async(path, model).wait()",
    "overlapped": "tc.save_async(path, model, overlap=True).wait()",
    "restore": "tc.restore(path, model)",
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_failed_kernel_is_an_error_and_leaves_the_last_checkpoint(path, call):
    code = f"""
    model = filled(1)
    tc.save_async(path, model).wait()
    model[0].fill_(2)
    fail_a_kernel()
    for _ in "during", "after":
        with pytest.raises(tc.CheckpointError, match="device-side assert"):
            {call}
    """
    run_apart(code, path)
    assert holds(path, 1)


def test_work_on_the_host_goes_on_if_the_device_fails_as_a_call_begins(path):
    code = """
    from torchcairn._native import calls
    model = filled(1)
    saving = tc.save_async(path, model)
    saving.wait()
    seen_before = calls.current_device()
    calls.current_device = lambda: seen_before
    fail_a_kernel()
    with pytest.raises(tc.CheckpointError, match="device-side assert"):
        tc.save(path, model)
    saving.wait()
    tc.save(path, {"x": torch.full([9], 2)})
    """
    run_apart(code, path)
    assert holds(path, 2)


def test_a_call_during_a_capture_is_refused_and_harms_nothing(path):
    code = f"""
    model = filled(1)
    tc.save_async(path, model).wait()
    model[0].fill_(2)
    with capturing():
        for call in {list(CALLS.values())}:
            with pytest.raises(tc.UnsupportedError, match="'0'.*captured"):
                eval(call)
    assert holds(path, 1)
    tc.save(path, model)
    """
    run_apart(code, path)
    assert holds(path, 2)


@pytest.mark.parametrize("work", ["pass", "manager.save(1)"], ids=["pinning", "saving"])
def test_a_capture_beside_a_manager_at_work(path, work):
    code = f"""
    model = filled(1, 64 if IS_SIMULATED else 2048)
    set_number("delay", 30_000)
    with tc.Manager(path, model, overlap=True) as manager:
        {work}
        with capturing(waits=False):
            time.sleep(1)
        manager.save(2)
    """
    run_apart(code, path)
    assert holds(path, 1)


def test_memory_that_was_given_up_is_freed_outside_of_a_capture(path):
    code = """
    model = filled(1)
    tc.save_async(path, model, overlap=True).wait()
    stall(0.3)
    saving = tc.save_async(path, model, overlap=True)
    model[0].untyped_storage().resize_(0)
    with capturing(waits=False):
        time.sleep(1)
        saving.wait()
    saving.wait_for_snapshot()
    assert saving.done()
    assert (number("device bytes") if IS_SIMULATED else torch.cuda.memory_allocated()) < 2**20
    """
    run_apart(code, path)
    assert holds(path, 1)


def test_an_optimizers_first_step_under_a_manager_may_be_captured(path):
    code = """
    model = filled(1).requires_grad_()
    optimizer = torch.optim.SGD(model.parameters())
    with tc.Manager(path, {"model": model, "opt": optimizer}) as manager:
        with capturing():
            optimizer.step()
        manager.save(1)
    """
    run_apart(code, path)
    assert tc.load(path)["model"]["0"].eq(1).all()


def test_a_forked_child_saves_and_restores_host_tensors(path):
    code = """
    model = filled(1)
    tc.save_async(path, model).wait()
    if (child := os.fork()) == 0:
        tc.save_async(path, state := {"x": torch.full([9], 2)}).wait()
        state["x"].zero_()
        tc.restore(path, state)
        os._exit(int(state["x"][0] != 2))
    assert os.waitpid(child, 0)[1] == 0
    """
    run_apart(code, path)
    assert holds(path, 2)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_save_that_nobody_waits_for_ends_with_the_process(path, overlap):
    code = f"""
model = filled(1)
stall(0.5)
tc.save_async(path, model, overlap={overlap})
"""
    assert run_apart(code, path).stderr == ""
    assert holds(path, 1)


def test_a_process_ends_while_its_manager_pins(path):
    assert (
        run_apart(
            "manager = tc.Manager(path, filled(1, 256 if IS_SIMULATED else 4096))", path
        ).stderr
        == ""
    )


def test_a_preempted_job_saves_what_its_queue_will_compute(path):
    code = """
model = filled(0)
with tc.Manager(path, model, every_steps=100, save_on_sigterm=True) as manager:
    for step in range(1, 100):
        stall(0.05)
        model[0].fill_(step)
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        manager.save(step)
        if manager.should_stop:
            break
"""
    run_apart(code, path)
    assert holds(path, 3)


@pytest.mark.skipif(len(DEVICES) < 2, reason="it needs a device other than the first")
def test_a_follower_stays_on_the_device_that_was_current(tmp_path):
    trained, served, hooked_on = nn.Linear(8, 8), nn.Linear(8, 8, device="meta"), set()
    served.register_load_state_dict_post_hook(
        lambda *_: hooked_on.add(torch.accelerator.current_device_index())
    )
    with tc.Manager(tmp_path, {"model": trained}) as manager:
        with torch.accelerator.device_index(LAST.index):
            follower = tc.Follower(tmp_path, served, device=LAST.type, poll_seconds=0.01)
        with follower:
            for step in range(1, 5):
                nn.init.constant_(trained.weight, step)
                manager.save(step)
                assert follower.wait(step, 30)
                with follower.lease() as (model, _):
                    assert (model.weight.device, model.weight[0, 0].item()) == (LAST, step)
    assert hooked_on == {LAST.index}
