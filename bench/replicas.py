"""How long a background save holds up four ranks that each have the whole state, as under DDP."""

import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import torchcairn as tc
from harness import Result, as_model_and_optimizer, check_equal, gpt2_with_moments
from peers import Peer

RANKS = 4


def work(rank: int, folder: Path, rounds: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS
    )
    tensors = gpt2_with_moments()
    for tensor in tensors.values():
        dist.broadcast(tensor, 0)
    model, optimizer = as_model_and_optimizer(tensors)
    state = {"model": torch.nn.parallel.DistributedDataParallel(model), "optimizer": optimizer}

    def one_pass() -> None:
        for tensor in tensors.values():
            tensor.sum()

    contenders: dict[str, Callable[[], tc.SaveHandle | None]] = {
        "torchcairn": lambda: tc.save_async(folder / "ours", state),
        "torchcairn, overlap": lambda: tc.save_async(folder / "ours", state, overlap=True),
        "one pass that sums the state": one_pass,
    }
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            dist.barrier()
            start = time.perf_counter()
            handle = run()
            seconds = torch.tensor(time.perf_counter() - start)
            if handle:
                handle.wait()
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
            samples[name].append(seconds.item())
    if rank == 0:
        check_equal(tc.load(folder / "ours", select="model")["model"], model.state_dict())
        later = {name: seconds[1:] for name, seconds in samples.items()}
        (folder / "samples.json").write_text(json.dumps(later))
    dist.destroy_process_group()


def replicas(folder: Path, where: str, _: list[Peer], rounds: int) -> Iterator[Result]:
    """The slowest rank's time, from the second save on."""
    torch.multiprocessing.spawn(work, (folder, rounds), nprocs=RANKS)
    samples = json.loads((folder / "samples.json").read_text())
    yield Result(
        f"large, DDP on {RANKS} ranks, stall of a background save, {where}", samples
    ).show()
