"""What only a real driver does: contexts, allocators, large tensors and real kernels."""

import os

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torchcairn as tc
from accelerator import FIRST, IS_SIMULATED, holds, only_cuda, run_apart
from helpers import assert_same

pytestmark = pytest.mark.skipif(IS_SIMULATED, reason="it needs real kernels")


@only_cuda
def test_a_state_on_the_host_makes_no_context(path):
    code = """
with tc.Manager(path, {"model": torch.nn.Linear(2, 2), "rng": tc.RNG()}) as manager:
    manager.save(1)
    manager.restore()
assert not torch.cuda.is_initialized() and not torch._C._cuda_hasPrimaryContext(0)
"""
    run_apart(code, path)


@only_cuda
def test_generators_are_restored_before_the_device_is_first_used(path):
    torch.rand(7, device=FIRST)
    tc.save(path, {"rng": tc.RNG()})
    code = """
torch.manual_seed(5)
tc.restore(path, {"rng": tc.RNG()})
print(torch.rand(3, device="cuda").tolist())
"""
    assert run_apart(code, path).stdout.strip() == str(torch.rand(3, device=FIRST).tolist())


@only_cuda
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
    run_apart(code, path, env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator})


@only_cuda
def test_workers_fork_during_a_save(path):
    code = """
model = filled(1)
saving = tc.save_async(path, model, overlap=True)
loader = torch.utils.data.DataLoader(range(8), num_workers=2, pin_memory=True)
assert sum(loader) == 28
saving.wait()
"""
    run_apart(code, path)
    assert holds(path, 1)


@only_cuda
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
