"""What only a real driver does: contexts, allocators, captures, faults and exits."""

import os

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torchcairn as tc
from accelerator import FIRST, only_cuda
from helpers import assert_same, run_python

pytestmark = only_cuda

PRELUDE = """
import os, signal, sys, time, pytest, torch
import torchcairn as tc
path = sys.argv[1]
def filled(value, mebibytes=256):
    return torch.nn.ParameterList([torch.full([mebibytes, 2**18], float(value), device="cuda")])
"""


def run(code, path, **options):
    return run_python(PRELUDE + code, path, **options)


def holds(path, value):
    return all(it.eq(value).all() for it in tc.load(path).values())


def test_a_state_on_the_host_makes_no_context(path):
    code = """
with tc.Manager(path, {"model": torch.nn.Linear(2, 2), "rng": tc.RNG()}) as manager:
    manager.save(1)
    manager.restore()
assert not torch.cuda.is_initialized() and not torch._C._cuda_hasPrimaryContext(0)
"""
    run(code, path)


def test_generators_are_restored_before_the_device_is_first_used(path):
    torch.rand(7, device=FIRST)
    tc.save(path, {"rng": tc.RNG()})
    code = """
torch.manual_seed(5)
tc.restore(path, {"rng": tc.RNG()})
print(torch.rand(3, device="cuda").tolist())
"""
    assert run(code, path).stdout.strip() == str(torch.rand(3, device=FIRST).tolist())


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators(path, allocator):
    code = """
model = filled(1)
model.append(torch.ones(3000, 3000, device="cuda").T)
saving = tc.save_async(path, model, overlap=True, store_as={"0": torch.bfloat16})
del model
torch.cuda.empty_cache()
filled(2)
saving.wait()
assert all(it.eq(1).all() for it in tc.load(path, device="cuda").values())
"""
    run(code, path, env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator})


@pytest.mark.parametrize("overlap", [False, True])
def test_a_save_that_nobody_waits_for_ends_with_the_process(path, overlap):
    code = f"""
model = filled(1)
torch.cuda._sleep(10**9)
tc.save_async(path, model, overlap={overlap})
"""
    assert run(code, path).stderr == ""
    assert holds(path, 1)


def test_a_process_ends_while_its_manager_pins(path):
    assert run("manager = tc.Manager(path, filled(1, 4096))", path).stderr == ""


def test_workers_fork_during_a_save(path):
    code = """
model = filled(1)
saving = tc.save_async(path, model, overlap=True)
loader = torch.utils.data.DataLoader(range(8), num_workers=2, pin_memory=True)
assert sum(loader) == 28
saving.wait()
"""
    run(code, path)
    assert holds(path, 1)


def test_a_preempted_job_saves_what_its_queue_will_compute(path):
    code = """
model = filled(0).requires_grad_(False)
with tc.Manager(path, model, every_steps=100, save_on_sigterm=True) as manager:
    for step in range(1, 100):
        torch.cuda._sleep(10**8)
        model[0].add_(1)
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        manager.save(step)
        if manager.should_stop:
            break
"""
    run(code, path)
    assert holds(path, 3)


FAILING_CALLS = {
    "save": "tc.save(path, model)",
    "background": "tc.save_async(path, model).wait()",
    "overlapped": "tc.save_async(path, model, overlap=True).wait()",
    "restore": "tc.restore(path, model)",
}


@pytest.mark.parametrize("pause", [0, 10**9], ids=["before", "during"])
@pytest.mark.parametrize("call", FAILING_CALLS.values(), ids=FAILING_CALLS)
def test_a_failed_kernel_is_an_error_and_leaves_the_last_checkpoint(path, call, pause):
    code = f"""
model = filled(1).requires_grad_(False)
tc.save_async(path, model).wait()
model[0].fill_(2)
truth = torch.tensor([True, False], device="cuda")
torch._assert_async(truth[0])
torch.cuda._sleep({pause})
torch._assert_async(truth[1])
time.sleep({0 if pause else 0.5})
with pytest.raises(tc.CheckpointError, match="device-side assert"):
    {call}
"""
    run(code, path)
    assert holds(path, 1)


