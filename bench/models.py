"""The cases with live modules and an optimizer, and those with long runs."""

import functools
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import torchcairn as tc
from harness import Contender, Result, Tensors, check_equal, clear, race
from peers import Peer, torch_save


def _linears(**shapes: tuple[int, int]) -> nn.Module:
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


def experts(layers: int = 48) -> nn.ModuleList:
    expert = functools.partial(_linears, gate=(32, 32), up=(32, 32), down=(32, 32))
    return nn.ModuleList(nn.ModuleList(expert() for _ in range(128)) for _ in range(layers))


def dense(layers: int = 32, width: int = 512) -> nn.ModuleList:
    """Llama's shapes, at an eighth of the width."""
    square, inner = (width, width), width * 11 // 4

    def block() -> nn.Module:
        attention = _linears(q=square, k=square, v=square, o=square)
        mlp = _linears(gate=(width, inner), up=(width, inner), down=(inner, width))
        return nn.ModuleList([nn.RMSNorm(width), attention, nn.RMSNorm(width), mlp])

    return nn.ModuleList(nn.Sequential(block()) for _ in range(layers))


def with_adamw(model: nn.Module) -> dict[str, Any]:
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        moments = {"exp_avg": parameter.detach() + 1, "exp_avg_sq": parameter.detach() + 2}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    return {"model": model, "optimizer": optimizer}


def tensors_of(state: dict[str, Any]) -> Tensors:
    found = {}
    for name, parameter in state["model"].named_parameters():
        found[f"model.{name}"] = parameter.detach()
        for slot, tensor in state["optimizer"].state[parameter].items():
            found[f"optimizer.state.model.{name}.{slot}"] = tensor
    return {key: getattr(it, "_local_tensor", it) for key, it in found.items()}


def _stall(title: str, folder: Path, state: dict[str, Any], rounds: int) -> Result:
    tensors = tensors_of(state)
    sources, buffers = list(tensors.values()), [it.clone() for it in tensors.values()]
    start = functools.partial(tc.save_async, folder / "ours", state)

    def finish(handle: Any) -> None:
        handle.wait()

    contenders = [
        Contender("torchcairn", start, check=finish),
        Contender("torchcairn, overlap", functools.partial(start, overlap=True), check=finish),
        Contender("copy into ready buffers", lambda: torch._foreach_copy_(buffers, sources)),
    ]
    finish(start())
    result = race(f"{title}, stall of a background save", contenders, rounds)
    torch._foreach_zero_(sources)
    tc.restore(folder / "ours", state)
    check_equal(tensors_of(state), dict(zip(tensors, buffers, strict=True)))
    return result


def _alone(title: str, folder: Path, state: dict[str, Any], rounds: int) -> Iterator[Result]:
    yield _stall(title, folder, state, rounds)
    ours, theirs = folder / "ours", folder / "theirs.pt"
    expected = {key: it.clone() for key, it in tensors_of(state).items()}

    def save_theirs() -> None:
        torch_save(theirs, {name: it.state_dict() for name, it in state.items()})

    def restore_theirs() -> None:
        for name, saved in torch.load(theirs).items():
            state[name].load_state_dict(saved)

    saves = [
        Contender("torchcairn", lambda: tc.save(ours, state), lambda: clear(ours)),
        Contender("torch.save", save_theirs, lambda: clear(theirs)),
    ]
    yield race(f"{title}, durable save", saves, rounds)
    ways: dict[str, Callable[[], object]] = {
        "torchcairn": lambda: tc.restore(ours, state),
        "torch.load": restore_theirs,
    }
    restores = [
        Contender(
            name,
            way,
            lambda: torch._foreach_zero_(list(tensors_of(state).values())),
            lambda _: check_equal(tensors_of(state), expected),
        )
        for name, way in ways.items()
    ]
    yield race(f"{title}, restore in place", restores, rounds)

    def read(key: str) -> Any:
        with tc.open(ours) as saved:
            return saved[key][...]

    yield _one_tensor(f"{title}, open and read one tensor", read, expected, folder, rounds)


