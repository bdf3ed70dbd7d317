"""Four FSDP2 ranks save, and two restore."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchcairn as tc
from harness import Result, clear, gpt2_with_moments
from peers import Peer


def sharded_state() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    with torch.device("meta"):
        shapes = [
            tensor.shape for key, tensor in gpt2_with_moments().items() if key.startswith("model.")
        ]
        model = torch.nn.Module()
        for i, shape in enumerate(shapes):
            model.register_parameter(f"p{i}", torch.nn.Parameter(torch.empty(shape)))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    model.to_empty(device="cpu")
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    return model, optimizer


def patterns(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each local shard, and what belongs in it: a number for each row of the whole tensor."""
    for i, parameter in enumerate(model.parameters()):
        slots = optimizer.state[parameter]
        for j, tensor in enumerate((parameter.detach(), slots["exp_avg"], slots["exp_avg_sq"])):
            rows = (
                torch.arange(len(tensor)).chunk(dist.get_world_size())[dist.get_rank()]
                + 3.0 * i
                + j
            )
            local = tensor.to_local()
            yield local, rows.view(-1, *[1] * (local.ndim - 1)).expand_as(local)


def work(rank: int, size: int, folder: Path, rounds: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store{size}", rank=rank, world_size=size
    )
    model, optimizer = sharded_state()
    saving = size == 4

    def ours() -> None:
        (tc.save if saving else tc.restore)(
            folder / "torchcairn", {"model": model, "optimizer": optimizer}
        )

    def theirs() -> None:
        weights, slots = get_state_dict(model, optimizer)
        (dcp.save if saving else dcp.load)(
            {"model": weights, "optimizer": slots}, checkpoint_id=folder / "DCP"
        )
        if not saving:
            set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=slots)

    samples: dict[str, list[float]] = {"torchcairn": [], "DCP": []}
    for _ in range(rounds):
        for name, run in (("torchcairn", ours), ("DCP", theirs)):
            for local, expected in patterns(model, optimizer):
                local.copy_(expected if saving else 0)
            if saving and rank == 0:
                clear(folder / name)
            dist.barrier()
            start = time.perf_counter()
            run()
            dist.barrier()
            samples[name].append(time.perf_counter() - start)
            if not all(torch.equal(*pair) for pair in patterns(model, optimizer)):
                raise AssertionError("the restored values are wrong")
    if rank == 0:
        (folder / "samples.json").write_text(json.dumps(samples))
    dist.destroy_process_group()


def resharding(folder: Path, where: str, _: list[Peer], rounds: int) -> Iterator[Result]:
    for size, verb in ((4, "save"), (2, "restore")):
        torch.multiprocessing.spawn(work, (size, folder, rounds), nprocs=size)
        samples = json.loads((folder / "samples.json").read_text())
        yield Result(f"large, FSDP2, {size} ranks {verb}, {where}", samples).show()