def test_a_full_device(path):
    code = """
model = filled(1, 1024)
total = torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**20) / total)
tc.save(path, model)
tc.save_async(path, model).wait()
tc.restore(path, model)
with pytest.raises(tc.CheckpointError, match="out of memory"):
    tc.load(path, device="cuda")
with pytest.raises(tc.CheckpointError, match="out of memory"):
    tc.save(path, model, store_as={"0": torch.bfloat16})
"""
    run(code, path)
    assert holds(path, 1)


@pytest.mark.parametrize("call", FAILING_CALLS.values(), ids=FAILING_CALLS)
def test_a_call_during_a_capture_is_an_error_and_later_ones_work(path, call):
    code = f"""
model = filled(1).requires_grad_(False)
tc.save_async(path, model).wait()
model[0].fill_(2)
with pytest.raises((tc.CheckpointError, torch.AcceleratorError)):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        {call}
assert tc.load(path)["0"].eq(1).all()
tc.save(path, model)
"""
    run(code, path)
    assert holds(path, 2)


@pytest.mark.parametrize("mode", ["global", "thread_local"])
@pytest.mark.parametrize("work", ["", "manager.save(1)"], ids=["pinning", "saving"])
def test_a_capture_beside_a_manager_at_work(path, work, mode):
    code = f"""
model, count = filled(1, 4096), torch.zeros(1, device="cuda").add_(0)
graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
with tc.Manager(path, model, overlap=True) as manager, torch.cuda.stream(stream):
    {work}
    graph.capture_begin(capture_error_mode={mode!r})
    count += 1
    time.sleep(2)
    graph.capture_end()
    graph.replay()
    assert count.item() == 1
"""
    run(code, path)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_tensor_with_more_elements_than_32_bits_count(path, transposed):
    expected = torch.randint(256, (2**16 + 1, 2**16 + 3), dtype=torch.uint8, device=FIRST)
    expected = expected.T if transposed else expected
    tc.save_async(path, {"x": expected}).wait()
    live = torch.zeros(expected.shape, dtype=torch.uint8, device=FIRST)
    tc.restore(path, {"x": live})
    assert live.equal(expected)
    tc.remove(path)


WRITERS = {
    "x.pt": torch.save,
    "x.safetensors": safetensors.torch.save_file,
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", WRITERS)
def test_what_others_saved_from_the_device(tmp_path, name):
    saved, live = (nn.Linear(300, 500, device=FIRST).state_dict() for _ in range(2))
    WRITERS[name](saved, tmp_path / name)
    tc.restore(tmp_path / name, live)
    assert_same(live, saved)
    assert tc.load(tmp_path / name)["bias"].is_cpu
    assert tc.load(tmp_path / name, device=FIRST)["bias"].device == FIRST


def packaged(folder):
    program = torch.export.export(nn.Linear(8, 8).to(FIRST), (torch.ones(1, 8, device=FIRST),))
    return torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(folder / "model.pt2"),
        inductor_configs={"aot_inductor.use_runtime_constant_folding": True},
    )


SERVED = {
    "module": lambda _: nn.Linear(8, 8, device=FIRST),
    "meta": lambda _: nn.Linear(8, 8, device="meta"),
    "script": lambda _: torch.jit.script(nn.Linear(8, 8, device=FIRST)),
    "package": packaged,
}


@pytest.mark.parametrize("make", SERVED.values(), ids=SERVED)
def test_a_follower_serves_from_the_device(tmp_path, make):
    trained, request = nn.Linear(8, 8, device=FIRST), torch.ones(1, 8, device=FIRST)
    with (
        tc.Manager(tmp_path / "run", {"model": trained}) as manager,
        tc.Follower(tmp_path / "run", make(tmp_path), device=FIRST, poll_seconds=0.01) as follower,
    ):
        for step in range(1, 5):
            nn.init.constant_(trained.weight, step)
            nn.init.zeros_(trained.bias)
            manager.save(step)
            assert follower.wait(step, 30)
            assert follower(request).eq(8 * step).all()