def _one_tensor(
    title: str, read: Callable[[str], Any], tensors: Tensors, folder: Path, rounds: int
) -> Result:
    key = next(reversed(tensors))
    safetensors.torch.save_file(tensors, folder / "flat")

    def read_theirs() -> Any:
        with safetensors.safe_open(folder / "flat", "pt") as saved:
            return saved.get_tensor(key)

    def check(tensor: Any) -> None:
        check_equal({key: tensor}, {key: tensors[key]})

    reads = [
        Contender("torchcairn", lambda: read(key), check=check),
        Contender("safetensors", read_theirs, check=check),
    ]
    return race(title, reads, rounds)


def of_experts(folder: Path, where: str, _: list[Peer], rounds: int) -> Iterator[Result]:
    state = with_adamw(experts())
    yield from _alone(f"experts, {where}", folder, state, rounds)

    tc.save(folder / "model", state["model"])
    yield _one_tensor(
        f"experts' model alone, {where}, load one tensor",
        lambda key: tc.load(folder / "model", select=key)[key],
        state["model"].state_dict(),
        folder,
        rounds,
    )


def of_four_tensors(folder: Path, where: str, _: list[Peer], rounds: int) -> Iterator[Result]:
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    start = functools.partial(tc.save_async, folder / "ours", model)
    start().wait()
    saves = Contender("torchcairn", start, check=lambda handle: handle.wait())
    yield race(f"four tensors, {where}, stall of a background save", [saves], 20 * rounds)
    check_equal(tc.load(folder / "ours"), model.state_dict())


def of_dense(folder: Path, where: str, _: list[Peer], rounds: int) -> Iterator[Result]:
    yield from _alone(f"dense, {where}", folder, with_adamw(dense()), rounds)


def under_fsdp(folder: Path, where: str, _: list[Peer], rounds: int) -> Iterator[Result]:
    """On one rank, which has all the tensors to describe, as each rank of a larger job does."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
    for title, make in {"experts": experts, "dense": dense}.items():
        model = nn.Sequential(*(nn.Sequential(layer) for layer in make()))
        for part in (*model, model):
            fully_shard(part, mesh=mesh)
        yield _stall(f"{title} under FSDP2, {where}", folder, with_adamw(model), rounds)
    dist.destroy_process_group()


def long_runs(folder: Path, where: str, _: list[Peer], rounds: int) -> Iterator[Result]:
    state = {"weight": torch.ones(256)}

    def saving_after(kept: int) -> Contender:
        run, steps = folder / str(kept), itertools.count(kept)
        for step in range(kept):
            tc.save(run / str(step), state)
        manager = tc.Manager(run, state, background=False)
        return Contender(f"{kept:,} kept steps", lambda: manager.save(next(steps)))

    yield race(f"a manager's save, {where}", [saving_after(10), saving_after(10_000)], 4 * rounds)
    idle = tc.Manager(folder / "idle", state, every_steps=10**9)
    calls = Contender("torchcairn", lambda: any(map(idle.save, range(1, 10_001))))
    yield race("10,000 saves that are not due", [calls], rounds)
    idle.close()


def bookkeeping(folder: Path, where: str, _: list[Peer], __: int) -> Iterator[Result]:
    """The rise of the peak resident size during a save, each in a new process."""
    for workload in ("200,000 parameters", "10 million floats"):
        command = [sys.executable, __file__, workload, str(folder / "ours")]
        size = float(subprocess.run(command, check=True, capture_output=True).stdout)
        yield Result(f"extra memory, {workload}, {where}", {"torchcairn": [size]}, "MB").show()


def print_extra_memory(workload: str, path: str) -> None:
    def megabytes(field: str) -> float:
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024 / 1e6

    state: object
    if workload == "10 million floats":
        state = {"losses": [number / 2 for number in range(10_000_000)]}
    else:
        state = nn.ModuleList(
            nn.ParameterList(torch.ones(4) for _ in range(100)) for _ in range(2000)
        )
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmRSS:")
    tc.save(path, state)
    print(megabytes("VmHWM:") - before)


if __name__ == "__main__":
    print_extra_memory(*sys.argv[1:])
