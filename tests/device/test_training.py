"""Training as it is done on a GPU resumes exactly. The simulated device lacks these kernels."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

import torchcairn as tc
from accelerator import FIRST, IS_SIMULATED, NAME, only_cuda
from helpers import assert_same
from ranks import run_ranks

pytestmark = pytest.mark.skipif(IS_SIMULATED, reason="it needs real kernels")

OPTIMIZERS = {
    "foreach": torch.optim.AdamW,
    "fused": lambda it: torch.optim.AdamW(it, fused=True),
    "capturable": lambda it: torch.optim.NAdam(it, capturable=True),
    "tensor_lr": lambda it: torch.optim.Adam(it, torch.tensor(1e-3, device=FIRST), fused=True),
    "fused_sgd": lambda it: torch.optim.SGD(it, momentum=0.9, fused=True),
    "asgd": torch.optim.ASGD,
    "adafactor": torch.optim.Adafactor,
}
SAVES = {"blocking": {"background": False}, "background": {}, "overlapped": {"overlap": True}}


def cases(names, *needing_cuda):
    return [pytest.param(it, marks=[only_cuda] * (it in needing_cuda)) for it in names]


def network(seed, device=FIRST):
    torch.manual_seed(seed)
    layers = nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 64)
    return nn.Sequential(*layers).to(device)


def loss_of(model):
    return model(torch.randn(32, 64, device=FIRST)).float().square().mean()


def plain_step(model, optimizer):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()


def run(directory, last, make, **options):
    """A resumed run starts from another seed, so that nothing agrees by luck."""
    state, take_step = make(int(directory.exists()))
    with tc.Manager(directory, state | {"rng": tc.RNG()}, **options) as manager:
        for step in range((manager.restore() or 0) + 1, last + 1):
            take_step()
            manager.save(step)
    return state


def assert_resumes(root, make, **options):
    run(root / "unbroken", 6, make, **options)
    run(root / "resumed", 3, make, **options)
    run(root / "resumed", 6, make, **options)
    assert_same(tc.load(root / "resumed"), tc.load(root / "unbroken"))


@pytest.mark.parametrize("options", SAVES.values(), ids=SAVES)
@pytest.mark.parametrize("name", cases(OPTIMIZERS, "capturable"))
def test_mixed_precision(tmp_path, name, options):
    def make(seed):
        model, scaler = network(seed), torch.GradScaler(NAME, growth_interval=2)
        optimizer = OPTIMIZERS[name](model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

        def take_step():
            optimizer.zero_grad()
            with torch.autocast(NAME):
                scaler.scale(loss_of(model)).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()

        return {"model": model, "opt": optimizer, "scaler": scaler, "lr": schedule}, take_step

    assert_resumes(tmp_path, make, **options)


@pytest.mark.parametrize("saved_on", ["cpu", FIRST], ids=str)
@pytest.mark.parametrize("name", ["foreach", "fused", "asgd", "adafactor"])
def test_slots_land_where_pytorch_would_put_them(path, name, saved_on):
    model = network(0, saved_on)
    optimizer = OPTIMIZERS[name](model.parameters())
    model(torch.randn(8, 64, device=saved_on)).sum().backward()
    optimizer.step()
    tc.save(path, {"model": model, "opt": optimizer})
    for device in ("cpu", FIRST):
        model = network(1, device)
        ours, stock = (OPTIMIZERS[name](model.parameters()) for _ in range(2))
        stock.load_state_dict(optimizer.state_dict())
        tc.restore(path, {"model": model, "opt": ours})
        assert_same(ours.state_dict(), stock.state_dict())
        for parameter in model.parameters():
            for slot, expected in stock.state[parameter].items():
                if slot != "step" or name == "fused":
                    assert ours.state[parameter][slot].device == expected.device, slot
        model(torch.randn(8, 64, device=device)).sum().backward()
        ours.step()


def captured(seed):
    model = network(seed)
    optimizer = torch.optim.Adam(
        model.parameters(), torch.tensor(1e-3, device=FIRST), capturable=True
    )
    with torch.Stream(FIRST):
        torch.accelerator.synchronize()
        plain_step(model, optimizer)
        torch.accelerator.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plain_step(model, optimizer)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return {"model": model, "opt": optimizer, "lr": schedule}, lambda: (
        graph.replay(),
        schedule.step(),
    )


@only_cuda
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("reuse", [False, True])
def test_a_graph_that_was_captured_before_the_restore(tmp_path, reuse):
    assert_resumes(tmp_path, captured, reuse=reuse)


def test_a_compiled_model_that_replays_graphs(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).to(FIRST)
        model = torch.compile(model, mode="reduce-overhead")
        optimizer = OPTIMIZERS["fused"](model.parameters())
        return {"model": model, "opt": optimizer}, lambda: plain_step(model, optimizer)

    assert_resumes(tmp_path, make, overlap=True)


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("device", [FIRST, "meta"], ids=str)
def test_the_flattened_weights_of_cudnn(path, device):
    saved, batch = nn.LSTM(8, 8, 2, device=FIRST), torch.randn(3, 2, 8, device=FIRST)
    tc.save(path, saved)
    tc.restore(path, live := nn.LSTM(8, 8, 2, device=device), device=FIRST)
    assert_same(live(batch), saved(batch))


def test_a_generator_of_ones_own(path):
    generator = torch.Generator(FIRST).manual_seed(3)
    torch.rand(5, device=FIRST, generator=generator)
    tc.save(path, {"g": generator})
    tc.restore(path, {"g": (live := torch.Generator(FIRST))})
    assert_same(*(torch.rand(5, device=FIRST, generator=it) for it in (live, generator)))


def shard(model, group, **options):
    mixed = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    options |= {"mesh": DeviceMesh.from_group(group, NAME), "mp_policy": mixed}
    fsdp.fully_shard(model[0], **options)
    return fsdp.fully_shard(model, **options)


WRAPPERS = {
    "ddp": lambda model, group: nn.parallel.DistributedDataParallel(model, process_group=group),
    "fsdp1": lambda model, group: fsdp.FullyShardedDataParallel(model, group, use_orig_params=True),
    "fsdp2": shard,
    "offloaded": lambda model, group: shard(model, group, offload_policy=fsdp.CPUOffloadPolicy()),
}


def resume_wrapped(_rank, root, wrapper):
    """NCCL needs a device for each rank, and gloo lets them share one."""
    if NAME == "cuda":
        torch.accelerator.set_device_index(FIRST.index)
    has_nccl = NAME == "cuda" and dist.get_world_size() == 1
    group = dist.new_group(backend="nccl" if has_nccl else "gloo")

    def make(seed):
        torch.manual_seed(seed)
        layers = nn.Linear(64, 511), nn.Dropout(), nn.Linear(511, 64)
        model = WRAPPERS[wrapper](nn.Sequential(*layers).to(FIRST), group)
        optimizer = torch.optim.AdamW(model.parameters())
        return {"model": model, "opt": optimizer}, lambda: plain_step(model, optimizer)

    for name, last, seed in (("unbroken", 6, 0), ("resumed", 3, 0), ("resumed", 6, 1)):
        run(root / name, last, lambda _, seed=seed: make(seed), overlap=True, group=group)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("wrapper", cases(WRAPPERS, "fsdp1", "offloaded"))
def test_a_wrapped_model(tmp_path, wrapper, ranks):
    run_ranks(ranks, resume_wrapped, tmp_path, wrapper)
    for key in ("model", "opt"):
        assert_same(*(tc.load(tmp_path / it, select=key) for it in ("resumed", "unbroken")))
