"""Useful steps an hour, of a job on 2 ranks that is killed at random: torchcairn against DCP.

A step sleeps, as it would while a GPU works. The restart itself is left out. Exits with 1 if the
target is missed.
"""

import argparse
import contextlib
import io
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.fsdp import fully_shard

import object_store
import slow_link
import torchcairn as tc
from ranks import run_ranks

RANKS, LAYERS, WIDTH, STEP_SECONDS, SHARE_OF_LOSS = 2, 24, 1024, 0.1, 0.2
State = dict[str, Any]
Resumed = tuple[int, Callable[[int], object]]  # The step, and what to call after each further one.


def new_state() -> State:
    layers = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))
    model = fully_shard(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def marker_of(state: State) -> torch.Tensor:
    """An element of this rank's, which holds the number of the step."""
    return next(state["model"].parameters()).data.to_local()[0, :1]


def train_step(state: State, step: int) -> None:
    time.sleep(STEP_SECONDS)
    dist.barrier()
    state["optimizer"].step()  # Without gradients it only waits for an overlapped copy.
    marker_of(state).fill_(step)


def by_torchcairn(state: State, folder: Path, overlap: bool) -> Resumed:
    options = {"node_directory": folder / f"node-{dist.get_rank()}", "overlap": overlap}
    url = f"s3://{object_store.BUCKET}/{folder.name}"
    manager = tc.Manager(url, state, overhead=0.01, keep_last=2, **options)
    return manager.restore() or 0, manager.save


class SlowFile(io.FileIO):
    """Each rank has half of the link, and no server takes processor time."""

    def write(self, data: Any) -> int:
        size = super().write(data)
        time.sleep(size * RANKS / slow_link.BYTES_PER_SECOND)
        return size


class SlowFiles(FileSystem):
    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with io.BufferedWriter(SlowFile(path, mode)) as stream:
            yield stream


def by_dcp(state: State, folder: Path, interval: float) -> Resumed:
    def finished() -> list[int]:
        return sorted(int(it.parent.name) for it in folder.glob("*/.metadata"))

    group, saving = dist.new_group(backend="gloo"), []
    flat = {name: it.state_dict() for name, it in state.items()}
    if last := max(finished(), default=0):
        dcp.load(flat, checkpoint_id=folder / str(last))

    def save(step: int) -> None:
        if (step - last) % round(interval / STEP_SECONDS):
            return
        while saving:
            saving.pop().result()
        for old in finished()[:-1] if dist.get_rank() == 0 else ():
            threading.Thread(target=shutil.rmtree, args=[folder / str(old), True]).start()
        writer = dcp.FileSystemWriter(folder / str(step))
        writer.fs = SlowFiles()
        saving.append(dcp.async_save(flat, storage_writer=writer, process_group=group))

    return last, save


def live(_: int, way: Any, folder: Path, seconds: float | None, environment: Any) -> int:
    """Trains until it is killed. Without `seconds`, it only says what has been kept."""
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    state = new_state()
    last, save = way[0](state, folder, way[1])
    assert last == 0 or marker_of(state) == last
    if seconds is not None:
        dist.barrier()
        threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGKILL]).start()
        with contextlib.suppress(RuntimeError, tc.GroupError):  # The other rank has died first.
            for step in itertools.count(last + 1):
                train_step(state, step)
                save(step)
        threading.Event().wait()
    return last


def seconds_per_step(_: int) -> float:
    state, count = new_state(), 30
    dist.barrier()
    began = time.perf_counter()
    for step in range(count):
        train_step(state, step)
    return (time.perf_counter() - began) / count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lives", type=int, default=4)
    parser.add_argument("--mean-life", type=float, default=20, help="in seconds")
    parser.add_argument("--intervals", type=float, nargs="*", default=[3.5, 5], help="for DCP")
    arguments = parser.parse_args()
    chance = random.Random(0)
    lives = [chance.expovariate(1 / arguments.mean_life) for _ in range(arguments.lives)]
    ways = {"torchcairn": (by_torchcairn, False), "with overlap": (by_torchcairn, True)}
    ways |= {f"DCP every {it} s": (by_dcp, it) for it in arguments.intervals}
    step_time, total, losses = run_ranks(RANKS, seconds_per_step)[0], sum(lives), []
    print(f"{total:.0f} s in all. Without kills or saves, {3600 / step_time:.0f} steps an hour")
    for name, way in ways.items():
        with (
            tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
            tempfile.TemporaryDirectory(dir="/dev/shm") as data,
            object_store.Server(data) as server,
            slow_link.before(server.port, 0) as port,
        ):
            settings = object_store.client_settings(f"http://127.0.0.1:{port}")
            environment = object_store.environment_with(settings)
            for seconds in [*lives, None]:
                job = way, Path(folder), seconds, environment
                kept = run_ranks(RANKS, live, *job, dying=range(RANKS))[0]
        losses.append(total - kept * step_time)
        print(
            f"{name:<20}{3600 * kept / total:7.0f} useful steps an hour, {losses[-1]:5.1f} s lost",
            flush=True,
        )
    return 0 if losses[0] <= SHARE_OF_LOSS * min(losses[2:], default=0) else 1


if __name__ == "__main__":
    sys.exit(main())
